"""Nothing is lost: kills, full disks, second writers, and stored formats of other versions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kinelex
from kinelex import Dataset, KinelexError, fit_tokenizer, load_policy, load_tokenizer
from kinelex.base.files import exclusive, write_bytes
from kinelex.base.storage import Format
from kinelex.data.obstacle import Obstacle
from kinelex.training import loop
from tests import writers
from tests.conftest import TINY, python

FIXTURES = Path(__file__).parent / "fixtures/v1"
pytestmark = pytest.mark.filterwarnings("ignore::kinelex.base.errors.KinelexWarning")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def full_disk(size):
    """Code after which no file can grow past `size` bytes: a write stops short, and the next one fails."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))\n"


def test_a_resume_needs_the_same_run_on_the_same_data(tiny, tmp_path, monkeypatch):
    source = Obstacle(fps=5, instructed=True).demonstrations(6)
    pictures = np.concatenate([source.frames("top", episode) for episode in range(6)])
    parts = {"episode_ends": source.episode_ends, "states": source.states, "tasks": ["a", "b"] * 3}

    def train(steps=9, pictures=pictures, **changes):
        data = Dataset(source.actions, fps=5, cameras={"top": pictures}, **parts | changes)
        return kinelex.train(data, out=tmp_path, steps=steps, **tiny | {"backbone": None})

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr("kinelex.training.train.save_policy", killed)
        with pytest.raises(KeyboardInterrupt):
            train()
    others = {
        "states": {"states": -source.states},
        "episodes": {"episode_ends": [5, 20, 30, 40, 50, 60]},
        "prompts": {"tasks": ["b", "a"] * 3},
        "pictures": {"pictures": pictures[::-1]},
        "settings": {"steps": 4},
    }
    for part, changes in others.items():
        with pytest.raises(KinelexError, match=f"unfinished run with other .*{part}"):
            train(**changes)
    assert 0 < train().facts.training.loss < 10


def test_a_full_disk_is_a_clear_error(tiny, tmp_path):
    options = tiny | {"backbone": None, "steps": 2}
    code = f"""import kinelex; from kinelex.data.obstacle import Obstacle
import kinelex.training.train
{full_disk(29_000)}
try: kinelex.train(Obstacle(fps=5, instructed=True).demonstrations(3), **{options})
except kinelex.KinelexError as error: print(error)"""
    assert "Cannot write the decoded pictures" in python(code)
    arguments = ["train", "--task", "obstacle", "--steps", "200", "--width", "32", "--out", str(tmp_path)]
    for size in 100, 5000:  # the log fails; then the policy
        code = f"from kinelex.cli import main; import kinelex.training.train\n{full_disk(size)}main({arguments})"
        done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, check=False)
        assert (done.returncode, "Free some space" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
        assert names(tmp_path) == ["logs"]


def test_fit_does_not_replace_another_tokenizer(cli, tmp_path):
    path, out = writers.parquet(tmp_path, writers.random_episodes([30, 30])), tmp_path / "out"
    for _ in range(2):
        cli("fit", path, "--tokenizer", "bins", "--out", out)
    with pytest.raises(SystemExit, match="holds another tokenizer"):
        cli("fit", path, "--tokenizer", "rt1", "--out", out)
    assert (load_tokenizer(out).name, names(out)) == ("bins", ["tokenizer.safetensors"])
    cli("fit", path, "--tokenizer", "rt1", "--out", out, "--overwrite")
    assert load_tokenizer(out).name == "rt1"
    (out / "tokenizer.previous.safetensors").replace(out / "tokenizer.safetensors")
    assert load_tokenizer(out).name == "bins"


def test_every_replaced_result_is_kept_and_a_failed_save_touches_none(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    for text in "abbcd":
        write_bytes(tmp_path / "r.json", text.encode())
    kept = {"r.json": "d", "r.previous.json": "c", "r.previous-1.json": "a", "r.previous-2.json": "b"}
    assert contents() == kept
    monkeypatch.setattr("os.fsync", lambda _: os.write(-1, b""))
    with pytest.raises(KinelexError, match="Cannot write"):
        write_bytes(tmp_path / "r.json", b"e")
    assert contents() == kept


def test_a_second_writer_is_refused_and_a_killed_one_leaves_nothing_behind(tmp_path):
    with exclusive(tmp_path / "run"), pytest.raises(KinelexError, match="Another run is writing"):
        kinelex.train(None, task="obstacle", out=tmp_path, steps=1, **TINY)
    code = f"""import os, kinelex; os.fsync = lambda _: os._exit(0)
kinelex.train(None, task="obstacle", out=".", steps=1, **{TINY})"""
    python(code, cwd=tmp_path)
    assert list(tmp_path.glob(".*draft*"))
    kinelex.train(None, task="obstacle", out=tmp_path, steps=1, **TINY)
    assert names(tmp_path) == ["logs", "policy.safetensors"]


def test_tensorboard_reads_the_log(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    kinelex.train(None, task="obstacle", out=tmp_path, steps=101, **TINY)
    losses = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("loss")
    assert [event.step for event in losses] == [1, 51, 101] and losses[2].value < losses[0].value


def test_migrations_run_in_order(tmp_path):
    steps = [lambda tree: tree | {"n": tree["n"] + 1}, lambda tree: tree | {"n": 10 * tree["n"]}]
    for version, wanted in (1, 20), (2, 10), (3, 1):
        Format("thing", steps[: version - 1]).save(tmp_path, {"n": 1})
        assert Format("thing", steps).load(tmp_path) == {"n": wanted}
    with pytest.raises(KinelexError, match=r"version 3.*Upgrade"):
        Format("thing").load(tmp_path)


@pytest.mark.parametrize("name", ["policy-flow", "policy-fast", "export-flow"])
def test_a_version_1_policy_gains_a_guard_and_saves_again(name, tmp_path):
    from kinelex.policy.store import EXPORT, POLICY, save_policy

    policy, known = load_policy(FIXTURES / name), json.loads((FIXTURES / name / "known.json").read_text())
    with pytest.raises(KinelexError, match="millimetres"):
        policy.infer({"state": [-450, 10]})
    save_policy(policy, tmp_path, EXPORT if name.startswith("export") else POLICY)
    np.testing.assert_allclose(
        load_policy(tmp_path).infer(known["observation"])["actions"], known["actions"], atol=1e-4
    )


def test_a_version_1_token_dataset_still_knows_its_tokenizer(tmp_path):
    from kinelex.tokenizers.stored import TokenWriter

    stored = kinelex.TokenDataset(shutil.copytree(FIXTURES / "tokens", tmp_path / "ids"))
    TokenWriter(tmp_path / "ids", stored.tokenizer).begin()
    with pytest.raises(KinelexError, match="another tokenizer"):
        TokenWriter(tmp_path / "ids", fit_tokenizer("bins", np.ones((2, 2, 2)))).begin()


def test_it_runs_where_nothing_is_writable():
    code = """import tempfile, numpy as np, numba.core.caching as caching
def refuse(self): raise PermissionError(30, "Read-only file system")
caching._CacheLocator.ensure_cache_path = refuse
import kinelex
tokenizer = kinelex.fit_tokenizer("bins", np.linspace(0, 1, 8).reshape(2, 2, 2))
from kinelex.tokenizers.fast.dct import rounded_dct
print(tokenizer.encode(np.ones((2, 2)))[0], rounded_dct(np.ones((1, 4, 1)), 10).tolist())"""
    assert python(code).strip() == "[255, 255, 255, 255] [[20, 0, 0, 0]]"
