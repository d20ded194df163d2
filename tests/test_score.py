"""The score without a simulator, against answers that are known."""

import json

import numpy as np
import pytest

import kinelex
from kinelex import Dataset, KinelexError, RemotePolicy, load_policy, load_space
from kinelex.base.errors import OutputError
from kinelex.base.storage import to_json
from kinelex.data.obstacle import Obstacle
from tests.conftest import TINY, serving, waves

HORIZON = 8


class Answering:
    """A policy that is only `infer`. The state's last column is the frame number."""

    def __init__(self, answer):
        self.answer = answer

    def infer(self, observation):
        return {"actions": self.answer(int(observation["state"][-1]))}


@pytest.fixture(scope="module")
def data():
    actions = waves(np.random.default_rng(0), 600, 3) * [1, 100, 0]
    return Dataset(actions, np.arange(60, 601, 60), 10, np.arange(600.0)[:, None])


def recorded(data, frame):
    return data.actions[np.minimum(frame + np.arange(HORIZON), frame // 60 * 60 + 59)]


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_share_of_the_way_to_holding_still_scores_that_share(data, share):
    score = kinelex.evaluate(Answering(lambda t: (1 - share) * recorded(data, t) + share * data.actions[t - 1]), data)
    figures = [score.energy_ratio, score.error_ratio, *score.error_interval]
    figures += [part.error_ratio for part in (*score.by_step, *score.by_dimension[:2])]
    assert figures == pytest.approx([share] * len(figures), abs=1e-9)
    assert (score.by_dimension[2].error_ratio, score.held_out, score.moments) == (None, None, 300)
    assert score.by_dimension[1].largest_jump <= (1 - share) * score.by_dimension[1].demonstrated_jump + 1e-9


def test_the_energy_ratio_prefers_the_true_fork_to_its_average():
    rng = np.random.default_rng(0)
    ways = rng.choice([-1.0, 1.0], 30)
    data = Dataset(np.outer(ways, [0, 1]).reshape(-1, 1), 2 * np.arange(1, 31), 1, np.zeros((60, 1)))
    forks = [
        kinelex.evaluate(Answering(lambda _: rng.choice([-1.0, 1.0], (1, 1))), data).energy_ratio for _ in range(20)
    ]
    assert np.mean(forks) == pytest.approx(0.5, abs=0.06)
    assert kinelex.evaluate(Answering(lambda _: np.zeros((1, 1))), data).energy_ratio == pytest.approx(1)


def test_steady_motion_is_what_carrying_on_predicts():
    ramp = Dataset(np.tile(np.arange(400.0), 2)[:, None], [400, 800], 10, np.zeros((800, 1)))
    assert kinelex.evaluate(Answering(lambda _: np.zeros((4, 1))), ramp, moments=20).continuing_ratio < 0.06


def test_refusals_are_counted_and_never_scored(data):
    def answer(frame):
        if frame % 2:
            raise OutputError("Too wild.")
        return recorded(data, frame)

    score = kinelex.evaluate(Answering(answer), data)
    assert (score.refusals["OutputError"] + score.moments, score.error_ratio) == (300, 0)
    with pytest.raises(KinelexError, match=r"no moment.*Too wild"):
        kinelex.evaluate(Answering(lambda _: answer(1)), data)
    with pytest.raises(KinelexError, match="NaN"):
        kinelex.evaluate(Answering(lambda t: recorded(data, t) * np.nan), data)


def test_a_policy_knows_its_own_episodes_in_any_set_and_through_a_server(tmp_path):
    data = Obstacle().demonstrations(20)
    trained = kinelex.train(data, "regression", out=tmp_path, steps=300, **TINY)
    policy = load_policy(tmp_path)
    score = kinelex.evaluate(policy, data, moments=30)
    assert (score.episodes, score.held_out, score.error_ratio) == ([3, 13], True, trained.score.error_ratio)
    assert policy.facts.energy_ratio == score.energy_ratio < 0.5
    assert kinelex.evaluate(policy, data.select([13, 0, 3]), moments=4).episodes == [0, 2]
    assert kinelex.evaluate(policy, data.select([0, 1]), moments=4).held_out is False
    with serving(policy) as (url, _), RemotePolicy(url) as remote:
        served = kinelex.evaluate(remote, data, moments=30)

    def rounded(result):  # a local policy answers in batches, whose float32 sums differ in the last place
        return json.loads(to_json(result.figures()), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))

    assert json.loads(to_json(served.figures())) == rounded(score)


def test_too_few_episodes_give_a_score_that_is_not_passed_off_as_held_out():
    policy = kinelex.train(Obstacle().demonstrations(4), "regression", steps=20, **TINY)
    assert (policy.score.held_out, policy.score.episodes, policy.facts.error_ratio) == (False, [0, 1, 2, 3], None)


def test_nothing_is_fitted_to_a_held_out_episode():
    data = Obstacle().demonstrations(10)
    first = kinelex.train(data, steps=5, **TINY)
    data.actions[data.rows(3)] *= 1.5
    second = kinelex.train(data, steps=5, **TINY)
    np.testing.assert_equal(first.backend.state(), second.backend.state())
    assert first.pipeline.guard.envelopes == second.pipeline.guard.envelopes


def test_the_command_that_train_suggests_gives_a_page_and_json(cli, tmp_path):
    data, names = Obstacle().demonstrations(20), ["<b>x</b>", "y"]
    np.savez(path := tmp_path / "d.npz", action=data.actions, state=data.states, episode_ends=data.episode_ends)
    (space := tmp_path / "space.json").write_text(json.dumps([{"name": name} for name in names]))
    said = cli("train", path, "--fps", 10, "--space", space, "--out", tmp_path / "p", "--steps", 200, "--width", 32)
    assert "2 held-out episodes" in said
    suggested = said.partition("  kinelex ")[2].partition("  #")[0].split()
    figures = json.loads(cli(*suggested, "--json"))
    assert 0 < figures["energy_ratio"] < 0.6 and [d["name"] for d in figures["by_dimension"]] == names
    page = (tmp_path / "p/score.html").read_text()
    assert "Episode 13" in page and names[0] not in page
    with pytest.raises(SystemExit, match="Give --data"):
        cli("eval", tmp_path / "p")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "toml"])
def test_the_guessed_space_is_written_and_read_back(cli, tmp_path, suffix):
    path = waves(np.random.default_rng(0), 201, 3)
    actions = np.column_stack([path[1:, 1], np.diff(path[:, 0]), path[1:, 2] > 0])
    np.savez(data := tmp_path / "d.npz", action=actions, state=path[:-1], fps=10)
    declared = [{"name": "=1+1", "unit": "rad", "high": 2.5}, {"name": "b, c"}, {"name": "jaw"}]
    (given := tmp_path / "given.json").write_text(json.dumps(declared))
    cli("inspect", data, "--space", given, "--write-space", file := tmp_path / f"space.{suffix}")
    first, second, third = load_space(file).dimensions
    assert first == kinelex.Dimension("=1+1", "rad", "absolute", high=2.5, state=1)
    assert (second.name, second.mode, third.gripper) == ("b, c", "delta", "continuous")
    assert not any(line.startswith("=") for line in file.read_text().splitlines())
