"""Actions in language models: users' own, and the published recipes."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import kinelex
from kinelex import ActionCollator, ActionConstraint, KinelexError, VocabularyMap, fit_tokenizer, load_policy
from kinelex.data.obstacle import Obstacle
from kinelex.training.build import build_policies
from kinelex.training.settings import Settings
from tests.conftest import free_port

RECIPES = ["rt1", "openvla", "oft", "pi0", "insulated"]


@pytest.fixture(scope="module")
def data():
    return Obstacle(fps=5, instructed=True).demonstrations(12)


def network(data, tiny, recipe, **options):
    _, built, (examples,) = build_policies(data, Settings(recipe=recipe, **tiny | options))
    batch = examples.batch(2, np.random.default_rng(0))
    inputs = replace(
        batch.observation.map(torch.tensor),
        image_features=[torch.randn(2, 1, 32, 4, 4)],
        prompts=["left", "Pass on the right ."],
    )
    return built, inputs, torch.tensor(batch.chunk), torch.tensor(batch.mask)


def test_published_layouts(smooth):
    chunks = smooth(50, 4, 2)
    openvla, fast = fit_tokenizer("openvla", chunks), fit_tokenizer("fast", chunks)
    assert VocabularyMap.overwriting(openvla, 32_000).encode(chunks) == openvla.encode(chunks).tolist()
    assert VocabularyMap.paligemma(fast).to_model([0, 7]).tolist() == [257_023, 257_016]
    assert VocabularyMap.appending(fast, 500).to_model([0, 7]).tolist() == [500, 507]
    with pytest.raises(KinelexError, match="Id 100 is text"):
        VocabularyMap.paligemma(fast).from_model([100])
    with pytest.raises(KinelexError, match="300 is too small"):
        VocabularyMap.overwriting(fast, 300)


def test_the_collator_keeps_text_and_trains_on_actions_only(smooth, tiny):
    chunks, text = smooth(50, 4, 2), transformers.AutoTokenizer.from_pretrained(tiny["backbone"])
    vocabulary = VocabularyMap.overwriting(fit_tokenizer("fast", chunks), 1500)
    examples = [{"prompt": "Pass on the left", "actions": chunks[0]}, {"prompt": "right", "actions": chunks[1]}]
    batch = ActionCollator(vocabulary, text)(examples)
    for row, (example, actions) in enumerate(zip(examples, vocabulary.encode(chunks[:2]), strict=True)):
        assert (
            batch["input_ids"][row][batch["attention_mask"][row] == 1].tolist()
            == text(example["prompt"])["input_ids"] + actions
        )
        assert batch["labels"][row][batch["labels"][row] != -100].tolist() == actions
    stored = [{"prompt": e["prompt"], "ids": vocabulary.tokenizer.encode(e["actions"])[0]} for e in examples]
    assert ActionCollator(vocabulary, text)(stored)["labels"].equal(batch["labels"])
    with pytest.raises(KinelexError, match="1499, which collides"):
        ActionCollator(vocabulary, text).prompts(["w1490"])
    with pytest.raises(KinelexError, match="past the length of 5"):
        ActionCollator(vocabulary, text, max_length=5)(examples)


@pytest.mark.parametrize("name", ["openvla", "fast", "cascade"])
@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_plain_generate_always_decodes(smooth, tiny, name, search):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny["backbone"])
    vocabulary = VocabularyMap.overwriting(fit_tokenizer(name, smooth(200, 4, 2)), 1500)
    prompts = ActionCollator(vocabulary, transformers.AutoTokenizer.from_pretrained(tiny["backbone"])).prompts(
        ["left", "on the right", "w7 w9"]
    )
    constraint = ActionConstraint(vocabulary)
    cached, uncached = (
        constraint.decode(model.generate(**prompts, **search, **constraint.options, use_cache=cache))
        for cache in (True, False)
    )
    assert cached.shape == (3, 4, 2) and np.isfinite([cached, uncached]).all()
    assert search or (cached == uncached).all()


def test_a_users_model_learns_cascade_by_its_own_loss(tiny):
    """The steps of the manual, on a model that is told the side and must spell the way there."""
    data = Obstacle(instructed=True).demonstrations(60)
    chunks = np.stack([data.actions[start : start + 10] for start in data.episode_starts])
    examples = [{"prompt": "left" if chunk[-1, 1] > 0 else "right", "actions": chunk} for chunk in chunks]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny["backbone"])
    text_rows = model.get_input_embeddings().weight.detach().clone()
    vocabulary = VocabularyMap.appending(kinelex.fit(data), 1500)
    vocabulary.install(model)
    rows = model.get_input_embeddings().weight.detach()
    assert rows[:1500].equal(text_rows)
    assert np.corrcoef(rows[1500:].ravel(), vocabulary.tokenizer.embeddings(32).ravel())[0, 1] > 0.99
    collate = ActionCollator(vocabulary, transformers.AutoTokenizer.from_pretrained(tiny["backbone"]))
    assert not collate(examples)["labels"].equal(collate(examples)["labels"])  # dithered
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(100):
        model(**collate(examples)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    misses = {}
    for settle in True, False:
        constraint = ActionConstraint(vocabulary, settle=settle)
        sequences = model.generate(**collate.prompts(["left"] * 50), do_sample=True, top_k=0, **constraint.options)
        misses[settle] = abs(constraint.decode(sequences) - chunks[chunks[:, -1, 1] > 0].mean(0)).mean()
    assert misses[True] < min(0.04, 0.7 * misses[False])


def test_cached_and_uncached_decoding_agree_and_later_tokens_are_hidden(data, tiny):
    built, inputs, *_ = network(data, tiny, "openvla", tokenizer="fast")
    context, decoder, ids, every = (
        built.perceive(inputs),
        built.head.decoder,
        torch.randint(78, (2, 5)),
        torch.ones(2, 5, dtype=bool),
    )
    whole, cache = decoder(context, ids, every).unflatten(0, (2, 5)), decoder.start(context)
    for position in range(5):
        logits, cache = decoder.step(cache, ids[:, position - 1], torch.tensor(position))
        torch.testing.assert_close(logits, whole[:, position], atol=1e-5, rtol=1e-4)
    ids[:, 2] += 1
    changed = (decoder(context, ids, every).unflatten(0, (2, 5)) != whole).any(2)
    assert changed.tolist() == [[False, False, False, True, True]] * 2


def test_oft_placeholders_see_each_other(data, tiny):
    built, inputs, *_ = network(data, tiny, "oft")
    before = built.head.sample(built.perceive(inputs))
    built.head.network.placeholders.data[-1] += 1
    assert (built.head.sample(built.perceive(inputs))[:, 0] != before[:, 0]).all()


@pytest.mark.parametrize("recipe", ["oft", "pi0"])
def test_padding_is_hidden_and_the_prompt_is_not(data, tiny, recipe):
    built, inputs, *_ = network(data, tiny, recipe)
    noise = torch.randn(2, 10)
    together = built.head.sample(built.perceive(inputs), noise)[:1]
    alone, other = (
        built.head.sample(built.perceive(replace(inputs.map(lambda values: values[:1]), prompts=[word])), noise[:1])
        for word in ("left", "right")
    )
    torch.testing.assert_close(alone, together, atol=1e-5, rtol=1e-4)
    assert abs(other - alone).max() > 1e-3


def test_only_tokens_train_an_insulated_backbone(data, tiny):
    built, inputs, chunk, mask = network(data, tiny, "insulated")
    built.backbone.adapt()
    context, noise = built.perceive(inputs), torch.randn(2, 10)
    before = built.head.sample(context, noise)
    built.head.continuous_loss(context, chunk, mask).backward()
    assert all(weight.grad is None for weight in built.backbone.parameters())
    assert all(weight.grad.any() for weight in built.head.continuous.parameters())
    built.head.tokens.loss(context, chunk, mask).backward()
    assert any(
        weight.grad is not None and weight.grad.any()
        for name, weight in built.backbone.named_parameters()
        if "lora" in name
    )
    torch.testing.assert_close(built.head.sample(context, noise), before)  # the expert never sees the action tokens


@pytest.mark.parametrize("recipe", RECIPES)
def test_save_load_and_infer(data, tiny, tmp_path, recipe):
    policy = kinelex.train(data, recipe, out=tmp_path, steps=20, **tiny)
    observation = {
        "state": data.states[0],
        "images": {"top": data.frames("top", 0)[0]},
        "prompt": data.tasks[0],
        "seed": 0,
    }
    np.testing.assert_allclose(
        load_policy(tmp_path).infer(observation)["actions"], policy.infer(observation)["actions"], atol=1e-6
    )
    faults = {
        "camera 'top' is missing": {"images": {}},
        "'prompt' is missing": {"prompt": None},
        "length of 200": {"prompt": "left " * 300},
        "uint8": {"images": {"top": np.zeros((9, 9, 3))}},
    }
    for cause, change in (faults | ({"collides": {"prompt": "w1490"}} if recipe == "openvla" else {})).items():
        with pytest.raises(KinelexError, match=cause):
            policy.infer(observation | change)


def test_a_small_policy_reads_cameras_and_exports(data, tiny, tmp_path):
    policy = kinelex.train(data, "regression", inputs="images,prompt", steps=20, **tiny | {"backbone": None})
    kinelex.export_policy(policy, tmp_path)
    seen = [{"images": {"top": data.frames("top", i)[0]}, "prompt": data.tasks[0]} for i in range(2)]
    first, second = (policy.infer(observation)["actions"] for observation in seen)
    np.testing.assert_allclose(load_policy(tmp_path).infer(seen[0])["actions"], first, atol=1e-4)
    assert abs(first - second).max() > 1e-4
    with pytest.raises(KinelexError, match="knows only its training prompts"):
        policy.infer(seen[0] | {"prompt": "Dance."})


def test_what_is_missing_is_named(data, tiny, tmp_path):
    with pytest.raises(KinelexError, match="needs a camera"):
        kinelex.train(Obstacle().demonstrations(4), "pi0", **tiny)
    with pytest.raises(KinelexError, match="cannot be had"):
        kinelex.train(data, "pi0", **tiny | {"backbone": str(tmp_path)})


def test_real_pretrained_models_learn_real_data(shared):
    data = kinelex.load_dataset(shared / "data/bridge_rlds", fps=5, episodes=range(4))
    camera = "observation/image_0"
    policy = kinelex.train(data, "oft", inputs=f"state,{camera}", layers=2, steps=80, batch_size=8)
    seen = [
        {"state": data.states[10 * i], "images": {camera: data.frames(camera, i)[0]}, "prompt": data.tasks[i]}
        for i in range(4)
    ]
    wanted = data.actions.reshape(4, 10, 7)[:, :5]
    errors = abs(np.array([policy.infer(observation)["actions"] for observation in seen]) - wanted)[..., :6].mean()
    assert errors < 0.9 * abs(wanted - data.actions.mean(0))[..., :6].mean()


def test_pi0_trains_in_two_processes(tiny, tmp_path):
    (script := tmp_path / "run.py").write_text(f"""import kinelex; from kinelex.data.obstacle import Obstacle
kinelex.train(Obstacle(fps=5, instructed=True).demonstrations(3), "pi0", steps=3, out={str(tmp_path)!r}, **{tiny})""")
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *launch.split(), script], check=True, env=environment, timeout=200)
    assert load_policy(tmp_path).facts.training.steps == 3
