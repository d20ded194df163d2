"""Which episodes to keep out of training."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from kinelex.data import Dataset

LEAST_EPISODES = 5
MOST_HELD_OUT = 100


def choose_held_out(data: Dataset, share: float, unseen: Collection[int]) -> list[int]:
    """About `share` of the episodes, evenly spread over each prompt's. At a tenth, they are 3, 13, 23 and so on.

    Only `unseen` ones may be held out. Every prompt keeps an episode to be learnt from.
    """
    count = len(data.episode_ends)
    if not share or count < LEAST_EPISODES:
        return []
    every = max(round(1 / share), -(-count // MOST_HELD_OUT))
    prompts = [set(texts) for texts in np.split(data.frame_tasks, data.episode_ends[:-1])]
    left = Counter(prompt for own in prompts for prompt in own)
    spare = [episode for episode in unseen if all(left[prompt] > 1 for prompt in prompts[episode])]
    order = sorted(spare, key=lambda episode: data.tasks[episode] or "")
    candidates = order if len(order) <= -(-count // every) else order[min(3, every - 1) :: every]
    held = []
    for episode in candidates:
        if all(left[prompt] > 1 for prompt in prompts[episode]):
            left.subtract(prompts[episode])
            held.append(episode)
    return sorted(held)
