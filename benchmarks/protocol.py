"""What every benchmark shares: the real datasets, their split and scaling, and the clock."""

import time
from pathlib import Path

import numpy as np

import kinelex
from kinelex.workflows.train import for_task

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATASETS = {"pusht.zarr": 16, "aloha_transfer_cube": 50, "aloha_insertion": 50, "g1": 30, "dobot_cr5": 10}
ARMS = (
    "aloha_transfer_cube",
    "aloha_insertion",
    "g1",
    "dobot_cr5",
    "koch_screwdriver",
    "gr1_pick_place",
    "robosuite_panda",
)
"""Every arm dataset with held-out episodes that last a few seconds."""


def arm(name):
    """One of `ARMS`."""
    path = SHARED / "data" / name
    if name != "robosuite_panda":
        return kinelex.load_dataset(path)
    tasks = [kinelex.load_dataset(task, fps=20) for task in sorted(path.iterdir()) if task.name != "wipe"]
    shared = min(task.states.shape[1] for task in tasks)  # each task adds its own objects
    actions = np.concatenate([task.actions for task in tasks])
    states = np.concatenate([task.states[:, :shared] for task in tasks])
    return kinelex.Dataset(actions, np.cumsum([len(task.actions) for task in tasks]), tasks[0].fps, states)


def protocol_scaling(train):
    """The function that maps q01..q99 of these episodes' actions to -1..1, and clips to ±3."""
    low, high = np.quantile(train.actions.astype(float), [0.01, 0.99], axis=0)
    flat = low == high
    low, high = np.where(flat, train.actions.min(0), low), np.where(flat, train.actions.max(0), high)
    half = np.where(high > low, (high - low) / 2, 1)
    return lambda actions: ((actions - (low + high) / 2) / half).clip(-3, 3)


def protocol_chunks(name, horizon=None):
    """Training and held-out chunks, in the protocol's units."""
    train, held = kinelex.load_dataset(SHARED / "data" / name).split()
    scaled = protocol_scaling(train)
    return [scaled(np.asarray(part.chunks(horizon or DATASETS[name]))) for part in (train, held)]


def published(task):
    """The published demonstrations of the task with that name, if there are some."""
    name = {"pusht": "pusht.zarr", "aloha": "aloha_transfer_cube"}.get(task.partition("-")[0])
    return name and kinelex.load_dataset(SHARED / "data" / name)


def demonstrations(task):
    """Those, or else the task's own, as its policies see them."""
    return for_task(published(task.name), task)


def best_times(*jobs, rounds=5, calls=1):
    """Each job's best seconds a call. The jobs take turns, so that they meet the same load."""
    best = [np.inf] * len(jobs)
    for _ in range(rounds + 1):
        for i, job in enumerate(jobs):
            start = time.perf_counter()
            for _ in range(calls):
                job()
            best[i] = min(best[i], (time.perf_counter() - start) / calls)
    return best


def print_row(*cells, header=False):
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)
