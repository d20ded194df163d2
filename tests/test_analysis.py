import math

import numpy as np
import pytest

import kinelex
from kinelex import ActionSpace, Dataset, Dimension
from kinelex.actions import Statistics
from kinelex.analysis.ambiguity import measure_ambiguity
from kinelex.analysis.scores import Episode, Evaluation, energy_score, paired, wilson


def choices(targets, states, steps=4, **options):
    """One episode for each target, which it holds."""
    states = np.reshape(states, (len(targets), -1))
    return Dataset(
        np.repeat(targets, steps)[:, None],
        steps * np.arange(1, len(targets) + 1),
        4,
        states.repeat(steps, 0),
        **options,
    )


def share(data):
    return measure_ambiguity(data, 2, np.ones(1)).share


@pytest.mark.parametrize("seed", range(4))
def test_modes_are_told_from_noise_and_from_what_the_state_decides(seed):
    rng = np.random.default_rng(seed)
    sides, noise, cue = rng.permutation(np.repeat([-1.0, 1.0], 50)), rng.normal(size=(100, 3)), rng.normal(size=100)
    assert share(choices(sides, np.zeros(100))) > 0.9
    assert share(choices(sides + 0.1 * cue, noise)) > 0.8
    assert share(choices(sides, sides)) == 0
    assert share(choices(np.sign(cue), cue)) == 0
    assert share(choices(sides, np.column_stack([1e-3 * sides, noise]))) == 0
    assert share(choices(sides, noise, tasks=[f"go {side}" for side in sides])) == 0
    for one_mode in cue, rng.uniform(-1, 1, 100), rng.standard_t(3, 100):
        assert share(choices(one_mode, noise)) <= 0.1


def test_the_average_of_two_modes_is_a_chunk_nobody_demonstrated():
    result = kinelex.compare(choices(np.resize([-1.0, 1.0], 20), np.zeros(20)), tokenizers=["bins"])
    moment = result.ambiguity.moments[0]
    assert abs(moment.average[0]) < 0.06
    assert {abs(chunk[0]) for chunk in moment.chunks} == {1}
    assert result.recommendation.head == "cascade"
    assert {reason.basis for reason in result.recommendation.reasons} == {"measured", "rule of thumb"}


def test_one_episode_is_never_ambiguous_with_itself():
    actions = np.tile(np.resize([-1.0, -1, 1, 1], 40), 20)[:, None]
    assert share(Dataset(actions, 40 * np.arange(1, 21), 10, np.tile(np.arange(40.0), 20)[:, None])) == 0


def test_it_says_when_the_data_cannot_tell():
    sides = np.resize([-1.0, 1.0], 40)
    cases = {
        "no states": Dataset(sides.repeat(2)[:, None], np.arange(2, 82, 2)),
        "too few": choices(sides[:6], np.zeros(6)),
    }
    for reason, data in cases.items():
        result = measure_ambiguity(data, 2, np.ones(1))
        assert result.share is None
        assert reason in result.explanation
    assert (
        "unread camera (wrist)"
        in measure_ambiguity(choices(sides, 0 * sides, absent_cameras=["wrist"]), 2, np.ones(1)).explanation
    )


def test_slow_motion_that_decodes_flat_is_reported():
    ramps = np.linspace(-1, 1, 20)[:, None] + np.linspace(-0.02, 0.02, 10)
    result = kinelex.compare(Dataset(ramps.reshape(-1, 1), 10 * np.arange(1, 21), 10), tokenizers=["fast", "bins"])
    fast, bins, continuous = result.representations
    assert (fast.flat_share, bins.flat_share) == (1, 0)
    assert result.baseline.hold_still_max_error == pytest.approx([0.04])
    assert continuous.max_error[0] < 1e-7
    assert bins.ms_per_step == 50


def findings(actions, **options):
    statistics = options.pop("statistics", None)
    data = Dataset(np.reshape(actions, (1000, -1)), np.arange(100, 1001, 100), 10, **options)
    return {finding.kind: finding for finding in kinelex.inspect(data, statistics=statistics).findings}


WAVE = np.sin(np.arange(1000) / 9)


