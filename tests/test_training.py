import json
import os
import subprocess
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

import kinelex
from kinelex import ActionSpace, Dataset, Dimension, KinelexError, load_policy
from kinelex.actions import ConvertUnits
from kinelex.data.obstacle import Obstacle
from kinelex.models import heads
from kinelex.sim.tasks import find_task
from kinelex.training import loop
from tests.conftest import ENOUGH, TINY, free_port, python


def weights(policy):
    return np.concatenate([array.ravel() for array in policy.backend.state().values()])


def test_squared_error_drives_into_the_obstacle(trained):
    assert kinelex.evaluate(load_policy(trained("regression", 600)), "obstacle").outcomes["collided"] > 60


@pytest.mark.parametrize("recipe", ENOUGH)
def test_generative_heads_pass_it_on_both_sides(trained, recipe):
    result = kinelex.evaluate(load_policy(trained(recipe, ENOUGH[recipe])), "obstacle", episodes=300)
    assert result.success_rate >= 0.9
    assert 0.4 <= result.outcomes["left"] / (result.outcomes["left"] + result.outcomes["right"]) <= 0.6


def test_squared_error_answers_the_mean_of_two_modes():
    data = Dataset(np.resize([-1.0, 1.0], (100, 1)), np.arange(1, 101), 1, np.zeros((100, 1)))
    assert kinelex.train(data, "regression", steps=200, hold_out=0, **TINY).infer({"state": [0]})[
        "actions"
    ].item() == pytest.approx(0, abs=0.05)


def test_the_same_seed_and_steps_give_the_same_weights_also_after_a_kill(tmp_path, monkeypatch):
    options = {"task": "obstacle", "steps": 40, **TINY}
    whole = weights(kinelex.train(None, **options))
    assert (weights(kinelex.train(None, seed=1, **options)) != whole).any()
    advance, seen = loop.Loop._advance, []

    def dying(self, *arguments):
        seen.append(self.progress.step)
        if len(seen) == 26:
            raise KeyboardInterrupt
        return advance(self, *arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Loop, "_advance", dying)
    with pytest.raises(KeyboardInterrupt):
        kinelex.train(None, out=tmp_path, **options)
    with pytest.raises(KinelexError, match="unfinished run with other"):
        kinelex.train(None, out=tmp_path, seed=3, **options)
    np.testing.assert_array_equal(weights(kinelex.train(None, out=tmp_path, **options)), whole)
    assert len(seen) == 41
    assert list(tmp_path.glob("logs/events.*"))


def test_a_diverging_run_leaves_the_saved_policy(tmp_path):
    first = kinelex.train(None, task="obstacle", out=tmp_path, steps=5, **TINY)
    with pytest.raises(KinelexError, match="diverged"):
        kinelex.train(None, task="obstacle", out=tmp_path, steps=300, learning_rate=1e5, **TINY)
    np.testing.assert_array_equal(weights(load_policy(tmp_path)), weights(first))


def test_two_processes_train_as_one_does(tmp_path):
    arguments = [
        "train",
        "--task",
        "obstacle",
        "--recipe",
        "regression",
        "--steps",
        "30",
        "--width",
        "32",
        "--depth",
        "1",
    ]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(free_port()),
    ]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, *launch, "-m", "kinelex", *arguments, "--out", tmp_path],
        check=True,
        env=environment,
        timeout=200,
    )
    one, two = kinelex.train(None, "regression", task="obstacle", steps=30, **TINY), load_policy(tmp_path)
    observation = one.example_observation()
    np.testing.assert_allclose(two.infer(observation)["actions"], one.infer(observation)["actions"], atol=3e-3)


def test_a_policy_holds_its_pipeline_and_checks_itself(tmp_path, monkeypatch):
    policy = kinelex.train(Obstacle().demonstrations(10), "diffusion-mlp", out=tmp_path, horizon=20, steps=20, **TINY)
    observation = policy.example_observation() | {"seed": 5}
    actions = policy.infer(observation)["actions"]
    np.testing.assert_array_equal(load_policy(tmp_path).infer(observation)["actions"], actions)
    assert actions.shape == (20, 2)
    assert load_policy(tmp_path, sampling_steps=10).backend.network.head.steps == 10
    monkeypatch.setattr(heads.denoising, "time_features", lambda time: torch.zeros(len(time), 8))
    with pytest.raises(KinelexError, match="no longer gives its known outputs"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ({}, "'state' is missing"),
        ({"state": [1, 2, 3]}, r"\(2,\), not \(3,\)"),
        ({"state": [0, np.nan]}, "NaN"),
        ({"state": ["a", "b"]}, "real numbers"),
        ({"state": [1e30, 0]}, "outside"),
        ([0, 0], "dictionary"),
    ],
)
def test_bad_observations(trained, observation, cause):
    with pytest.raises(KinelexError, match=cause):
        load_policy(trained("flow", 1200)).infer(observation)


