import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinelex import KinelexError, fit_tokenizer

SINE = (0.4 * np.sin(2 * np.pi * np.linspace(0, 1, 200))).reshape(1, 200, 1)


def column(*values):
    return np.array(values, dtype=float).reshape(-1, 1, 1)


@pytest.mark.parametrize(("bins", "error", "values"), [(8, 0.0625, 8), (32, 0.0156, 26), (256, 0.0020, 160)])
def test_sine_staircase(bins, error, values):
    tokenizer = fit_tokenizer("bins", SINE, vocab_size=bins, low=-0.5, high=0.5)
    restored = tokenizer.decode(tokenizer.encode(SINE))
    assert abs(restored - SINE).max() == pytest.approx(error, abs=5e-5)
    assert len(np.unique(restored)) == values


def test_hundred_bins_over_one_unit_err_by_half_a_bin():
    ramp = column(*np.linspace(0, 1, 1001))
    tokenizer = fit_tokenizer("bins", ramp, vocab_size=100, normalize="minmax")
    assert abs(tokenizer.errors(ramp)).max() == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("steps", "dims", "tokens"), [(1, 14, 14), (10, 14, 140), (50, 14, 700), (100, 14, 1400), (20, 7, 140)]
)
def test_one_token_a_number(smooth, steps, dims, tokens):
    chunks = smooth(3, steps, dims)
    assert fit_tokenizer("bins", chunks).encode(chunks).lengths.tolist() == [tokens] * 3


def test_five_bins_keep_two_modes_that_a_mean_loses():
    demos = column(*[-1] * 50, *[1] * 50)
    tokenizer = fit_tokenizer("bins", demos, vocab_size=5)
    chances = np.bincount(tokenizer.encode(demos).ids.ravel()) / 100
    assert chances.tolist() == [0.5, 0, 0, 0, 0.5]
    drawn = tokenizer.grammar(1000).sample(lambda _: np.where(chances > 0, 0, -np.inf), np.random.default_rng(0))
    assert set(tokenizer.decode(drawn).round(6).ravel()) == {-0.8, 0.8}


def test_edges_and_clips():
    values = column(-1.2, -1, 1, 1.2)
    tokens = fit_tokenizer("bins", values, normalize="none").encode(values)
    assert (tokens.ids.ravel().tolist(), tokens.clipped) == ([0, 0, 255, 255], 2)


@given(st.floats(-1, 1), st.integers(2, 5000))
def test_error_is_at_most_half_a_bin(value, bins):
    tokenizer = fit_tokenizer("bins", column(-1, 1), vocab_size=bins, normalize="none")
    assert abs(tokenizer.errors(column(value)).item()) <= 1 / bins + 1e-12


def test_openvla_published_vectors(shared):
    vectors = json.loads((shared / "compat/vectors.json").read_text())["openvla"]
    actions = column(*vectors["actions"])
    tokenizer = fit_tokenizer("openvla", actions, normalize="none")
    assert tokenizer.encode(actions).ids.ravel().tolist() == vectors["token_ids"]
    np.testing.assert_allclose(tokenizer.decode(tokenizer.encode(actions)).ravel(), vectors["decoded"], atol=1e-7)


def test_openvla_ids_count_down_and_text_ids_raise():
    actions = column(-1, -0.5, 0, 0.5, 0.999, 1)
    tokenizer = fit_tokenizer("openvla", actions, normalize="none")
    assert tokenizer.encode(actions).ids.ravel().tolist() == [31999, 31936, 31872, 31808, 31745, 31744]
    for foreign in 100, 32000:
        with pytest.raises(KinelexError, match=f"Id {foreign} .* 31744 to 31999"):
            tokenizer.decode([[foreign]])


def test_openvla_statistics_leave_the_masked_gripper_alone(shared):
    path = shared / "compat/openvla_dataset_statistics.json"
    entry = json.loads(path.read_text())["libero_goal"]["action"]
    action = np.array([*entry["q99"][:3], *entry["q01"][3:6], 0.5])[None, None]
    ids = fit_tokenizer("openvla", action, statistics=path).encode(action)[0]
    assert ids == [31745] * 3 + [31999] * 3 + [31808]


def test_rt1_decodes_to_the_lower_edge():
    actions = column(-1, 0, 0.999, 1, 7)
    tokenizer = fit_tokenizer("rt1", actions, normalize="none")
    assert tokenizer.encode(actions).ids.ravel().tolist() == [0, 127, 254, 255, 255]
    assert tokenizer.decode([[127]]).item() == pytest.approx(-0.003922, abs=1e-6)


def test_rt1_one_hot_field_takes_one_token():
    actions = np.array([[[0, 0, 1, 0.5]], [[1, 0, 0, -0.5]]])
    tokenizer = fit_tokenizer("rt1", actions, low=-1, high=1, one_hot=[(0, 3)])
    assert tokenizer.encode(actions).tolist() == [[2, 191], [0, 63]]
    assert tokenizer.decode([[2, 191]])[0, 0, :3].tolist() == [0, 0, 1]
    assert tokenizer.grammar().allowed().sum() == 3
    with pytest.raises(KinelexError):
        tokenizer.decode([[3, 0]])
