import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baseline import PublishedFast
from benchmarks.protocol import protocol_chunks
from kinelex import ActionProcessor, KinelexError, fit_tokenizer, load_tokenizer
from tests.conftest import python


@pytest.fixture(scope="module")
def plus(shared):
    return shared / "compat/fast_plus"


@pytest.mark.parametrize("name", ["fast_plus", "fast_calvin"])
def test_published_vectors(shared, name):
    processor = ActionProcessor.from_pretrained(shared / "compat" / name)
    for case in json.loads((shared / "compat/vectors.json").read_text())[name]:
        assert processor(case["chunk"]) == [case["tokens"]]
        np.testing.assert_allclose(processor.decode([case["tokens"]])[0], case["decoded"], atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["aloha_insertion", "dobot_cr5", "pusht.zarr"])
def test_same_ids_as_the_published_method_on_real_chunks(plus, name, dtype):
    chunks = protocol_chunks(name)[1][::2].astype(dtype)
    ours, oracle = load_tokenizer(plus, horizon=chunks.shape[1], dims=chunks.shape[2]), PublishedFast.load(plus)
    rows = oracle.encode(chunks)
    assert ours.encode(chunks).tolist() == rows
    np.testing.assert_allclose(ours.decode(rows), oracle.decode(rows, *chunks.shape[1:]), atol=1e-12)


def test_ties_round_as_scipy_does(plus):
    chunks = np.random.default_rng(0).integers(-40, 40, (500, 4, 3)) / 40
    assert load_tokenizer(plus, horizon=4, dims=3).encode(chunks).tolist() == PublishedFast.load(plus).encode(chunks)


@pytest.mark.parametrize("name", ["fast_plus", "fast_calvin"])
def test_split_and_merges_on_any_symbols(shared, name):
    folder, rng = shared / "compat" / name, np.random.default_rng(0)
    ours, oracle = load_tokenizer(folder, horizon=1, dims=24), PublishedFast.load(folder)
    pools = [np.array(list(b"'strevmld  \t\n1.\x85\xa0")), np.arange(316), np.arange(-3, 4) - oracle.min_token]
    pools += [np.arange(2100), np.array([354, 0x4E00, 0x20000, 32])] * (name == "fast_plus")
    for pool in pools:
        points = np.repeat(rng.choice(pool, (300, 24)).ravel(), rng.integers(1, 4, 7200))[:7200].reshape(-1, 1, 24)
        chunks = (points + oracle.min_token) / oracle.scale
        for chunk, ids in zip(chunks, oracle.encode(chunks), strict=True):
            if np.allclose(oracle.decode([ids], 1, 24), chunk):
                assert ours.encode(chunk)[0] == ids
                np.testing.assert_allclose(ours.decode([ids])[0], chunk)
            else:  # the published code dropped a symbol
                with pytest.raises(KinelexError, match="cannot spell"):
                    ours.encode(chunk)


def test_loads_without_transformers_or_torch(plus):
    code = f"""import sys, numpy, kinelex
print(kinelex.load_tokenizer({str(plus)!r}, horizon=10, dims=7).encode(numpy.zeros((10, 7)))[0],
      {{"torch", "transformers", "tokenizers"}} & set(sys.modules))"""
    assert python(code).strip() == "[262, 777] set()"


@pytest.mark.parametrize("count", [68, 77, 83])
def test_wrong_count_raises_or_is_flagged(plus, count):
    tokenizer = load_tokenizer(plus, horizon=10, dims=7)
    with pytest.raises(KinelexError, match=f"expected 70 .* {count}"):
        tokenizer.decode([[256] * count])
    chunks, valid = tokenizer.try_decode([[256] * 70, [256] * count])
    assert valid.tolist() == [True, False]
    assert np.isnan(chunks[1]).all()


def test_broken_bytes_raise_even_with_the_right_count(plus):
    tokenizer = load_tokenizer(plus, horizon=1, dims=2)
    with pytest.raises(KinelexError, match="broken byte"):
        tokenizer.decode([[256, int(tokenizer.byte_ids[0xC5])]])


def test_grammar_masks_tokens_longer_than_what_is_left(plus):
    tokenizer, oracle = load_tokenizer(plus, horizon=10, dims=7), PublishedFast.load(plus)
    grammar = tokenizer.grammar()
    for _ in range(67):
        grammar.push([256])
    assert {len(oracle.bpe.decode([int(i)])) for i in np.flatnonzero(grammar.allowed())} == {1, 2, 3}
    with pytest.raises(KinelexError, match="may not come next"):
        grammar.push([262])


