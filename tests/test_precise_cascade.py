"""The promises of cascade with a precision."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.protocol import protocol_chunks
from kinelex import KinelexError, fit_tokenizer
from tests.conftest import python

TOLERANCE = np.array([0.01, 0.5, 0.002, 0.1, 0.1])


@pytest.fixture(scope="module")
def motion(smooth):
    """Three moving dimensions, a binary gripper and a constant."""
    chunks = smooth(1200, 16, 5) * [1, 40, 0.1, 1, 0] + [0, 100, 0, 0, 0.3]
    chunks[..., 3] = np.where(chunks[..., 3] > 0, 0.08, 0.0)
    return chunks[:1000], chunks[1000:]


@pytest.fixture(scope="module")
def bounded(motion):
    return fit_tokenizer("cascade", motion[0], tolerance=TOLERANCE)


@pytest.fixture(scope="module", params=["rmse", "bounded"])
def tokenizer(request, motion, bounded):
    return bounded if request.param == "bounded" else fit_tokenizer("cascade", motion[0], rmse=2 * TOLERANCE)


@pytest.mark.parametrize("name", ["aloha_insertion", "dobot_cr5", "pusht.zarr"])
def test_shorter_than_fast_at_its_held_out_error(shared, name):
    train, held = protocol_chunks(name)
    fast = fit_tokenizer("fast", train, normalize="none")
    rmse = np.sqrt(np.mean(fast.errors(held) ** 2))
    cascade = fit_tokenizer("cascade", train, normalize="none", rmse=rmse)
    assert np.sqrt(np.mean(cascade.errors(held) ** 2)) <= rmse
    assert cascade.encode(held).lengths.mean() < fast.encode(held).lengths.mean() / 1.2


@given(st.lists(st.integers(0, 1023), min_size=1, max_size=9))
def test_ids_after_the_end_change_nothing(tokenizer, motion, extra):
    rows = tokenizer.encode(motion[1]).tolist()
    np.testing.assert_array_equal(tokenizer.decode([row + extra for row in rows]), tokenizer.decode(rows))


@given(st.lists(st.integers(0, 1023), min_size=1, max_size=80))
def test_any_ids_decode_to_a_plausible_chunk(tokenizer, motion, ids):
    low, high = motion[0].min((0, 1)), motion[0].max((0, 1))
    chunks = tokenizer.decode(
        [ids, [0] * 300, [1023] * 300, *np.random.default_rng(ids).integers(1024, size=(200, 40))]
    )
    assert (abs(chunks - (low + high) / 2) <= 0.75 * (high - low) + 1e-9).all()
    assert set(chunks[..., 3].ravel()) <= {0, 0.08}


def test_error_falls_with_every_prefix(tokenizer, motion):
    tokens, scale = tokenizer.encode(motion[1]), tokenizer.unit
    errors = [
        np.mean(((tokenizer.decode(tokens.prefix(n)) - motion[1]) / scale) ** 2)
        for n in range(1, tokens.ids.shape[1] + 1)
    ]
    assert (np.diff(errors) <= 1e-9).all()
    assert errors[0] < np.mean(((motion[1] - tokenizer.centre) / scale) ** 2) / 2
    assert tokenizer.encode(motion[1], max_tokens=3).tolist() == tokens.prefix(3).tolist()


@given(arrays(float, (2, 16, 5), elements=st.floats(allow_nan=False, allow_infinity=False) | st.floats(-3, 3)))
def test_any_finite_chunk_keeps_the_tolerance(bounded, chunks):
    assert (abs(bounded.decode(bounded.encode(chunks)) - chunks) <= TOLERANCE).all()


@given(st.integers(0, 199), st.integers(0, 15), st.integers(0, 4), st.floats(-1e4, 1e4))
def test_an_outlier_costs_tokens_not_accuracy(bounded, motion, row, step, dim, spike):
    chunk = motion[1][row].copy()
    chunk[step, dim] += spike
    assert (abs(bounded.decode(bounded.encode(chunk)) - chunk) <= TOLERANCE).all()


def test_binary_grippers_and_constants_come_back_exact(tokenizer, motion):
    chunks = motion[1].copy()
    chunks[:50, :, 3] = np.random.default_rng(0).choice([0, 0.08], (50, 16))
    np.testing.assert_array_equal(tokenizer.decode(tokenizer.encode(chunks))[..., 3:], chunks[..., 3:])


def test_a_wrong_token_does_less_harm_the_later_it_comes(tokenizer, motion):
    tokens = tokenizer.encode(motion[1])
    whole, harms = tokenizer.decode(tokens), []
    for places in np.zeros_like(tokens.lengths), tokens.lengths // 2, tokens.lengths - 1:
        ids = tokens.ids.copy()
        ids[np.arange(len(ids)), places] ^= 341
        harms.append(((tokenizer.decode(ids) - whole)[..., :3] / [1, 40, 0.1]).std())
    assert harms[0] > harms[1] > harms[2]
    assert harms[2] < harms[0] / 4


@settings(max_examples=15)
@given(
    st.integers(1, 40),
    st.integers(1, 9),
    st.sampled_from([2, 3, 10, 257, 50_000, 2**20]),
    st.integers(1, 60),
    st.booleans(),
)
def test_any_shape_vocabulary_and_amount_of_data(smooth, horizon, dims, size, count, single):
    train, held = (
        smooth(n, horizon, dims, seed).astype(np.float32 if single else float) for n, seed in [(count, 0), (30, 1)]
    )
    tokenizer = fit_tokenizer("cascade", train, vocab_size=size, tolerance=0.01, normalize="minmax")
    tokens = tokenizer.encode(held)
    assert abs(tokenizer.decode(tokens) - held).max() <= 0.01
    assert tokenizer.complete(tokens).all()
    assert not tokenizer.complete(type(tokens)(tokens.ids, tokens.lengths - 1)).any()


def test_decoding_is_exact_on_another_blas_kernel_and_without_torch(tokenizer, tmp_path, monkeypatch):
    tokenizer.save(tmp_path)
    np.save(tmp_path / "ids.npy", ids := np.random.default_rng(0).integers(1024, size=(300, 30)))
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")  # no fused multiply-add
    code = (
        "import sys, numpy as n, kinelex as k; n.save('out', k.load_tokenizer('.').decode(n.load('ids.npy'))); "
        "print('torch' in sys.modules)"
    )
    assert python(code, cwd=tmp_path).strip() == "False"
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), tokenizer.decode(ids))


def test_a_tolerance_finer_than_the_number_type(motion):
    with pytest.raises(KinelexError, match="finer than float32"):
        fit_tokenizer("cascade", motion[0].astype(np.float32), tolerance=1e-7)
    fine = fit_tokenizer("cascade", motion[0][:100], tolerance=1e-10)
    assert abs(fine.errors(motion[1])).max() <= 1e-10


def test_an_empty_generation_is_no_chunk(tokenizer):
    with pytest.raises(KinelexError, match="holds no id"):
        tokenizer.decode([[]])
    assert tokenizer.try_decode([[], [7]])[1].tolist() == [False, True]
