"""One 50 x 14 ALOHA chunk from picture to action, on one thread: by tokens, in one pass, and by an action expert.

Time does not depend on the weights' values, so each token head is made to write real held-out chunks' ids.
"""

from functools import partial

import numpy as np
import torch

import kinelex
from benchmarks.protocol import SHARED, best_times, print_row
from kinelex.policy.transforms import Window
from kinelex.training.build import build_policies
from kinelex.training.settings import Settings

CHUNKS = 5
ROWS = {
    "one token a number": ("openvla", "bins"),
    "`fast`": ("openvla", "fast"),
    "`cascade`": ("openvla", "cascade"),
    "`oft`": ("oft", None),
    "`pi0`": ("pi0", None),
}


def with_camera(data):
    """The shared demonstrations hold no pictures, so these are noise of ALOHA's size."""
    picture = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    tasks, cameras = (
        ["Pass the cube to the other arm."] * len(data.episode_ends),
        {"top": lambda rows: [picture] * len(rows)},
    )
    return kinelex.Dataset(data.actions, data.episode_ends, data.fps, data.states, tasks=tasks, cameras=cameras)


def dictate(policy, observation, ids):
    """`infer`, with the logits of each step raised so that the head writes `ids`."""
    decoder = policy.backend.network.head.decoder

    def step(cache, previous, position):
        scores, cache = type(decoder).step(decoder, cache, previous, position)
        scores[:, ids[position] - policy.tokenizer.first_id] += 1e6
        return scores, cache

    decoder.step = step
    return policy.infer(observation)


def jobs(policy, held):
    """Calls of `infer`, and the mean of their model steps."""
    observation = {"state": held.states[0], "images": {"top": held.frames("top", 0)[0]}, "prompt": held.tasks[0]}
    if policy.tokenizer is None:
        return [lambda: policy.infer_batch([policy.prepare(observation)])], policy.facts.sequential_steps
    chunks = held.chunks(50)
    states = held.states[chunks.starts]
    window = Window(states, states[:, None], np.asarray(chunks), chunks.mask)
    tokens = policy.tokenizer.encode(policy.pipeline.to_network(window).actions)
    by_length = tokens.lengths.argsort()[np.linspace(0, len(chunks), 2 * CHUNKS + 1).astype(int)[1::2]]
    rows = tokens.take(by_length[:1] if policy.tokenizer.length else by_length).tolist()
    return [partial(dictate, policy, observation, ids) for ids in rows], np.mean([len(ids) for ids in rows])


if __name__ == "__main__":
    torch.set_num_threads(1)
    training, held = map(with_camera, kinelex.load_dataset(SHARED / "data/aloha_transfer_cube").split())
    results = {}
    for label, (recipe, tokenizer) in ROWS.items():
        (policy,), *_ = build_policies(training, Settings(recipe=recipe, tokenizer=tokenizer, horizon=50))
        calls, steps = jobs(policy, held)
        results[label] = steps, np.mean(best_times(*calls, rounds=1 if tokenizer else 10))
    print_row("", "Model steps", "ms", "Times faster", header=True)
    for label, (steps, seconds) in results.items():
        print_row(label, f"{steps:.0f}", f"{1e3 * seconds:.0f}", f"{results['one token a number'][1] / seconds:.1f}")
