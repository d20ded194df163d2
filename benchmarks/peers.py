"""LeRobot's own ACT and diffusion policies on a CPU budget: `python -m benchmarks.peers train|score TASK PEER`.

Run it on one thread, in the environment of `make lerobot`. The peers get every advantage that keeps them LeRobot's:
all episodes, pictures decoded beforehand and off the clock, bfloat16 where it is native, and ImageNet weights.
"""

import json
import time
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from cyclopts import App
from huggingface_hub import hf_hub_download
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from safetensors.torch import load_file

from benchmarks.protocol import demonstrations, print_row
from kinelex.analysis.scores import Episode, Evaluation
from kinelex.report.tables import closed_loop
from kinelex.sim.rollout import FIRST_SEED, SEEDS_APART
from kinelex.sim.tasks import find_task
from kinelex.training.loop import autocast

OUT = Path("out/peers")
BATCH_SIZE = 8  # LeRobot's default
EPISODES_A_BATCH = 50  # on a CPU, the U-Net takes only three times as long for fifty as for one
# The paper's U-Net and its real-robot sampler. LeRobot's default U-Net is four times as large, and as slow.
DIFFUSION = {"down_dims": (256, 512, 1024), "noise_scheduler_type": "DDIM", "num_inference_steps": 10}
OPTIONS = {
    ("pusht-pixels", "act"): {"chunk_size": 16, "n_action_steps": 8},
    ("pusht-pixels", "diffusion"): DIFFUSION | {"horizon": 16, "n_action_steps": 8, "crop_shape": (84, 84)},
    ("aloha-cube-pixels", "act"): {},
    ("aloha-cube-pixels", "diffusion"): DIFFUSION,
}
app = App()


def statistics(values):
    values = torch.tensor(values, dtype=torch.float32)
    return {"mean": values.mean(0), "std": values.std(0), "min": values.amin(0), "max": values.amax(0)}


def build(task, peer, data, key, pictures):
    config = make_policy_config(peer, device="cpu", pretrained_backbone_weights=None, **OPTIONS[task, peer])
    config.optimizer_fused = True
    config.input_features = {
        "observation.state": PolicyFeature(FeatureType.STATE, data.states.shape[1:]),
        key: PolicyFeature(FeatureType.VISUAL, tuple(pictures.shape[1:])),
    }
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, data.actions.shape[1:])}
    policy = get_policy_class(peer)(config)
    imagenet = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: value for name, value in imagenet.items() if not name.startswith("fc.")}
    if peer == "act":
        policy.model.backbone.load_state_dict(weights)
    else:  # it numbers the ResNet's stages
        stages = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
        numbered = {f"{stages[name.split('.')[0]]}.{name.split('.', 1)[1]}": value for name, value in weights.items()}
        policy.diffusion.rgb_encoder[0].backbone.load_state_dict(numbered)
    colours = {"mean": torch.tensor([0.485, 0.456, 0.406]), "std": torch.tensor([0.229, 0.224, 0.225])}
    stats = {"observation.state": statistics(data.states), "action": statistics(data.actions)}
    stats[key] = {name: values[:, None, None] for name, values in colours.items()}
    return policy, make_pre_post_processors(config, dataset_stats=stats)


@app.command
def train(task: str, peer: str, minutes: float = 30, seed: int = 0):
    """Optimise with the peer's own preset, its schedule fitted to the budget."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    data = demonstrations(find_task(task))
    (camera,) = data.cameras
    key = f"observation.images.{camera}"
    pictures = np.concatenate([data.frames(camera, i) for i in range(len(data.episode_ends))])
    pictures = torch.from_numpy(pictures).permute(0, 3, 1, 2)
    policy, (before, after) = build(task, peer, data, key, pictures)
    config, preset = policy.config, policy.config.get_optimizer_preset()
    optimizer = preset.build(policy.get_optim_params())
    for group in optimizer.param_groups:
        group["fused"] = True
    rates = [group["lr"] for group in optimizer.param_groups]

    def window(rows, offsets):
        """Frame numbers (B, T) held inside their episodes, and which of them are padding."""
        episodes, wanted = data.episode_of(rows), rows[:, None] + offsets
        held = wanted.clip(data.episode_starts[episodes, None], data.episode_ends[episodes, None] - 1)
        return held, torch.from_numpy(held != wanted)

    began, step = time.process_time(), 0
    while (done := (time.process_time() - began) / (60 * minutes)) < 1:
        if peer == "diffusion":
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / config.scheduler_warmup_steps, (1 + np.cos(np.pi * done)) / 2)
        rows = rng.integers(len(data.actions), size=BATCH_SIZE)
        seen = rows if peer == "act" else window(rows, config.observation_delta_indices)[0]
        ahead, padded = window(rows, config.action_delta_indices)
        batch = {
            key: pictures[torch.from_numpy(seen)] / 255,
            "observation.state": torch.as_tensor(data.states[seen], dtype=torch.float32),
            "action": torch.as_tensor(data.actions[ahead], dtype=torch.float32),
            "action_is_pad": padded,
        }
        with autocast(torch.device("cpu")):
            loss, _ = policy(before(batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), preset.grad_clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 200 == 10:
            print(f"{done:.1%}: step {step}, loss {loss.item():.4f}", flush=True)
    folder = OUT / f"{task}-{peer}-{seed}"
    for part in policy, before, after:
        part.save_pretrained(folder)
    (folder / "run.json").write_text(json.dumps({"steps": step, "minutes": minutes}))


def play(task, seed, config):
    """One episode, as a generator that yields observations and is sent chunks. It returns the `Episode`."""
    env, moments, best = task.make(), [], 0.0
    observation, _ = env.reset(seed=seed)
    for step in range(task.max_steps):
        steps_to_next_chunk = -step % config.n_action_steps
        if steps_to_next_chunk < config.n_obs_steps:  # only what the policy reads is rendered
            moments.insert(0, task.observe(observation) | {"images": task.cameras(env)})
        if steps_to_next_chunk == 0:
            chunk = yield moments[0] | {"history": moments[1 : config.n_obs_steps]}
        observation, reward, ended, cut, info = env.step(chunk[step % config.n_action_steps])
        best = max(best, reward)
        if ended or cut:
            break
    env.close()
    return Episode(seed, bool(info["is_success"]), float(best), step + 1, None)


def play_together(checkpoint, task, seeds):
    """The `Episode` of each seed, as it ends."""
    plays = [play(task, seed, checkpoint.config) for seed in seeds]
    waiting = {each: next(each) for each in plays}
    while waiting:
        with autocast(torch.device("cpu")):
            chunks = checkpoint.predict(list(waiting.values()))
        for each, chunk in zip(list(waiting), chunks, strict=True):
            try:
                waiting[each] = each.send(chunk)
            except StopIteration as end:
                del waiting[each]
                yield end.value


@app.command
def score(task: str, peer: str, seed: int = 0, episodes: int = 100):
    """On the episodes that `kinelex.evaluate` runs for this seed."""
    from lerobot_policy_kinelex.checkpoint import LeRobotCheckpoint

    torch.manual_seed(seed)
    folder = OUT / f"{task}-{peer}-{seed}"
    checkpoint, first = LeRobotCheckpoint(folder), FIRST_SEED + SEEDS_APART * seed
    groups = batched(range(first, first + episodes), EPISODES_A_BATCH)
    played = [episode for seeds in groups for episode in play_together(checkpoint, find_task(task), seeds)]
    result = Evaluation.of(task, played)
    print_row(task, peer, *closed_loop(result), f"{json.loads((folder / 'run.json').read_text())['steps']:,}")


if __name__ == "__main__":
    app()
