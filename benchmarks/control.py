"""Closed-loop figures: `python -m benchmarks.control STUDY`. Policies are kept in out/control, and reused."""

import re
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from cyclopts import App

import kinelex
from benchmarks.protocol import SHARED, demonstrations, print_row, published
from kinelex.analysis.scores import Evaluation, paired
from kinelex.data.obstacle import PROMPTS, Obstacle
from kinelex.guard import Guard
from kinelex.guard.envelope import Envelope
from kinelex.report.page import write_report
from kinelex.report.tables import closed_loop, outcomes
from kinelex.sim.tasks import METAWORLD_TASKS, find_task, obstacle
from kinelex.training import loop

OUT = Path("out/control")
MANUAL_PAGE = Path("docs/own-model.md")
BUDGETS = {"pusht-pixels": 30, "aloha-cube": 5, "aloha-cube-pixels": 30, "metaworld-pixels": 60}
app = App()


def trained(task, recipe, seed=0, minutes=3.0, label=""):
    task = find_task(task)
    if not (folder := OUT / f"{task.name}{label}-{recipe}-{seed}").joinpath("policy.safetensors").exists():
        kinelex.train(demonstrations(task), recipe, task=task, out=folder, seed=seed, minutes=minutes)
    return kinelex.load_policy(folder)


def bare_pusht(inputs, seed):
    """Default settings on the dataset as it is published, given only its rate and perhaps its inputs."""
    if not (folder := OUT / f"bare-{inputs or 'default'}-{seed}").joinpath("policy.safetensors").exists():
        kinelex.train(kinelex.load_dataset(SHARED / "data/pusht.zarr", fps=10), out=folder, seed=seed, inputs=inputs)
    return kinelex.load_policy(folder)


def headline(label, policies):
    """One row from a policy for each training seed, 200 episodes each."""
    runs = [kinelex.evaluate(policy, "pusht", episodes=200, seed=seed) for seed, policy in enumerate(policies)]
    pooled = Evaluation.of("pusht", [episode for run in runs for episode in run.results])
    steps = ", ".join(f"{policy.facts.training.steps:,}" for policy in policies)
    print_row(
        label, *closed_loop(pooled), ", ".join(f"{run.success_rate:.1%}" for run in runs), steps, outcomes(pooled)
    )


@app.command
def bare(*inputs: str):
    """Push-T with nothing declared, from all that it holds ("default") and from its state alone."""
    print_row("Inputs", "Success", "Score", "Success by seed", "Steps", "Refusals", header=True)
    for name in inputs or ("default", "state"):
        headline(name, [bare_pusht(None if name == "default" else name, seed) for seed in range(2)])


@app.command
def pusht(*recipes: str):
    """Push-T with the task's declared scene, goal and symmetry."""
    print_row("Head", "Success", "Score", "Success by seed", "Steps", "Refusals", header=True)
    for recipe in recipes or ("flow", "cascade"):
        headline(recipe, [trained("pusht", recipe, seed) for seed in range(2)])


@app.command
def default(task: str, *seeds: int, minutes: float | None = None):
    """A headline: default settings and nothing declared, on a budget of CPU time that includes decoding."""
    loop.clock = time.process_time
    budget = minutes or BUDGETS[task]
    print_row("Task", "Seed", "Minutes", "Success", "Score", "Steps", "Error ratio", "Outcomes", header=True)
    for seed in seeds or range(2):
        if not (folder := OUT / f"default-{task}-{budget:g}-{seed}").joinpath("policy.safetensors").exists():
            kinelex.train(published(task), task=task, out=folder, seed=seed, minutes=budget)
        policy = kinelex.load_policy(folder)
        result, facts = kinelex.evaluate(policy, task, episodes=200, seed=seed), policy.facts
        figures = f"{facts.training.steps:,}", f"{facts.error_ratio:.2f}", outcomes(result)
        print_row(task, seed, budget, *closed_loop(result), *figures)


