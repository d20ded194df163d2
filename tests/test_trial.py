import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

import kinelex
from kinelex.analysis.ambiguity import Ambiguity
from kinelex.analysis.prediction import Ratio, Ratios
from kinelex.analysis.recommendation import recommend
from kinelex.analysis.scores import Episode, Evaluation
from kinelex.analysis.trial import Entrant, HeadResult, judge
from kinelex.data.obstacle import Obstacle
from kinelex.models import heads
from kinelex.models.recipes import RECIPES
from kinelex.training import loop
from kinelex.workflows.trial import contenders
from tests.motions import fork, out_and_back

FORKS, NO_FORKS = (Ambiguity(0.0, "", has_forks, judged_share=1) for has_forks in (True, False))
UNKNOWN = Ambiguity(None, "")


def ratio(value, spread=0.0, episodes=10):
    return Ratio(value, dict(enumerate(np.resize([spread, -spread], episodes))))


def entrant(name, steps, energy, error, *, wins=None, keeps_up=None, spread=0.0):
    run = wins is not None and Evaluation.of("task", [Episode(i, i < wins, float(i < wins), 1) for i in range(20)])
    result = HeadResult(
        name=name,
        options=[],
        representation="continuous",
        training_steps=1,
        sequential_steps=steps,
        latency_ms=1,
        keeps_up=keeps_up,
        energy_ratio=energy,
        energy_interval=None,
        error_ratio=error,
        error_interval=None,
        closed_loop=run or None,
    )
    return Entrant(result, Ratios(ratio(energy, spread), ratio(error, spread), ratio(1), ratio(2)))


def standings(entrants, ambiguity):
    return [(head.name, head.standing) for head in judge(entrants, ambiguity).heads]


def test_a_lead_must_be_large_enough_and_hold_from_episode_to_episode():
    assert ratio(0.5).beats(ratio(0.6))
    assert not ratio(0.5).beats(ratio(0.54))
    assert not ratio(0.5, spread=0.2).beats(ratio(0.6))
    assert ratio(0.5, spread=0.2).beats(ratio(0.6, spread=0.2))
    assert not ratio(0.1, episodes=1).beats(ratio(0.9, episodes=1))
    assert ratio(0.5, spread=0.3).interval == pytest.approx((0.5 - 0.2262, 0.5 + 0.2262), abs=1e-3)


def test_an_average_wins_only_where_it_is_safe():
    entrants = [entrant("mean", 1, 0.5, 0.5), entrant("sharp", 4, 0.45, 0.52), entrant("wide", 4, 0.35, 0.7)]
    assert standings(entrants, NO_FORKS) == [("mean", "advised"), ("sharp", "tie"), ("wide", "worse")]
    assert standings(entrants, UNKNOWN) == [("sharp", "advised"), ("mean", "averages"), ("wide", "worse")]
    assert standings(entrants, FORKS) == [("wide", "advised"), ("sharp", "worse"), ("mean", "averages")]
    assert standings([entrant("mean", 1, 0.1, 0.1), entrant("flow", 4, 0.07, 0.09)], UNKNOWN)[0] == ("mean", "advised")
    assert standings([entrant("short", 3, 0.11, 0.3), entrant("flow", 4, 0.07, 0.09)], FORKS)[1] == ("short", "worse")
    assert standings(entrants[:1], FORKS) == [("mean", "averages")]


def test_the_budget_and_the_closed_loop_overrule_the_ratios():
    slow, quick = entrant("slow", 50, 0.1, 0.2, keeps_up=False), entrant("quick", 4, 0.4, 0.5, keeps_up=True)
    assert standings([slow, quick], FORKS) == [("quick", "advised"), ("slow", "too slow")]
    fails, works = entrant("fails", 4, 0.1, 0.2, wins=2), entrant("works", 4, 0.9, 1.2, wins=18)
    assert standings([fails, works], NO_FORKS) == [("works", "advised"), ("fails", "worse")]
    assert standings([entrant("noisy", 4, 0.6, 0.8, spread=0.5)], UNKNOWN) == [("noisy", "unproven")]


def test_of_codes_that_are_learnt_equally_well_the_shortest_is_named():
    def writer(name, steps, error):
        result, ratios = entrant(name, steps, error, error)
        return Entrant(replace(result, representation=name), ratios)

    entrants = [entrant("flow", 4, 0.2, 0.3), writer("long", 40, 0.5), writer("short", 8, 0.53), writer("bad", 2, 0.8)]
    options = {"horizon": 10, "fps": 10, "source": ["my data"], "tried": True}
    advice = recommend(judge(entrants, UNKNOWN), [], None, UNKNOWN, **options)
    assert (advice.head, advice.tokenizer, advice.command) == ("flow", "short", "kinelex train 'my data' --out=policy")


