"""What every tokenizer promises."""

import pickle
import re
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy

import kinelex
from kinelex import ActionSpace, Dimension, KinelexError, Tokens, fit_tokenizer, load_tokenizer
from kinelex.base.errors import KinelexWarning
from kinelex.tokenizers import TOKENIZERS

NAMES = list(TOKENIZERS)


@pytest.fixture(scope="module", params=NAMES)
def fitted(request, smooth):
    chunks = smooth(400, 12, 3) * [1, 50, 0.01] + [0, 120, 0]
    return fit_tokenizer(request.param, chunks), chunks


def test_round_trip_in_robot_units(fitted):
    tokenizer, chunks = fitted
    before = chunks.copy()
    bound = (0.04 if tokenizer.universal else 0.03) * np.array([1, 50, 0.01])  # cascade is coarse on purpose
    assert ((tokenizer.decode(tokenizer.encode(chunks)) - chunks).std((0, 1)) < bound).all()
    assert (chunks == before).all()


def test_a_batch_equals_its_rows_in_any_spelling(fitted):
    tokenizer, chunks = fitted
    tokens = tokenizer.encode(np.tile(chunks, (20, 1, 1)))
    assert tokens.tolist()[-20:] == [tokenizer.encode(chunk)[0] for chunk in chunks[-20:]]
    for spelling in tokens.tolist(), tokens.ids:
        np.testing.assert_array_equal(tokenizer.decode(spelling), tokenizer.decode(tokens))
    assert tokenizer.decode(tokenizer.encode(chunks[:0])).shape == (0, 12, 3)


def test_saves_and_pickles(fitted, tmp_path):
    tokenizer, chunks = fitted
    tokenizer.save(tmp_path)
    tokens = tokenizer.encode(chunks)
    for copy in load_tokenizer(tmp_path), pickle.loads(pickle.dumps(tokenizer)):
        assert copy.encode(chunks).tolist() == tokens.tolist()
        np.testing.assert_array_equal(copy.decode(tokens), tokenizer.decode(tokens))
        assert copy.space == tokenizer.space


def test_grammar_accepts_real_sequences_and_its_samples_decode(fitted):
    tokenizer, chunks = fitted
    tokens, grammar, rng = tokenizer.encode(chunks), tokenizer.grammar(len(chunks)), np.random.default_rng(0)
    for position, column in enumerate(tokens.ids.T, 1):
        grammar.push(column)
        assert (grammar.complete == (tokens.lengths <= position)).all()
    drawn = tokenizer.grammar(100).sample(lambda _: rng.normal(size=tokenizer.vocab_size), rng)
    assert np.isfinite(tokenizer.decode(drawn)).all()


def test_bad_input(fitted):
    tokenizer, chunks = fitted
    for value, word in (np.nan, "NaN"), (np.inf, "infinite"):
        broken = chunks.copy()
        broken[7, 3, 1] = value
        with pytest.raises(KinelexError, match=f"Chunk 7 is {word}.* step 3"):
            tokenizer.encode(broken)
        with pytest.raises(KinelexError, match=word):
            fit_tokenizer(tokenizer.name, broken)
    with pytest.raises(KinelexError, match=r"\(400, 11, 3\)"):
        tokenizer.encode(chunks[:, 1:])
    row = tokenizer.encode(chunks[0])[0]
    for foreign in tokenizer.vocab_size, -1, 2**40:
        with pytest.raises(KinelexError, match=f"Id {foreign} "):
            tokenizer.decode([[*row[:-1], foreign]])
    for rows in [[1.5]], [["7"]], [[[1]]], None:
        with pytest.raises(KinelexError, match="whole numbers"):
            tokenizer.decode(rows)


@pytest.mark.parametrize("name", ["bins", "fast", "bspline", "cascade"])
def test_precision_in_robot_units_holds_on_new_chunks(smooth, name):
    train, held = (smooth(count, 12, 3, seed) * [1, 50, 2] for count, seed in [(1000, 0), (300, 1)])
    tolerance = np.array([0.02, 2.0, 0.05])
    tokenizer = fit_tokenizer(name, train, tolerance=tolerance)
    worst = abs(tokenizer.decode(tokenizer.encode(held)) - held).max((0, 1)) / tolerance
    assert 0.5 < worst.max() <= 1
    assert 0.05 < np.sqrt(np.mean(fit_tokenizer(name, train, rmse=0.2).errors(held) ** 2)) <= 0.2


@pytest.mark.parametrize(
    ("name", "size"), [("bins", 16), ("rt1", None), ("openvla", None), ("fast", None), ("bspline", 16)]
)
def test_an_unreachable_precision_is_refused_with_one_that_works(smooth, name, size):
    chunks = smooth(100, 12, 1)
    with pytest.raises(KinelexError, match="cannot reach a tolerance of 1e-09") as refusal:
        fit_tokenizer(name, chunks, tolerance=1e-9, vocab_size=size)
    best = float(re.search(r"best it can do is (\S+)\. ", str(refusal.value))[1])
    assert abs(fit_tokenizer(name, chunks, tolerance=best, vocab_size=size).errors(chunks)).max() <= best