def test_robot_units_come_back_whatever_the_dimensions_mean():
    """A wrapping angle, a constant, a binary gripper, a delta, and a target far from zero."""
    phase = np.tile(np.arange(30.0), 8)
    angle = lambda step: (3 + 0.05 * step + np.pi) % (2 * np.pi) - np.pi  # noqa: E731
    actions = np.column_stack([angle(phase + 1), 0 * phase + 0.3, phase > 14, 0.001 * phase, 500 + phase])
    dimensions = [
        Dimension("turn", "rad", "absolute", period=2 * np.pi, state=0),
        Dimension("still"),
        Dimension("jaw", gripper="binary", open=0, closed=1),
        Dimension("by", mode="delta"),
        Dimension("far", mode="absolute", state=1),
    ]
    data = Dataset(
        actions, np.arange(30, 241, 30), 5, np.column_stack([angle(phase), 499 + phase]), ActionSpace(dimensions)
    )
    policy = kinelex.train(data, "regression", steps=1000, **TINY)
    for frame in 0, 20:
        errors = abs(policy.infer({"state": data.states[frame]})["actions"] - actions[frame : frame + 5]).max(0)
        assert (errors <= [0.02, 0, 0, 0.002, 0.1]).all()


def test_a_policy_and_a_task_must_agree(trained):
    policy, task = load_policy(trained("flow", 1200)), find_task("obstacle")
    others = {
        "2 action dimensions, but .* 14": find_task("obstacle-arms"),
        "unit 'm' .* 'mm'": replace(task, space=ConvertUnits(task.space, {"m": "mm"}).space),
        "10 Hz, but .* 20": replace(task, fps=20),
        "must have shape": replace(task, observe=lambda _: {"state": np.zeros(9)}),
    }
    for cause, other in others.items():
        with pytest.raises(KinelexError, match=cause):
            kinelex.evaluate(policy, other)


def test_an_episode_depends_only_on_its_seed(trained):
    policy = load_policy(trained("flow", 1200))
    assert (
        kinelex.evaluate(policy, "obstacle", episodes=20).results[:7]
        == kinelex.evaluate(policy, "obstacle", episodes=7).results
    )


def test_eval_with_a_users_task_a_rival_and_a_video(trained, cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("from kinelex.sim.tasks import find_task\ntask = find_task('obstacle')")
    monkeypatch.syspath_prepend(tmp_path)
    options = (
        "--task",
        "mine:task",
        "--episodes",
        20,
        "--against",
        trained("regression", 600),
        "--video",
        tmp_path / "v.mp4",
    )
    assert "better" in cli("eval", trained("flow", 1200), *options)
    result = json.loads(cli("eval", trained("flow", 1200), *options, "--json"))
    with av.open(tmp_path / "v.mp4") as video:
        assert len(list(video.decode(video=0))) == sum(episode["steps"] for episode in result["results"][:4])


def test_pusht_is_learnt_from_the_human_demonstrations(shared):
    policy = kinelex.train(kinelex.load_dataset(shared / "data/pusht.zarr"), task="pusht", steps=3500, width=128)
    assert kinelex.evaluate(policy, "pusht", episodes=15).score > 0.75


def test_metaworld_is_learnt_from_its_expert(monkeypatch):
    monkeypatch.setattr("kinelex.sim.metaworld.TRIES_ALONE", 30)
    policy = kinelex.train(None, "regression", task="metaworld-door-open", steps=600, width=128, depth=2)
    assert kinelex.evaluate(policy, "metaworld-door-open", episodes=6).success_rate > 0.6


@pytest.mark.parametrize("recipe", ["flow-l1", "act", "fast", "tokens", "parallel", "cascade"])
def test_an_export_gives_the_same_actions_without_torch(trained, cli, tmp_path, recipe):
    policy = load_policy(folder := trained(recipe, ENOUGH.get(recipe, 150)))
    cli("export", folder, "--out", tmp_path)
    observations = [
        {"state": [-0.5, 0.002 * i], "seed": i, "committed": [[-0.45, 0.0]] * (i % 3) or None} for i in range(9)
    ]
    code = f"""import sys, json; sys.modules["torch"] = None
import kinelex; policy = kinelex.load_policy(".")
answers = policy.infer_batch([policy.prepare(o) for o in {observations}])
print(json.dumps([answer["actions"].tolist() for answer in answers]))"""
    np.testing.assert_allclose(
        json.loads(python(code, cwd=tmp_path)), [policy.infer(o)["actions"] for o in observations], atol=1e-4
    )


def test_profile(trained, cli):
    result = json.loads(cli("profile", trained("flow", 1200), "--seconds", 0.1, "--json"))
    assert (result["tick_ms"], result["budget_ms"], sum(result["stages"].values())) == (100, 500, pytest.approx(1))
    assert 0 < result["median_ms"] <= result["p99_ms"]


def test_a_wild_output_fails_its_episode_and_can_still_be_timed(trained, monkeypatch):
    policy = load_policy(trained("regression"))
    monkeypatch.setattr(policy.backend, "sample", lambda *_: np.full((1, 10, 2), 99.0))
    assert kinelex.evaluate(policy, "obstacle", episodes=3).outcomes == {"error": 3}
    assert kinelex.profile(policy, 0.01).calls >= 20
