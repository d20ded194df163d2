"""The guard on real data: held-out frames that it refuses, wrong units that it catches, and its time a tick."""

import math
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
from openpi_client.image_tools import resize_with_pad

import kinelex
from benchmarks.protocol import SHARED, best_times, print_row
from kinelex.base.errors import ObservationError
from kinelex.models.recipes import RECIPES
from kinelex.runtime.supervisor import Supervisor
from kinelex.training.inputs import Encoder, choose_inputs
from kinelex.training.settings import Settings

RATES = {
    "pusht.zarr": 10,
    "aloha_transfer_cube": None,
    "aloha_insertion": None,
    "g1": None,
    "dobot_cr5": None,
    "bridge_rlds": 5,
}
FACTORS = {"x 57.3": 180 / math.pi, "/ 57.3": math.pi / 180, "x 1000": 1000, "/ 1000": 0.001}


def refused(policy, observations):
    count = total = 0
    for observation in observations:
        total += 1
        try:
            policy.prepare(observation)
        except ObservationError:
            count += 1
    return count / total


def fitted(name, **options):
    """A policy on the training episodes, and the held-out ones. The guard does not depend on the weights."""
    training, held = kinelex.load_dataset(SHARED / "data" / name, fps=RATES[name]).split()
    return kinelex.train(training, steps=options.pop("steps", 1), hold_out=0, **options), held


def tick_seconds(policy, held):
    """All the guard's work over one chunk, in the policy and in the executor, for each tick that is executed."""
    p, supervisor = policy.pipeline, Supervisor(policy.space, policy.pipeline.fps, policy.metadata)
    moments = []
    for row in held.chunks(p.horizon).sample(50).starts:
        observation = {"state": held.states[row], "seed": int(row)}
        plan = p.to_robot(*policy.sample([policy.prepare(observation)]))[0]
        moments.append((observation, plan, policy.infer(observation)["actions"][: p.execute_steps]))

    def guard():
        for observation, plan, commands in moments:
            p.guard.check(observation["state"], {})
            policy.limits.enforce(plan, None, observation["state"])
            supervisor.previous = None
            for command in commands:
                supervisor.observe(observation)
                supervisor.limit(command)

    return best_times(guard)[0] / len(moments) / p.execute_steps


def states():
    print_row("Data", "Held-out frames", "Refused", *FACTORS, "Commands changed", "µs a tick", header=True)
    for name in RATES:
        policy, held = fitted(name, inputs="state", steps=500)
        shares = [refused(policy, ({"state": s} for s in factor * held.states)) for factor in (1, *FACTORS.values())]
        changed = [
            policy.limits.enforce(held.actions[rows].astype(float), None, held.states[rows[0]]).changed.any(1)
            for rows in map(held.rows, range(len(held.episode_ends)))
        ]
        cells = [f"{share:.2%}" for share in (*shares, np.concatenate(changed).mean())]
        print_row(f"`{name}`", f"{len(held.states):,}", *cells, f"{1e6 * tick_seconds(policy, held):.0f}")


def pictures():
    """Each camera's own check, on up to 1,000 held-out pictures, as recorded and with each mistake."""
    changes = {
        "As recorded": lambda picture: picture,
        "Half as bright": lambda picture: picture // 2,
        "Letterboxed": lambda picture: resize_with_pad(picture, 300, 224),
        "Black": lambda picture: 0 * picture,
        "BGR": lambda picture: picture[..., ::-1],
        "Cropped": lambda picture: picture[len(picture) // 4 :],
    }
    print_row("Camera", "Held-out pictures", *changes, "µs a picture", header=True)
    for name, fps in {"pusht.zarr": 10, "bridge_rlds": 5, "gr1_pick_place": None}.items():
        training, held = kinelex.load_dataset(SHARED / "data" / name, fps=fps).split()
        cameras = choose_inputs(training, Settings(), RECIPES["flow"], Encoder()).cameras
        for camera, check in cameras.items():
            frames = [picture for episode in range(len(held.episode_ends)) for picture in held.frames(camera, episode)]
            frames = frames[:: len(frames) // 1000 + 1]

            def prepare(picture, camera=camera, check=check, cameras=cameras):
                check.check(
                    camera, check.frame(camera, np.ascontiguousarray(picture), check.example.shape[:2]), cameras
                )

            shares = [refused(SimpleNamespace(prepare=prepare), map(change, frames)) for change in changes.values()]
            seconds = best_times(partial(check.check, camera, check.example, cameras), calls=50)[0]
            print_row(f"`{name}`, `{camera}`", len(frames), *(f"{s:.1%}" for s in shares), f"{1e6 * seconds:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    states()
    print()
    pictures()