@pytest.mark.parametrize("name", ["fast_plus", "fast_calvin"])
def test_random_logits_under_the_grammar_always_decode(shared, name):
    tokenizer, rng = load_tokenizer(shared / "compat" / name, horizon=10, dims=7), np.random.default_rng(0)
    tokens = tokenizer.grammar(1000).sample(lambda _: 3 * rng.normal(size=tokenizer.vocab_size), rng)
    assert np.isfinite(tokenizer.decode(tokens)).all()


def test_a_coefficient_below_the_published_range_raises(plus):
    with pytest.raises(KinelexError, match="-400"):
        load_tokenizer(plus, horizon=1, dims=1).encode([[-40.0]])


@pytest.mark.parametrize(("scale", "rms"), [(10, 0.0288), (100, 0.00288)])
def test_what_a_scale_buys(scale, rms):
    chunks = np.random.default_rng(0).uniform(-1, 1, (2000, 10, 7))
    errors = fit_tokenizer("fast", chunks, normalize="none", scale=scale).errors(chunks)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(rms, rel=0.01)


@given(st.integers(1, 30), st.integers(78, 600), st.floats(0.01, 300), st.integers(0, 99))
def test_a_fitted_vocabulary_loses_no_symbol(smooth, count, size, spread, seed):
    tokenizer = fit_tokenizer("fast", smooth(count, 4, 2, seed), normalize="none", vocab_size=size)
    unseen = np.random.default_rng(seed).uniform(-spread, spread, (50, 4, 2))
    assert tokenizer.vocab_size <= size
    assert np.sqrt(np.mean(tokenizer.errors(unseen) ** 2, axis=(1, 2))).max() <= 0.05


def test_a_range_wider_than_the_vocabulary():
    chunks = np.linspace(-1, 1, 1500)[:, None, None].repeat(50, 1)
    assert abs(fit_tokenizer("fast", chunks, normalize="none", scale=100).errors(chunks)).max() < 0.001


def test_a_fit_is_as_short_as_the_published_one(smooth):
    train, held = smooth(1500, 20, 5), smooth(300, 20, 5, seed=1)
    published = np.mean([len(row) for row in PublishedFast.fit(train).encode(held)])
    assert fit_tokenizer("fast", train, normalize="none").encode(held).lengths.mean() <= 1.01 * published


def test_a_fit_exports_to_the_published_format(smooth, tmp_path):
    processor, chunks = ActionProcessor.fit(list(smooth(400, 12, 3)), vocab_size=400), 4 * smooth(100, 12, 3, seed=1)
    processor.save_pretrained(tmp_path)
    rows, oracle = processor(chunks), PublishedFast.load(tmp_path)
    assert oracle.encode(chunks) == rows == ActionProcessor.from_pretrained(tmp_path)(chunks)
    np.testing.assert_allclose(processor.decode(rows), oracle.decode(rows, 12, 3), atol=1e-12)


def test_the_processor_switches_to_cascade(smooth, tmp_path):
    chunks = smooth(600, 12, 3)
    fast, cascade = (ActionProcessor.fit(chunks, tokenizer=name) for name in ("fast", "cascade"))
    cascade.save_pretrained(tmp_path)
    errors = [np.std(p.decode(p(chunks)) - chunks) for p in (ActionProcessor.from_pretrained(tmp_path), fast)]
    assert errors[0] < 2.5 * errors[1] < 0.05
    assert sum(map(len, cascade(chunks))) < sum(map(len, fast(chunks)))


@given(st.integers(0, 99), st.sampled_from([78, 200, 1024]))
def test_whatever_the_grammar_allows_is_a_plausible_chunk(smooth, seed, size):
    tokenizer, rng = fit_tokenizer("fast", smooth(300, 20, 3), vocab_size=size), np.random.default_rng(seed)
    drawn = tokenizer.decode(tokenizer.grammar(5).sample(lambda _: 3 * rng.normal(size=tokenizer.vocab_size), rng))
    assert abs(drawn).max() < 3
    held = tokenizer.encode(smooth(5, 20, 3, seed))
    grammar = tokenizer.grammar(5)
    for column in held.ids.T:
        grammar.push(column)
    assert grammar.complete.all()
