"""Cascade without a precision: the form that a model learns."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import kinelex
from benchmarks.protocol import protocol_chunks
from kinelex import ActionProcessor, Dataset, KinelexError, Normalizer, fit_tokenizer, load_tokenizer
from kinelex.tokenizers.cascade import reference
from kinelex.tokenizers.cascade.codebook import codebook
from tests.conftest import python, waves

SCALES = np.array([1, 40, 0.1, 0.08, 1])


@pytest.fixture(scope="module")
def motion(smooth):
    """Three moving dimensions, a binary gripper and a constant."""
    chunks = smooth(1200, 16, 5) * [1, 40, 0.1, 1, 0] + [0, 100, 0, 0, 0.3]
    chunks[..., 3] = np.where(chunks[:, :1, 3] > 0, 0.08, 0.0)
    return chunks[:1000], chunks[1000:]


@pytest.fixture(scope="module")
def tokenizer(motion):
    return fit_tokenizer("cascade", motion[0])


@pytest.fixture(scope="module")
def arm():
    """Targets that lead the measured joints by two frames, far from where other episodes are."""
    rng = np.random.default_rng(0)
    paths = [0.2 * waves(rng, 62, 3) + rng.uniform(-2, 2, 3) for _ in range(40)]
    states, actions = np.concatenate([path[:-2] for path in paths]), np.concatenate([path[2:] for path in paths])
    return Dataset(actions, np.arange(60, 2401, 60), 10, states)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def padded(chunks, value=0.0):
    return np.pad(chunks, ((0, 0), (0, 0), (0, 32 - chunks.shape[2])), constant_values=value)


@settings(max_examples=20)
@given(st.integers(2, 30), st.integers(2, 9), st.sampled_from([64, 257, 1024, 50_000]), st.integers(1, 200))
def test_the_compiled_code_equals_the_reference_for_any_shape(smooth, horizon, dims, size, count):
    tokenizer = fit_tokenizer("cascade", smooth(count, horizon, dims), vocab_size=size, normalize="minmax")
    binding, points, chunks = tokenizer.binding, tokenizer.book.points, smooth(4, horizon, dims, seed=1)
    searched = points[: tokenizer.book.mirrors.max() + 1]
    for chunk, ids in zip(chunks, tokenizer.encode(chunks).tolist(), strict=True):
        slow = reference.decode(binding, points, reference.encode(binding, searched, chunk))
        np.testing.assert_allclose(tokenizer.decode([ids])[0], slow, atol=1e-3)
        np.testing.assert_allclose(tokenizer.decode([ids[:2]])[0], reference.decode(binding, points, ids[:2]))


def test_the_points_that_ids_stand_for_never_change():
    """Stored ids, and models that were trained on them, hang on these."""
    points = np.concatenate([codebook(size).points for size in (64, 1024, 4096)])
    assert hashlib.sha256((points * 1024).astype("<i4").tobytes()).hexdigest()[:16] == "f6f7e5724d17f0b5"


def test_robots_of_any_shape_share_points_and_embeddings(tokenizer, smooth):
    for other in fit_tokenizer("cascade", smooth(100, 50, 14)), load_tokenizer("cascade+", horizon=5, dims=2):
        np.testing.assert_array_equal(other.book.points, tokenizer.book.points)
        np.testing.assert_array_equal(other.embeddings(16), tokenizer.embeddings(16))


def test_nearby_points_have_alike_embeddings(tokenizer):
    rows, distances = tokenizer.embeddings(96), cdist(tokenizer.book.points, tokenizer.book.points)
    likeness = rows @ rows.T / 96
    assert likeness[(distances > 0) & (distances < 0.8)].mean() > 0.4 > abs(likeness[distances > 4].mean())


@given(st.lists(st.integers(0, 1023), min_size=1, max_size=40))
def test_any_ids_decode_to_a_plausible_chunk(tokenizer, motion, ids):
    low, high = motion[0].min((0, 1)), motion[0].max((0, 1))
    (chunk,) = tokenizer.decode([ids])
    assert (abs(chunk - (low + high) / 2) <= 0.75 * (high - low) + 1e-9).all()
    assert set(chunk[:, 3]) <= {0, 0.08}


@given(st.integers(0, 1023), st.integers(0, 3))
def test_a_wrong_id_changes_only_its_own_correction(smooth, wrong, position):
    """Whatever the other ids are. The range is wide here, so that nothing is clipped."""
    tokenizer = load_tokenizer("cascade+", horizon=8, normalize=Normalizer.identity(3))
    ids = tokenizer.encode(0.3 * smooth(20, 8, 3)).ids
    ids[:, position] = 0
    changed = ids.copy()
    changed[:, position] = wrong
    harm = tokenizer.decode(changed) - tokenizer.decode(ids)
    assert abs(harm - harm[0]).max() < 1e-9
    assert rms(harm) <= 5 * tokenizer.binding.spreads[position].max()


@pytest.mark.parametrize("name", ["aloha_insertion", "dobot_cr5", "g1"])
def test_every_id_lowers_the_held_out_error(shared, name):
    train, held = (chunks[:, 1:] - chunks[:, :1] for chunks in protocol_chunks(name))
    tokenizer = fit_tokenizer("cascade", train, normalize="none")
    tokens, weights = tokenizer.encode(held), tokenizer.binding.weights[:, None]
    errors = [rms((tokenizer.decode(tokens.prefix(n + 1)) - held) * weights) for n in range(tokenizer.length)]
    assert (np.divide(errors[1:], errors[:-1]) < 0.97).all()
    assert errors[-1] < 0.35 * rms(held * weights)


def test_a_length_can_be_asked_for_or_cut_to(tokenizer, motion):
    longer, held = fit_tokenizer("cascade", motion[0], length=2 * tokenizer.length), motion[1]
    assert rms(longer.errors(held) / SCALES) < rms(tokenizer.errors(held) / SCALES) / 3
    assert longer.encode(held, max_tokens=3).tolist() == longer.encode(held).prefix(3).tolist()
    for cause, options in {"only one": {"length": 4, "rmse": 0.1}, "64 or more": {"vocab_size": 10}}.items():
        with pytest.raises(KinelexError, match=cause):
            fit_tokenizer("cascade", motion[0], **options)


def test_dithered_ids_differ_but_later_ones_correct_them(motion):
    tokenizer, held = fit_tokenizer("cascade", motion[0], length=10), motion[1]
    first, again, other = (tokenizer.encode(held, rng=np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist()
    assert np.mean(first.ids != other.ids) > 0.4
    spliced = np.hstack([other.ids[:, :2], first.ids[:, 2:]])
    assert rms((tokenizer.decode(first) - held) / SCALES) < rms((tokenizer.decode(spliced) - held) / SCALES) / 2


def test_an_outlier_is_clipped_and_counted(tokenizer, motion):
    chunk = motion[1][0].copy()
    chunk[3, 0] = 1e300
    assert (tokenizer.encode(chunk).clipped, tokenizer.encode(motion[1]).clipped) == (1, 0)


@pytest.mark.parametrize("shares", [(1.0, 0.0), (0.5, 0.5), (0.625, 0.375)])
def test_settling_keeps_the_modes_and_their_shares_but_not_their_spread(tokenizer, shares):
    points, centres = tokenizer.book.points, np.array([[1.5, 0, 0, 0], [-1.5, 0.5, 0, 0]])
    bumps = np.exp(-4 * cdist(centres, points) ** 2)
    belief = shares @ (bumps / bumps.sum(1, keepdims=True))
    (settled,) = np.exp(tokenizer.grammar().settle(np.log(belief + 1e-300)[None]))
    distances = cdist(centres, points)
    np.testing.assert_allclose((distances < 1.2) @ settled, shares, atol=0.13)
    assert distances.min(0) @ settled < 0.9 * distances.min(0) @ belief


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_padding_costs_nothing_and_another_robot_gets_a_few_ids(smooth, value):
    own, other = smooth(600, 20, 6), smooth(50, 20, 14, seed=1)
    bare = fit_tokenizer("cascade", own, normalize="none")
    tokenizer = fit_tokenizer("cascade", padded(own, value), normalize="none")
    chunks = np.concatenate([padded(own[:50], value), padded(other, value)])[np.r_[0:100:2, 1:100:2]]
    tokens, is_own = tokenizer.encode(chunks), (chunks[:, 0, 6] == value)
    assert set(tokens.lengths[is_own]) == {bare.length}
    assert tokens.lengths[~is_own].max() <= 30
    errors = tokenizer.decode(tokens) - chunks
    assert not errors[is_own, :, 6:].any()
    assert rms(errors[~is_own, :, :14]) < 0.08
    grammar = tokenizer.grammar(len(chunks))
    for position, column in enumerate(tokens.ids.T):
        assert (grammar.complete == (tokens.lengths <= position)).all()
        grammar.push(column)


def test_a_normaliser_alone_makes_a_tokenizer_in_robot_units(smooth, tmp_path):
    chunks = smooth(300, 25, 4) * [1, 40, 0.1, 3] + [0, 100, 0, -7]
    load_tokenizer("cascade+", horizon=25, normalize=Normalizer.fit(chunks)).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.length <= 8
    assert rms(tokenizer.errors(chunks) / [1, 40, 0.1, 3]) < 0.06


def test_the_processor_takes_any_shape_without_a_fit(smooth):
    processor = ActionProcessor.from_pretrained("cascade+")
    for chunks in smooth(20, 50, 14), smooth(20, 10, 7), padded(smooth(20, 10, 7), -1), padded(smooth(20, 10, 7)):
        assert rms(processor.decode(processor(chunks)) - chunks) < 0.06
    assert len(processor(chunks)[0]) == len(processor(chunks[..., :7])[0])


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.01}])
def test_a_relative_tokenizer_carries_its_rate_and_needs_the_state(arm, tmp_path, options):
    kinelex.fit(arm, relative=True, **options).save(tmp_path)
    tokenizer, chunks = load_tokenizer(tmp_path), arm.chunks(10)
    state = arm.states[chunks.starts]
    tokens = tokenizer.encode(chunks, state=state)
    assert tokenizer.fps == 10
    assert abs(tokenizer.decode(tokens, state=state) - chunks).max() <= options.get("tolerance", 0.1)
    moved = tokenizer.encode(np.asarray(chunks) + 64.0, state=state + 64.0)
    assert np.mean(moved.ids[:, 0] == tokens.ids[:, 0]) > 0.99
    for use in lambda: tokenizer.encode(chunks), lambda: tokenizer.decode(tokens, state=state[:, :2]):
        with pytest.raises(KinelexError, match="Give state= of shape"):
            use()


@pytest.mark.parametrize("kind", ["relative", "absolute", "stored", "cascade+"])
def test_train_takes_a_fitted_or_unfitted_tokenizer(arm, tmp_path, kind):
    options = {"tokenizer": kind}
    if kind == "stored":
        np.savez(tmp_path / "d.npz", action=arm.actions, state=arm.states, episode_ends=arm.episode_ends, fps=10)
        arm = kinelex.load_dataset(tmp_path / "d.npz")
        kinelex.encode(tmp_path / "d.npz", kinelex.fit(arm, relative=True), tmp_path / "ids")
        options = {"tokens": str(tmp_path / "ids")}
    elif kind != "cascade+":
        options = {"tokenizer": kinelex.fit(arm, relative=kind == "relative", horizon=6)}
    kinelex.train(arm, "tokens", out=tmp_path / "policy", steps=120, width=48, batch_size=64, **options)
    policy = kinelex.load_policy(tmp_path / "policy")
    chunks = arm.chunks(6 if kind in ("relative", "absolute") else 10).sample(20)
    actions = np.array([policy.infer({"state": state})["actions"] for state in arm.states[chunks.starts]])
    assert rms(actions - chunks) < 0.3  # the episodes lie about 1.2 from their mean


def test_train_takes_fast_plus(arm, shared, smooth):
    folder, chunks = shared / "compat/fast_plus", smooth(5, 10, 3)
    policy = kinelex.train(arm, "tokens", tokenizer=str(folder), steps=5, width=48, batch_size=16, hold_out=0)
    published = load_tokenizer(folder, horizon=10, dims=3)
    assert policy.tokenizer.encode(chunks).tolist() == published.encode(chunks).tolist()


def test_a_tokenizer_from_another_rate_is_refused(arm):
    faster = Dataset(arm.actions, arm.episode_ends, 20, arm.states)
    with pytest.raises(KinelexError, match=r"fitted at 10 Hz, but .* 20"):
        kinelex.train(faster, "tokens", tokenizer=kinelex.fit(arm), steps=1)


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


def test_an_empty_generation_is_no_chunk(tokenizer):
    with pytest.raises(KinelexError, match="holds no id"):
        tokenizer.decode([[]])
    assert tokenizer.try_decode([[], [7]])[1].tolist() == [False, True]
