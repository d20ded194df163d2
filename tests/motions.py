"""Generated demonstrations whose ambiguity is known."""

import numpy as np

from kinelex import Dataset


def from_paths(paths, rng, **options):
    """At 10 Hz, each a little displaced. The state is the position before each action."""
    paths = np.array(paths) + rng.normal(0, 0.01, (len(paths), 1, len(paths[0][0])))
    states, actions = (part.reshape(-1, paths.shape[2]) for part in (paths[:, :-1], paths[:, 1:]))
    return Dataset(actions, (paths.shape[1] - 1) * np.arange(1, len(paths) + 1), 10, states, **options)


def out_and_back(seed):
    reach = 1 - abs(np.linspace(-1, 1, 41))
    rng = np.random.default_rng(seed)
    return from_paths(
        [np.column_stack([2 * reach, np.sin(2 * reach)]) * rng.uniform(0.98, 1.02) for _ in range(50)], rng
    )


def fork(seed, cue=None):
    """Straight on for a second, and then left or right. With a camera as the `cue`, a second one shows only noise."""
    rng = np.random.default_rng(seed)
    sides, x = rng.permutation(np.repeat([-1, 1], 30)), np.linspace(-1, 2, 31)

    def camera(shows_side):
        def pictures(rows):
            for row in rows:
                picture = np.random.default_rng(row).integers(100, 130, (48, 48, 3), np.uint8)
                picture[8:12, 8:12] += np.uint8(100 * (shows_side and sides[row // 30] > 0))
                yield picture

        return pictures

    options = {
        None: {},
        "camera": {"cameras": {"front": camera(True), "wall": camera(False)}},
        "prompt": {"tasks": [f"go {side}" for side in sides]},
    }
    return from_paths([np.column_stack([x, side * x.clip(0, 1)]) for side in sides], rng, **options[cue])
