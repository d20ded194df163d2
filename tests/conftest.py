import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
    """The folder of a small policy for the obstacle task, by recipe."""
    import kinelex

    root = tmp_path_factory.mktemp("policies")

    def folder(recipe, steps=150):
        if not (out := root / f"{recipe}-{steps}").exists():
            kinelex.train(None, recipe, task="obstacle", out=out, steps=steps, width=96, depth=2)
        return out

    return folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