def test_a_tolerance_is_never_missed_silently(smooth):
    with pytest.raises(KinelexError, match="past the tolerance"):
        fit_tokenizer("bins", smooth(50, 4, 2), tolerance=0.01).encode(np.full((4, 2), 9.0))


def test_a_scalar_rmse_never_pools_metres_with_radians(smooth):
    chunks = smooth(500, 12, 4) * [1, 1e-4, 1e-4, 1e-4]
    space = ActionSpace([Dimension(name, unit) for name, unit in zip("xabc", ["m", "rad", "rad", "rad"], strict=True)])
    assert fit_tokenizer("fast", chunks, rmse=0.01, space=space).errors(chunks)[..., 0].std() <= 0.01


def test_budgets(smooth):
    lengths = Tokens.of([[0] * 30, [0] * 40, [0] * 200]).summary(budget=64)
    assert (lengths.p50, lengths.max, lengths.over_budget) == (40, 200, pytest.approx(1 / 3))
    chunks = smooth(50, 12, 3)
    with pytest.raises(KinelexError, match="max_tokens=2: p50"):
        fit_tokenizer("fast", chunks).encode(chunks, max_tokens=2)


@pytest.mark.parametrize("name", NAMES)
def test_rare_and_constant_dimensions(name):
    chunks = np.zeros((1000, 1, 2)) + np.array([0, 0.3])
    chunks[::200, 0, 0] = 1
    with pytest.warns(KinelexWarning, match="action_0"):
        tokenizer = fit_tokenizer(name, chunks)
    restored = tokenizer.decode(tokenizer.encode(chunks))
    np.testing.assert_allclose(restored[..., 0], chunks[..., 0], atol=0.01)
    np.testing.assert_allclose(restored[..., 1], 0.3, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_declared_grippers_and_quaternions_decode_to_valid_actions(smooth, name):
    chunks = smooth(200, 10, 6)
    chunks[..., 0] = np.where(np.arange(10) < np.arange(200)[:, None] % 11, -1, 1)
    chunks[..., 2:] /= np.linalg.norm(chunks[..., 2:], axis=-1, keepdims=True)
    grippers = [Dimension("jaw", gripper="binary", open=-1, closed=1), Dimension("hand", gripper="continuous")]
    space = ActionSpace(grippers + [Dimension(axis, rotation="wrist", convention="quat_xyzw") for axis in "xyzw"])
    fine_enough = {"bspline": {"control_points": 10}, "cascade": {"length": 16}}
    tokenizer = fit_tokenizer(name, chunks, space=space, **fine_enough.get(name, {}))
    restored = tokenizer.decode(tokenizer.encode(chunks))
    np.testing.assert_array_equal(restored[..., 0], chunks[..., 0])
    assert (restored - chunks)[..., 1].std() < 0.03
    np.testing.assert_allclose(np.linalg.norm(restored[..., 2:], axis=-1), 1)
    with pytest.raises(KinelexError, match="declared binary"):
        tokenizer.encode(chunks[0] * 0.5)


def test_damaged_and_newer_files_are_refused(smooth, tmp_path):
    fit_tokenizer("bins", smooth(9, 2, 2)).save(tmp_path)
    whole = (path := tmp_path / "tokenizer.safetensors").read_bytes()
    for content in whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), b"":
        path.write_bytes(content)
        with pytest.raises(KinelexError, match=r"tokenizer\.safetensors"):
            load_tokenizer(tmp_path)
    safetensors.numpy.save_file({}, path, {"format": "kinelex.tokenizer", "version": "99"})
    with pytest.raises(KinelexError, match=r"version 99.*Upgrade"):
        load_tokenizer(tmp_path)


def test_a_failed_save_keeps_the_old_file(smooth, tmp_path, monkeypatch):
    fit_tokenizer("bins", smooth(9, 2, 2)).save(tmp_path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(KinelexError, match="No space"):
        fit_tokenizer("rt1", smooth(9, 2, 2)).save(tmp_path)
    assert (load_tokenizer(tmp_path).name, len(list(tmp_path.iterdir()))) == ("bins", 1)


def test_a_registered_tokenizer_joins_the_comparison(monkeypatch):
    from kinelex.data.obstacle import Obstacle

    @dataclass(frozen=True, eq=False, kw_only=True)
    class Sign(kinelex.Tokenizer):
        name = "sign"

        @classmethod
        def fit(cls, request):
            return cls(**request.common(), vocab_size=2)

        @classmethod
        def sweep(cls, horizon):
            return [{"vocab_size": 2}]

        def encode_normalized(self, chunks):
            return Tokens.full((chunks > 0).reshape(len(chunks), -1))

        def decode_normalized(self, tokens):
            return tokens.ids.reshape(-1, self.horizon, self.dims) - 0.5

    monkeypatch.setitem(TOKENIZERS, "sign", None)
    kinelex.register_tokenizer(Sign)
    result = kinelex.compare(Obstacle().demonstrations(10), tokenizers=["sign"], train=False)
    assert [(point.study, point.name, point.tokens_mean) for point in result.tradeoffs] == [("error", "sign", 20)]
    row = result.representations[0]
    assert (row.name, row.tokens_mean) == ("sign", 20)
    assert 0.2 < row.relative_rmse < 0.4
