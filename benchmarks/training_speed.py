"""Training steps a second and latency on this device, and how far a GPU's actions are from the CPU's."""

import tempfile

import kinelex
from benchmarks.protocol import print_row

if __name__ == "__main__":
    print_row("Recipe", "Device", "Steps a second", "Success", "Latency, ms", "Largest gap to the CPU, m", header=True)
    for recipe in "regression", "flow", "diffusion", "cascade", "fast":
        with tempfile.TemporaryDirectory() as folder:
            policy = kinelex.train(None, recipe, task="obstacle-arms", out=folder, steps=1000)
            observation, run = policy.example_observation() | {"seed": 0}, policy.facts["training"]
            gap = (
                policy.infer(observation)["actions"]
                - kinelex.load_policy(folder, device="cpu").infer(observation)["actions"]
            )
        timing, success = (
            kinelex.profile(policy, 0.5),
            kinelex.evaluate(policy, "obstacle-arms", episodes=50).success_rate,
        )
        print_row(
            recipe,
            timing.device,
            f"{run['steps'] / run['seconds']:.0f}",
            f"{success:.0%}",
            f"{timing.median_ms:.2g}",
            f"{abs(gap).max():.0e}",
        )
