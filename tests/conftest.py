import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TINY = {"width": 32, "depth": 1}
ENOUGH = dict.fromkeys(["cascade", "diffusion-mlp", "flow", "flow-l1", "hybrid"], 1200)
ENOUGH |= {"bins": 600, "fast": 700, "tokens": 400, "diffusion": 700}
"""The steps in which each generative recipe learns the obstacle."""
WORDS = ["[UNK]", "Pass", "on", "the", "left", "right", "either", "side", ".", *(f"w{i}" for i in range(1491))]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def waves(rng, steps, dims):
    """A smooth path (steps, dims) that fills -1..1, each dimension at a pace of its own."""
    return np.sin(np.arange(steps)[:, None] / rng.uniform(6, 14, dims) + rng.uniform(0, 6, dims))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real data in ../shared is not here")
    return folder


@pytest.fixture(scope="session")
def smooth():
    """Makes smooth chunks (count, horizon, dims) within about -1..1."""

    def make(count, horizon, dims, seed=0):
        rng, time = np.random.default_rng(seed), np.linspace(0, 1, horizon)[:, None]
        level, size, phase = rng.uniform(-1, 1, (3, count, 1, dims))
        return 0.6 * level + 0.4 * size * np.sin(3 * time + 3 * phase) + rng.normal(0, 0.003, (count, horizon, dims))

    return make


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its output; a user's mistake raises SystemExit with the message."""
    from kinelex.cli import main

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


def python(code, **options):
    """Run `code` in a fresh interpreter, and return what it prints."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a small policy for the obstacle task, by recipe. Each is trained once for all workers."""
    import kinelex

    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder(recipe, steps=150):
        out = root / f"policy-{recipe}-{steps}"
        with FileLock(f"{out}.lock"):
            if not out.exists():
                kinelex.train(None, recipe, task="obstacle", out=out, steps=steps, width=96, depth=2, hold_out=0)
        return out

    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny, untrained models."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    config = transformers.LlamaConfig(
        vocab_size=1500, num_key_value_heads=2, max_position_embeddings=200, initializer_range=0.1, **SIZES
    )
    transformers.LlamaForCausalLM(config).save_pretrained(root / "lm")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / "lm")
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)).save_pretrained(root / "vit")
    (root / "vit/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return {"backbone": str(root / "lm"), "vision": str(root / "vit"), "image_size": 32, "width": 32, "depth": 2}


@contextmanager
def serving(policy, **options):
    """A server on a thread of its own. Yields its URL and a function that starts its shutdown."""
    from kinelex.runtime.server import Server

    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    manager = Server(policy, port=0, **options).listening()
    url = loop.run_until_complete(manager.__aenter__())

    async def until_stopped():
        await stop.wait()
        await manager.__aexit__(None, None, None)

    thread = threading.Thread(target=loop.run_until_complete, args=[until_stopped()])
    thread.start()
    try:
        yield url, lambda: loop.call_soon_threadsafe(stop.set)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