def test_every_tokenizer_gets_a_writer():
    writers = contenders(None, ["fast", "cascade", "bspline"])[-3:]
    assert writers == [("fast", "fast", None), ("tokens", "tokens", None), ("bspline", "tokens", "bspline")]


@pytest.fixture
def briefly(monkeypatch):
    """Options under which each head trains for some 300 steps, however busy the machine is."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(loop, "clock", lambda: next(ticks) / 15)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 1000)
    for name in "regression", "flow":
        monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], width=64, depth=2, learning_rate=6e-3))
    return {"tokenizers": [], "heads": ["regression", "flow"], "minutes": 1}


def test_out_and_back_is_for_regression_and_a_fork_is_not(briefly):
    plain, forked = (kinelex.compare(data, **briefly) for data in (out_and_back(0), fork(0)))
    assert (plain.recommendation.head, plain.ranked_by) == ("regression", "error")
    assert [(head.name, head.standing) for head in forked.heads] == [("flow", "advised"), ("regression", "averages")]
    assert 0 < forked.heads[0].energy_interval[0] < forked.heads[0].energy_ratio < 0.5


def test_nothing_is_advised_for_shuffled_actions(briefly):
    data = out_and_back(0)
    shuffled = kinelex.Dataset(np.random.default_rng(0).permutation(data.actions), data.episode_ends, 10, data.states)
    result = kinelex.compare(shuffled, **briefly)
    assert (result.recommendation.head, result.recommendation.command, len(result.heads)) == (None, None, 2)
    assert "Nothing clearly beats holding still or the mean" in result.recommendation.summary


def test_a_task_adds_the_closed_loop_and_the_advised_command_runs(briefly, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--heads", "regression,flow", "--minutes", 1, "--tokenizers", "bins", "--out", "."
    assert "closed loop" in cli("compare", "--task", "obstacle", "--eval-episodes", 20, *options)
    report = json.loads((tmp_path / "report.json").read_text())
    first, second = report["heads"]
    assert (first["name"], second["versus_best"]["verdict"], first["sequential_steps"]) == ("flow", "worse", 4)
    assert report["recommendation"]["command"] in (tmp_path / "report.html").read_text()
    cli(*shlex.split(report["recommendation"]["command"])[1:], "--steps", 1)
    assert kinelex.load_policy("policy").blueprint.recipe == "flow"


def test_a_head_that_answers_nan_gets_no_score(monkeypatch):
    class Broken(heads.RegressionHead):
        def generate(self, context, noise):
            return super().generate(context, noise) * torch.nan

    monkeypatch.setitem(RECIPES, "broken", RECIPES["l1"])
    kinelex.register_head("broken", lambda b, _: Broken(b, heads.Regressor(b), power=2))
    assert "broken" in [head.name for head in contenders(None, [])]
    result = kinelex.compare(Obstacle().demonstrations(20), tokenizers=[], heads=["broken", "cascade"], minutes=0.01)
    assert [(head.name, head.representation) for head in result.heads] == [("cascade", "continuous")]
    assert "nan" in result.refused["The broken head"]


def test_without_a_trial_no_winner_is_named_but_the_budget_holds():
    result = kinelex.compare(
        Obstacle().demonstrations(20), tokenizers=["bins", "cascade"], train=False, ms_per_token=30
    )
    advice = result.recommendation
    assert (advice.head, advice.tokenizer, advice.command, result.heads) == (None, None, None, [])
    assert [row.keeps_up for row in result.representations] == [False, True, True]  # 20, 4 and 4 steps in 500 ms
    assert [reason.topic for reason in advice.reasons] == ["precision", "length", "ambiguity", "horizon"]
    assert {point.study for point in result.tradeoffs if point.name == "cascade"} == {
        "error",
        "horizon",
        "rate",
        "relative",
    }


def test_clipping_is_given_by_dimension():
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 100, 2))
    actions[3::5, :, 0] /= 2
    actions[3::5, ::4, 1] = 5  # in the held-out episodes alone
    actions[3::5, :, 1] = np.where(actions[3::5, :, 1] == 5, 5, 0)
    data = kinelex.Dataset(actions.reshape(-1, 2), np.arange(100, 1001, 100), 4)
    rows = kinelex.compare(data, tokenizers=["bins", "cascade"], train=False).representations
    assert [row.clipped_by_dimension for row in rows] == [[0, 0.25], [0, 0.25], [0, 0]]
