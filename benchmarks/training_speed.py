"""Every recipe on this device: training steps a second, latency, and how far a GPU's actions are from the CPU's.

`python -m benchmarks.training_speed [RECIPE ...] [--backbone NAME --vision NAME]`; those name the published systems'
pretrained models.
"""

import tempfile

import numpy as np
from cyclopts import App

import kinelex
from benchmarks.protocol import print_row
from kinelex.data.obstacle import Obstacle
from kinelex.models.recipes import RECIPES

app = App()


@app.default
def main(*recipes: str, steps: int = 400, backbone: str | None = None, vision: str | None = None):
    data = Obstacle(fps=5, instructed=True).demonstrations(200)
    columns = "Device", "Batch", "Steps a second", "Waiting", "Error ratio", "Latency, ms", "Gap to the CPU, m"
    print_row("Recipe", *columns, header=True)
    for recipe in recipes or RECIPES:
        models = {"backbone": backbone, "vision": vision} if RECIPES[recipe].reader else {}
        with tempfile.TemporaryDirectory() as folder:
            policy = kinelex.train(data, recipe, out=folder, steps=steps, **models)
            pair = policy, kinelex.load_policy(folder, device="cpu")
        here, on_cpu = (each.infer(policy.example_observation() | {"seed": 0})["actions"] for each in pair)
        run, timing = policy.facts.training, kinelex.profile(policy, 0.5)
        speed = run.batch_size, f"{run.steps / run.seconds:.0f}", f"{run.waiting_share:.0%}"
        results = f"{policy.facts.error_ratio:.2f}", f"{timing.median_ms:.2g}", f"{np.abs(here - on_cpu).max():.0e}"
        print_row(f"`{recipe}`", timing.device, *speed, *results)


if __name__ == "__main__":
    app()
