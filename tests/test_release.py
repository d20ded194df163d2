"""The manual's examples, stored formats, and installing."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kinelex
from tests.conftest import python

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures/v1"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    assert python("\n".join([*examples(page), "print('done')"]), cwd=tmp_path).endswith("done\n")


def test_links_lead_somewhere_and_every_name_is_listed():
    for page in PAGES:
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in dir(kinelex) if f"`{name}" not in api or not getattr(kinelex, name)] == []


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("tokenizer-*")), ids=lambda folder: folder.name)
def test_released_tokenizers_open_with_the_same_results(folder):
    known, tokenizer = json.loads((folder / "known.json").read_text()), kinelex.load_tokenizer(folder)
    assert tokenizer.encode(known["chunks"]).tolist() == known["ids"]
    np.testing.assert_allclose(
        tokenizer.decode(known["ids"]), known["decoded"], rtol=0, atol=0 if "cascade" in folder.name else 1e-12
    )


@pytest.mark.parametrize(
    "folder", sorted([*FIXTURES.glob("policy-*"), *FIXTURES.glob("export-*")]), ids=lambda folder: folder.name
)
def test_released_policies_open_with_the_same_results(folder):
    known = json.loads((folder / "known.json").read_text())
    for camera, picture in known["observation"].get("images", {}).items():
        known["observation"]["images"][camera] = np.array(picture, np.uint8)
    np.testing.assert_allclose(
        kinelex.load_policy(folder).infer(known["observation"])["actions"], known["actions"], atol=1e-4
    )


def test_a_released_token_dataset_opens_and_a_newer_one_is_refused(tmp_path):
    assert list(kinelex.TokenDataset(FIXTURES / "tokens")) == json.loads((FIXTURES / "tokens.json").read_text())
    (tmp_path / "_tokens.json").write_text('{"version": 2}')
    with pytest.raises(kinelex.KinelexError, match=r"version 2.*Upgrade"):
        kinelex.TokenDataset(tmp_path)


def install_and_run(folder, requirement, code):
    """Install into a new environment outside the checkout, and run `compare` and `code` there."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    interpreter = folder / "env/bin/python"
    install = [
        "--python",
        interpreter,
        "install",
        "--quiet",
        "--no-compile",
        "--constraint",
        ROOT / "requirements.lock",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install, requirement], check=True)
    if str(requirement).endswith("[sim]"):
        subprocess.run([sys.executable, "-m", "pip", *install, "--no-deps", "gym-aloha", "gym-pusht"], check=True)
    np.savez(folder / "d.npz", action=np.sin(np.arange(120.0))[:, None], episode_ends=np.arange(20, 121, 20), fps=5)
    subprocess.run(
        [folder / "env/bin/kinelex", "compare", "d.npz", "--tokenizers", "bins", "--no-train", "--out", "."],
        cwd=folder,
        check=True,
    )
    subprocess.run([interpreter, "-c", f"import kinelex; {code}"], cwd=folder, check=True)
    assert json.loads((folder / "report.json").read_text())["representations"][0]["tokens_mean"] == 5
    shutil.rmtree(folder / "env")


NO_TORCH = "import importlib.util as u; assert not u.find_spec('torch')"
TRAIN = "kinelex.train(kinelex.Dataset([[0.], [1.]], fps=1, states=[[0.], [1.]]), steps=1)"
USES = {
    "train": TRAIN,
    "vla": "import peft, kinelex.models.backbones.language",
    "sim": f"from kinelex.sim.tasks import TASKS; [t().make().reset(seed=0) for t in TASKS.values()]; {NO_TORCH}",
    "serve": f"import kinelex.runtime.server; kinelex.RemotePolicy; {NO_TORCH}",
    "onnx": f"kinelex.load_policy({str(FIXTURES / 'export-fast')!r}); {NO_TORCH}",
    "export": f"kinelex.export_policy({TRAIN}, 'e')",
    "ray": f"import ray.data; {NO_TORCH}",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_installs_without_torch(wheel, tmp_path):
    install_and_run(tmp_path, wheel, NO_TORCH)


@pytest.mark.installs
def test_a_git_url_installs(tmp_path):
    install_and_run(tmp_path, f"git+{ROOT.as_uri()}", NO_TORCH)


@pytest.mark.installs
@pytest.mark.parametrize("extra", USES)
def test_each_extra_installs_alone(wheel, tmp_path, extra):
    install_and_run(tmp_path, f"{wheel}[{extra}]", USES[extra])
