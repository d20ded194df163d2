"""The commands that need no PyTorch, and the report."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import kinelex
from kinelex.data.obstacle import Obstacle
from kinelex.report.page import write_report
from kinelex.report.terminal import show_comparison
from tests import writers
from tests.conftest import python

HOSTILE = "</title><script>document.title='x'</script><img src=x> [bold]$\\frac$ {{7*7}} \x1b[2J"


def test_demo_runs_without_torch(tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None; from kinelex.cli import main; main(['demo', '--json', '--out', '.'])"
    )
    result = json.loads(python(code, cwd=tmp_path))
    assert result == json.loads((tmp_path / "report.json").read_text())
    assert [result["dataset"][key] for key in ("episodes", "frames", "dims", "fps")] == [100, 4000, 2, 20]
    rows = {row["name"]: row for row in result["representations"]}
    assert (rows["cascade"]["tokens_max"], rows["bins"]["tokens_mean"]) == (4, 40)
    assert 0.03 < result["ambiguity"]["share"] < 0.5
    assert result["recommendation"]["head"] is None


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from kinelex.cli import main; main(['--help']); "
        "print({'numpy', 'numba', 'torch', 'pyarrow'} & set(sys.modules))"
    )
    assert python(code).endswith("set()\n")


def test_a_missing_extra_is_named():
    code = (
        "import sys; sys.modules['torch'] = None; from kinelex.cli import main; main(['train', '--task', "
        "'obstacle', '--out', 'x'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, "'train' extra" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_the_page_works_offline_and_text_stays_text(tmp_path, capsys):
    demos = Obstacle().demonstrations(40)
    space = kinelex.ActionSpace.named([HOSTILE, HOSTILE + "y"])
    data = kinelex.Dataset(
        demos.actions, demos.episode_ends, 10, demos.states, space, name=HOSTILE, tasks=[HOSTILE] * 40
    )
    result = kinelex.compare(data, heads=["l1"], minutes=0.005)
    show_comparison(result)
    assert "[bold]$\\frac$ {{7*7}} \\x1b[2J" in capsys.readouterr().out
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page, requests = browser.new_page(offline=True, viewport={"width": 420, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := write_report(result, tmp_path).as_uri())
        assert (requests, page.locator("script, img").count()) == ([url], 0)
        assert page.text_content("h1") == page.text_content(".task") == HOSTILE
        tops = [
            page.locator(part).bounding_box()["y"]
            for part in ("#verdict", "#trial svg", "#staircase svg", "#curves svg", "#moments svg")
        ]
        assert tops == sorted(tops)
        assert "Regression would average" in page.text_content("#verdict")
        assert "regression's average" in page.text_content("#moments")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_fit_saves_a_tokenizer_that_keeps_its_tolerance(cli, shared, tmp_path):
    path = shared / "data/koch_screwdriver"
    printed = json.loads(cli("fit", path, "--tokenizer", "cascade", "--tolerance", 0.5, "--out", tmp_path, "--json"))
    tokenizer, chunks = kinelex.load_tokenizer(tmp_path), kinelex.load_dataset(path).chunks(30)
    assert np.abs(tokenizer.decode(tokenizer.encode(chunks)) - chunks).max() == max(printed["max_error"]) <= 0.5
    assert tokenizer.space.names[0] == "shoulder_pan.pos"


def test_compare_reports_refusals_and_budgets(cli, shared, tmp_path):
    options = "--fps", 5, "--tolerance", 1e-4, "--max-tokens", 30, "--no-train", "--json"
    result = json.loads(cli("compare", shared / "data/bridge_rlds", "--out", tmp_path, *options))
    assert "best it can do" in result["refused"]["openvla"]
    cascade = next(row for row in result["representations"] if row["name"] == "cascade")
    assert max(cascade["max_error"]) <= 1e-4


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([20, 20], [], "--fps"),
        ([20, 20], ["--fps", 0], "not 0"),
        ([20, 20], ["--fps", 50], "shorter than the horizon of 50"),
        ([20], ["--fps", 5], "One episode is too little"),
        ([20, 20], ["--fps", 5, "--tokenizers", "fats"], "Did you mean 'fast'"),
        ([20, 20], ["--fps", 5, "--tolerance", "1mm"], "1mm"),
    ],
)
def test_mistakes_exit_with_their_cause_and_write_nothing(cli, tmp_path, lengths, options, cause):
    path = writers.npz(tmp_path, writers.random_episodes(lengths))
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=cause):
        cli("compare", path, "--out", tmp_path / "out", *options)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
