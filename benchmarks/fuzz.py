"""Seeded fuzzing of every parser, outside CI: `python -m benchmarks.fuzz [ROUNDS]`. Only `KinelexError` may come
out.
"""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import kinelex
from benchmarks.protocol import SHARED
from kinelex.actions import Statistics, load_normalizer, save_statistics
from kinelex.runtime import wire
from tests.writers import WRITERS, random_episodes

WORDS = [
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"-1",
    b"1e999",
    b"NaN",
    b'"',
    b",",
    b";",
    b"\n",
    b"\0",
    b"\xff",
    b"99999999999",
    b"[[1]]",
]


def mutate(content, rng):
    place, size = rng.integers(len(content) + 1), rng.integers(6)
    filling = [rng.bytes(size), WORDS[rng.integers(len(WORDS))], b"", content[place : place + 40] * 2][rng.integers(4)]
    return content[:place] + filling + content[place + size :] * (rng.random() > 0.05)


def read_all(source):
    data = kinelex.load_dataset(source)
    return kinelex.inspect(data), [data.frames(camera, 0) for camera in data.cameras]


def targets(root):
    """Each a folder of valid files, and what reads them."""
    for name in sorted(set(WRITERS) - {"memory"}):
        (folder := root / name).mkdir()
        yield folder, lambda source=WRITERS[name](folder, random_episodes([3, 5])): read_all(source)  # noqa: B008
    files = {
        "space.csv": b"name,unit,mode,gripper,open,closed,state\nx,m,delta,,,,0\ng,,absolute,binary,0,1,jaw\n",
        "space.json": b'{"dimensions": [{"name": "x", "period": 6.3, "low": 0}], "scene": {"pose": [0, 1, 2]}}',
        "message": wire.pack(
            {"state": np.ones(3), "images": {"top": np.ones((1, 1, 3), np.uint8)}, "n": np.float32(1)}
        ),
    }
    for name, content in files.items():
        (folder := root / name).mkdir()
        (path := folder / name).write_bytes(content)
        yield folder, lambda p=path: wire.unpack(p.read_bytes()) if p.name == "message" else kinelex.load_space(p)
    save_statistics(root / "stats/s.json", Statistics.of(np.eye(2)), "openvla")
    yield root / "stats", lambda: load_normalizer(root / "stats/s.json")
    chunks = np.random.default_rng(0).uniform(-1, 1, (9, 4, 2))
    kinelex.fit_tokenizer("cascade", chunks, vocab_size=64).save(root / "cascade")
    kinelex.fit_tokenizer("cascade", chunks, vocab_size=8, rmse=0.02).save(root / "precise")
    shutil.copytree(SHARED / "compat/fast_calvin", root / "fast", copy_function=shutil.copyfile)
    for folder in root / "cascade", root / "precise", root / "fast":
        yield folder, lambda f=folder: (t := kinelex.load_tokenizer(f, horizon=4, dims=2)).decode(t.encode(chunks))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    findings, rounds = set(), int(sys.argv[1]) if sys.argv[1:] else 300
    with tempfile.TemporaryDirectory() as temporary:
        for folder, read in targets(Path(temporary)):
            files = sorted(file for file in folder.rglob("*") if file.is_file())
            for seed in range(rounds):
                rng = np.random.default_rng(seed)
                original = (file := files[rng.integers(len(files))]).read_bytes()
                file.unlink()  # a mapped file must not change under its reader
                file.write_bytes(mutate(original, rng))
                try:
                    read()
                except kinelex.KinelexError:
                    pass
                except Exception as error:
                    if (finding := (folder.name, type(error).__name__, str(error)[:40])) not in findings:
                        findings.add(finding)
                        print(f"{folder.name}/{file.name}, seed {seed}: {error!r:.200}", flush=True)
                file.unlink()
                file.write_bytes(original)
    sys.exit(bool(findings))
