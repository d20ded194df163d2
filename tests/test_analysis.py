import math

import numpy as np
import pytest

import kinelex
from kinelex import ActionSpace, Dataset, Dimension
from kinelex.actions import Statistics
from kinelex.analysis.prediction import Misses
from kinelex.analysis.scores import Episode, Evaluation, paired, wilson


def test_slow_motion_that_decodes_flat_is_reported():
    ramps = np.linspace(-1, 1, 20)[:, None] + np.linspace(-0.02, 0.02, 10)
    result = kinelex.compare(
        Dataset(ramps.reshape(-1, 1), 10 * np.arange(1, 21), 10), tokenizers=["fast", "bins"], train=False
    )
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

    def energy(samples):
        misses = (samples - targets)[..., None, None]
        return Misses(np.zeros(4000), np.ones((4000, 1), bool), misses, misses[:, 0], misses[:, 0]).energy().mean()

    assert energy(np.zeros((4000, 4))) == 1
    assert energy(rng.choice([-1.0, 1.0], (4000, 4))) == pytest.approx(0.5, abs=0.03)


def test_intervals_and_pairs():
    def wins(count):
        return Evaluation.of("task", [Episode(seed, seed < count, float(seed < count), 1) for seed in range(20)])

    assert wilson(16, 20) == pytest.approx((0.58, 0.92), abs=0.005)
    assert [paired(wins(16), wins(other)).verdict for other in (14, 16, 5)] == ["no clear difference"] * 2 + ["better"]
    assert paired(wins(10), wins(16)).success_p_value == pytest.approx(2 / 64)