@app.command
def tokens(task: str, *recipes: str, seeds: tuple[int, ...] = (0, 1), episodes: int = 200, minutes: float = 5):
    """Recipes side by side on `aloha-cube`, or on `pusht` from its bare state, with nothing declared."""
    loop.clock = time.process_time
    bare = find_task(task)
    if task == "pusht":
        bare = replace(bare, space=kinelex.ActionSpace.named(2), horizon=None, temperature=None)
    print_row("Task", "Recipe", "Seed", "Success", "Score", "Steps", "Ids", "Outcomes", header=True)
    for recipe, seed in product(recipes or ("tokens", "flow", "flow-l1", "fast"), seeds):
        if not (folder := OUT / f"{recipe}-{task}-{minutes:g}-{seed}").joinpath("policy.safetensors").exists():
            kinelex.train(published(task), recipe, task=bare, out=folder, seed=seed, minutes=minutes)
        policy = kinelex.load_policy(folder)
        result, facts = kinelex.evaluate(policy, bare, episodes=episodes, seed=seed), policy.facts
        figures = f"{facts.training.steps:,}", f"{facts.tokens:.0f}", outcomes(result)
        print_row(task, recipe, seed, *closed_loop(result), *figures)


@app.command
def own_model(*seeds: int, steps: int = 6000):
    """The `Writer` of the manual's page on your own model, exactly as it stands there, on `aloha-cube`."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL)
    page = {}
    exec(next(block for block in blocks if "class Writer" in block), page)
    data = demonstrations(find_task("aloha-cube"))
    print_row("Seed", "Success", "Score", "CPU minutes", "Outcomes", header=True)
    for seed in seeds or range(2):
        began = time.process_time()
        torch.manual_seed(seed)
        writer = page["Writer"](data)
        writer.learn(steps)
        minutes = (time.process_time() - began) / 60
        result = kinelex.evaluate(writer, "aloha-cube", episodes=200, seed=seed)
        print_row(seed, *closed_loop(result), f"{minutes:.1f}", outcomes(result))


def unguarded(policy):
    """The same weights, with only the declared limits."""
    guard = Guard(envelopes=[Envelope()] * len(policy.space), spelling=policy.pipeline.guard.spelling)
    pipeline = replace(policy.pipeline, guard=guard)
    return kinelex.Policy(pipeline, policy.blueprint, policy.tokenizer, policy.backend, policy.facts)


@app.command
def guard():
    """Does the guard cost success? The same `flow` weights with and without it, on the same 200 episodes."""
    policies = {
        "pusht, bare": lambda: bare_pusht("state", 0),
        "pusht": partial(trained, "pusht", "flow"),
        **{name: partial(trained, name, "flow", minutes=0.5) for name in ("obstacle", "obstacle-arms")},
        **{f"metaworld-{n}": partial(trained, f"metaworld-{n}", "flow", minutes=0.5) for n in METAWORLD_TASKS},
    }
    print_row("Task", "Guarded: success", "score", "Unguarded: success", "score", "Paired", "Refused", header=True)
    for label, make in policies.items():
        policy = make()
        runs = [kinelex.evaluate(p, label.partition(",")[0], episodes=200) for p in (policy, unguarded(policy))]
        refusals = " / ".join(str(run.outcomes.get("error", 0)) for run in runs)
        print_row(label, *closed_loop(runs[0]), *closed_loop(runs[1]), paired(*runs).verdict, refusals)


@app.command
def heads(*recipes: str):
    """Other heads on Push-T, with one seed."""
    for recipe in recipes or ("regression", "l1"):
        print_row(recipe, *closed_loop(kinelex.evaluate(trained("pusht", recipe), "pusht")))


@app.command
def structure():
    """Push-T with only the block's pose declared: no common goal, and no symmetry."""
    task = find_task("pusht")
    scene = kinelex.PlanarScene(task.space.scene.pose, task.space.scene.points)
    plain = replace(task, space=kinelex.ActionSpace(task.space.dimensions, scene))
    print_row("flow, pose only", *closed_loop(kinelex.evaluate(trained(plain, "flow", label="-pose"), plain)))


