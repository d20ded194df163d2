"""How long a policy takes on this device, against its control rate."""

import time

import numpy as np

from kinelex.analysis.scores import Profile
from kinelex.base.errors import require_positive
from kinelex.policy import Policy

LEAST_CALLS, MOST_CALLS = 20, 5000


def profile(policy: Policy, seconds: float = 2.0, *, least_calls: int = LEAST_CALLS) -> Profile:
    """Time warm inferences on the example observation for about `seconds`.

    With `least_calls=1` there is no warm-up: that suits a slow policy that has just run.
    """
    example, p, totals = policy.example_observation(), policy.pipeline, list[float]()
    stages: dict[str, float] = {}
    for _ in range(min(3, least_calls - 1)):
        policy.infer_batch([policy.prepare(example)])
    end = time.perf_counter() + require_positive(seconds, "seconds")
    while len(totals) < least_calls or (time.perf_counter() < end and len(totals) < MOST_CALLS):
        began = time.perf_counter()
        policy.infer_batch([policy.prepare(example)])
        totals.append(time.perf_counter() - began)
        for stage, spent in ({"checking inputs": totals[-1] - sum(policy.seconds.values())} | policy.seconds).items():
            stages[stage] = stages.get(stage, 0) + spent
    median, p99 = (1000 * np.quantile(totals, [0.5, 0.99])).tolist()
    tick = 1000 / p.fps
    budget = tick * max(1, min(p.execute_steps, p.max_committed))
    shares = {stage: spent / sum(totals) for stage, spent in stages.items()}
    device = str(getattr(policy.backend, "device", "cpu, ONNX Runtime"))
    return Profile(
        device,
        len(totals),
        median,
        p99,
        shares,
        policy.facts.sequential_steps,
        tick,
        budget,
        p99 <= budget,
        p99 <= tick,
    )