def test_healthy_data_has_no_findings():
    space = ActionSpace([Dimension("x", "rad", "absolute", state=0)])
    assert not findings(WAVE, states=np.roll(WAVE, 1)[:, None], space=space, statistics=Statistics.of(WAVE[:, None]))


@pytest.mark.parametrize(
    ("kind", "actions", "options"),
    [
        ("constant", np.column_stack([WAVE, 0 * WAVE]), {}),
        ("rare", np.column_stack([WAVE, np.arange(1000) < 5]), {}),
        ("spikes", np.where(np.arange(1000) == 550, 6, WAVE), {}),
        ("idle", np.where(np.arange(1000) % 100 < 30, 0, WAVE), {}),
        ("repeated", WAVE[::2].repeat(2), {}),
        ("copied", WAVE, {"states": np.column_stack([-WAVE, WAVE])}),
        ("wrap", (WAVE + math.tau) % math.tau - math.pi, {}),
        ("wrap", (100 * WAVE) % 4096, {}),
        ("timestamps", WAVE, {"timestamps": np.cumsum(np.resize([0.1, 0.1, 0.3], 1000))}),
        ("statistics", 0.001 * WAVE, {"statistics": Statistics.of([[1.5686], [1.5696]])}),
        ("statistics", WAVE, {"statistics": Statistics.of(57 * WAVE[:, None])}),
        ("units", 90 * WAVE, {"space": ActionSpace([Dimension("x", "rad")])}),
        ("limits", WAVE, {"space": ActionSpace([Dimension("x", high=0.5)])}),
        (
            "mode",
            0.01 * WAVE,
            {"space": ActionSpace([Dimension("x", mode="absolute", state=0)]), "states": np.cumsum(WAVE)[:, None]},
        ),
    ],
)
def test_each_fault_is_found(kind, actions, options):
    found = findings(actions, **options)
    assert found[kind].remedy
    assert next(iter(found.values())).severity != "note"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gr1_pick_place", "25 of 44"),
        ("rebot", "18% of the frames repeat"),
        ("rebot", "one episode"),
        ("dobot_cr5", "Spikes in joint_4_vel"),
        ("g1", "absent"),
        ("pusht.zarr", "rate is not stored"),
    ],
)
def test_findings_agree_with_what_is_known_of_the_real_data(shared, cli, name, text):
    assert text in cli("inspect", shared / "data" / name)


def test_guesses_are_shown_and_change_nothing(shared):
    data = kinelex.load_dataset(shared / "data/koch_screwdriver")
    assert [guess.mode for guess in kinelex.inspect(data).guesses] == ["absolute"] * 5 + ["velocity"]
    assert {d.mode for d in kinelex.fit_tokenizer("bins", data.chunks(5)).space.dimensions} == {None}


def test_energy_score_prefers_a_sampler_to_the_mean():
    rng = np.random.default_rng(0)
    targets = rng.choice([-1.0, 1.0], (4000, 1))
    assert energy_score(np.zeros((4000, 4, 1)), targets) == 1
    assert energy_score(rng.choice([-1.0, 1.0], (4000, 4, 1)), targets) == pytest.approx(0.5, abs=0.03)


def test_intervals_and_pairs():
    def wins(count):
        return Evaluation.of("task", [Episode(seed, seed < count, float(seed < count), 1) for seed in range(20)])

    assert wilson(16, 20) == pytest.approx((0.58, 0.92), abs=0.005)
    assert [paired(wins(16), wins(other)).verdict for other in (14, 16, 5)] == ["no clear difference"] * 2 + ["better"]
    assert paired(wins(10), wins(16)).success_p_value == pytest.approx(2 / 64)


def test_regression_is_advised_only_where_the_state_decides_the_motion():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (40, 1)) + np.linspace(0, 1, 20)
    for noise, head in (0, "regression"), (0.3, "cascade"):
        actions = states + rng.normal(0, noise, states.shape)
        data = Dataset(actions.reshape(-1, 1), 20 * np.arange(1, 41), 5, states.reshape(-1, 1))
        assert kinelex.compare(data, tokenizers=[]).recommendation.head == head