@app.command
def delay():
    """Push-T with inference delay on a simulated clock, with and without smoothing: two seeds of 200 episodes."""
    kinds = {"bare, state": partial(bare_pusht, "state"), "declared": partial(trained, "pusht", "flow")}
    print_row("Policy", "Delay", "Smoothing", "Success", "Score", "Largest jump, px", header=True)
    for (label, make), seconds, smooth in product(kinds.items(), (0.2, 0.4), (True, False)):
        options = {"episodes": 200, "simulated_delay": seconds, "smooth": smooth}
        runs = [kinelex.evaluate(make(seed), "pusht", seed=seed, **options) for seed in range(2)]
        pooled = Evaluation.of("pusht", [episode for run in runs for episode in run.results])
        jump = max(run.largest_jump for run in runs)
        print_row(label, f"{seconds:g} s", "on" if smooth else "off", *closed_loop(pooled), f"{jump:.0f}")


@app.command
def advice(*tasks: str, minutes: float = 1):
    """Does the advice from the demonstrations alone hold? Each head trains for `minutes`, and runs 100 episodes."""
    loop.clock = time.process_time
    print_row("Task", "Advised", "Within the best's interval", "Success of each head", header=True)
    for name in tasks or ("obstacle", "obstacle-arms", "pusht", *(f"metaworld-{name}" for name in METAWORLD_TASKS)):
        task = find_task(name)
        result = kinelex.compare(demonstrations(task), horizon=task.horizon, tokenizers=["cascade"])
        write_report(result, OUT / f"report-{name}")
        runs = {
            head.name: kinelex.evaluate(trained(task, head.name, minutes=minutes, label="-advice"), task)
            for head in result.heads
        }
        advised, best = result.recommendation.head, max(runs.values(), key=lambda run: run.success_rate)
        holds = advised is not None and runs[advised].success_rate >= best.success_interval[0]
        print_row(name, advised, holds, ", ".join(f"`{head}` {run.success_rate:.0%}" for head, run in runs.items()))


@app.command
def rate(*rates: int, minutes: float = 0.5):
    """The same two-arm motion from 5 to 200 Hz."""
    recipes = ["bins", "fast", "flow"]
    print_row("Hz", *(f"{recipe}: success, model steps, ms" for recipe in recipes), header=True)
    for fps in rates or (5, 20, 50, 200):
        task, cells = obstacle(f"arms-{fps}hz", Obstacle(fps, two_arms=True)), []
        for recipe in recipes:
            policy = trained(task, recipe, minutes=minutes)
            result = kinelex.evaluate(policy, task, episodes=20 if recipe == "bins" and fps >= 50 else 100)
            cells.append(
                f"{closed_loop(result)[0]}, {policy.facts.sequential_steps:.0f}, "
                f"{kinelex.profile(policy, 0.2).median_ms:.3g}"
            )
        print_row(fps, *cells)


@app.command
def vla(*recipes: str):
    """The image-and-instruction task, and the same with instructions drawn at random."""
    task = find_task("obstacle-vision")

    def obeyed(result):
        counts = [result.outcomes.get(f"{asked}: {side}", 0) for asked, side in [("left", "left"), ("right", "right")]]
        return f"{sum(counts)} of {sum(n for name, n in result.outcomes.items() if not name.startswith('either'))}"

    print_row(
        "Recipe", "Success", "Told side taken", "With shuffled instructions", "On either: left, right", header=True
    )
    for recipe in recipes or ("rt1", "openvla", "oft", "pi0", "insulated"):
        policy = trained(task, recipe)
        plain, mixed = (
            kinelex.evaluate(policy, variant, episodes=50)
            for variant in (task, replace(task, make=partial(Shuffled, task)))
        )
        either = ", ".join(str(plain.outcomes.get(f"either: {side}", 0)) for side in ("left", "right"))
        print_row(recipe, closed_loop(plain)[0], obeyed(plain), obeyed(mixed), either)


class Shuffled:
    """The task, with each episode's instruction drawn apart from what is scored."""

    def __init__(self, task):
        self.env = task.make()
        self.close = self.env.close

    def reset(self, seed):
        self.prompt = {"prompt": np.random.default_rng([seed, 1]).choice(list(PROMPTS.values())).item()}
        observation, info = self.env.reset(seed=seed)
        return observation | self.prompt, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation | self.prompt, *rest


if __name__ == "__main__":
    app()
