"""Heads and samplers against closed-form answers."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kinelex import fit_tokenizer
from kinelex.models import heads
from kinelex.models.backbones.unet import TemporalUNet
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context
from kinelex.models.network import Network
from kinelex.models.observation import Observation
from kinelex.models.recipes import RECIPES
from kinelex.tokenizers import TOKENIZERS

BLUEPRINT = Blueprint(
    recipe="flow",
    horizon=8,
    dims=3,
    features=5,
    backbone="small",
    head="flow",
    width=32,
    depth=2,
    sampling_steps=10,
    temperature=1,
    pretrained={},
)
SMALL = [name for name, recipe in RECIPES.items() if recipe.reader is None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_flow_times_follow_beta():
    times = heads.FlowHead.draw_times(200_000)
    assert (times.mean().item(), (times > 0.9).float().mean().item()) == pytest.approx((0.600, 0.146), abs=0.003)


@pytest.mark.parametrize("steps", [1, 10])
def test_euler_with_the_exact_velocity(steps):
    head = heads.FlowHead(replace(BLUEPRINT, sampling_steps=steps), lambda _, x, t: (x - 0.5) / t[:, None, None])
    context, chunk = Context(torch.zeros(2, 32)), torch.full((2, 8, 3), 0.5)
    torch.testing.assert_close(head.sample(context, torch.full((2, 24), 2.0)), chunk)
    assert head.loss(context, chunk, torch.ones(2, 8, 3, dtype=bool)) < 1e-8


@pytest.mark.parametrize("steps", [1, 4])
def test_the_median_flow_lands_on_the_chunk_that_it_predicts_and_pays_the_absolute_error(steps):
    head = heads.MedianFlowHead(replace(BLUEPRINT, sampling_steps=steps), lambda _, x, t: torch.full_like(x, 0.5))
    context, chunk = Context(torch.zeros(2, 32)), torch.full((2, 8, 3), 0.5)
    torch.testing.assert_close(head.sample(context), chunk)
    assert head.loss(context, chunk + 3, torch.ones(2, 8, 3, dtype=bool)) == 3


@pytest.mark.parametrize("horizon", [1, 2, 7, 16, 50])
def test_the_unet_takes_any_horizon_and_mixes_steps(horizon):
    unet, context = TemporalUNet(replace(BLUEPRINT, horizon=horizon)), Context(torch.randn(2, 32))
    noisy, time = torch.randn(2, horizon, 3), torch.rand(2)
    before = unet(context, noisy, time)
    noisy[0, -1] += 1
    changed = (unet(context, noisy, time) != before).any(2)
    assert changed.tolist() == [[True] * horizon, [False] * horizon]


def test_act_ignores_padded_steps_and_noise():
    head, mask = heads.ACTHead(BLUEPRINT), (torch.arange(8) < 5)[None, :, None].expand(2, 8, 3)
    context, chunk = Context(torch.randn(2, 32), tokens=torch.randn(2, 4, 32)), torch.randn(2, 8, 3)
    losses = []
    for padding in 0.0, 99.0:
        torch.manual_seed(1)
        losses.append(head.loss(context, torch.where(mask, chunk, padding), mask))
    assert losses[0] == losses[1]
    assert head.sample(context).equal(head.sample(context))


@pytest.mark.parametrize(("steps", "spread"), [(1, 0), (7, 0), (100, 0.5)])
def test_ddim_with_the_exact_velocity_of_a_gaussian(steps, spread):
    def exact(_, x, time):
        angle = x.new_tensor(head.angles)[(100 * time).round().long(), None, None]
        mean = 0.3 + angle.cos() * spread**2 / (angle.cos() ** 2 * spread**2 + angle.sin() ** 2) * (
            x - 0.3 * angle.cos()
        )
        return (angle.cos() * x - mean) / angle.sin()

    head = heads.DiffusionHead(replace(BLUEPRINT, sampling_steps=steps), exact)
    context, noise = Context(torch.zeros(50, 32)), torch.randn(50, 24)
    torch.testing.assert_close(
        head.sample(context, noise).flatten(1), 0.3 + spread * noise, atol=0.04 if spread else 1e-3, rtol=0
    )
    if not spread:
        assert head.loss(context, torch.full((50, 8, 3), 0.3), torch.ones(50, 8, 3, dtype=bool)) < 1e-8


def test_padding_neither_trains_nor_dilutes():
    head = heads.RegressionHead(replace(BLUEPRINT, dims=32), lambda _: torch.zeros(2, 8 * 32), power=2)
    mask = (torch.arange(32) < 7) & (torch.arange(8) < 5)[:, None]
    assert (
        head.loss(Context(torch.zeros(2, 32)), torch.where(mask, 1.0, 99.0).expand(2, -1, -1), mask.expand(2, -1, -1))
        == 1
    )


@pytest.mark.parametrize("name", SMALL)
def test_every_weight_gets_a_gradient(smooth, name):
    chunks, kind = smooth(200, 8, 3), RECIPES[name].tokenizer
    blueprint = replace(BLUEPRINT, backbone=RECIPES[name].backbone, head=RECIPES[name].head)
    network = Network(blueprint, kind and fit_tokenizer(kind, chunks, normalize="none", rmse=RECIPES[name].rmse))
    nothing = dict.fromkeys(["history_mask", "task", "committed", "committed_mask", "dim_mask"], torch.zeros(2, 0))
    observation = Observation(state=torch.randn(2, 1, 5), **nothing)
    network(observation, torch.tensor(chunks[:2]).float(), torch.ones(2, 8, 3, dtype=bool)).backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@pytest.mark.parametrize("decoder", [heads.AttentionDecoder, heads.RunningSumDecoder, heads.ParallelDecoder])
@pytest.mark.parametrize("name", list(TOKENIZERS))
def test_any_tokenizer_samples_and_cached_equals_uncached(smooth, name, decoder):
    tokenizer = fit_tokenizer(name, smooth(200, 8, 3), normalize="none")
    head, context = heads.TokenHead(BLUEPRINT, tokenizer, decoder(BLUEPRINT, tokenizer)), Context(torch.randn(4, 32))
    assert head.sample(context).isfinite().all()
    ids = torch.randint(78, (4, 6))
    cache, stepped = head.decoder.start(context), []
    for position in range(6):
        logits, cache = head.decoder.step(cache, ids[:, position - 1], torch.tensor(position))
        stepped.append(logits)
    whole = head.decoder(context, ids, torch.ones(4, 6, dtype=bool))
    torch.testing.assert_close(torch.stack(stepped, 1).flatten(0, 1), whole, atol=1e-5, rtol=1e-4)


def test_sampling_stops_when_every_row_is_complete():
    tokenizer, calls = fit_tokenizer("fast", np.zeros((9, 30, 1)), normalize="none"), []
    zeros = {
        len(spelling) // 3: token for token, spelling in enumerate(tokenizer.vocabulary.spellings) if len(spelling) >= 3
    }
    rows = np.array([[zeros[4]] * 6 + [zeros[1]] * 24, [zeros[1]] * 30])  # complete after 12 and 30

    def logits(_, position):
        calls.append(position)
        return np.where(np.arange(tokenizer.vocab_size) == rows[:, position, None], 0, -np.inf)

    assert not tokenizer.sample(logits, np.zeros((2, 1))).any()
    assert calls == list(range(30))


def test_a_token_head_puts_only_float32_on_the_device(smooth):
    tokenizer = fit_tokenizer("bins", smooth(20, 8, 3))
    head = heads.TokenHead(BLUEPRINT, tokenizer, heads.ParallelDecoder(BLUEPRINT, tokenizer))
    assert head.sample(Context(torch.randn(1, 32))).dtype == torch.float32


def test_emulated_bfloat16_is_not_used(monkeypatch):
    from kinelex.training.loop import autocast

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled: enabled)
    assert autocast(torch.device("cuda")) is False
