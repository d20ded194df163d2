"""One tokenizer, or one network, for a mixture of robots."""

from typing import Any

import numpy as np

from kinelex.actions import Normalizer, PadDims, Unwrap
from kinelex.base.errors import KinelexError, listing, lookup, needs_extra
from kinelex.base.storage import PathLike
from kinelex.data.mixture import Mixture
from kinelex.policy import Policy
from kinelex.tokenizers import TOKENIZERS, Tokenizer, fit_tokenizer
from kinelex.tokenizers.registry import SAMPLE_VALUES
from kinelex.tokenizers.shared import Shared
from kinelex.training.settings import DEFAULT_RECIPE, Settings
from kinelex.workflows.fit import fit


def fit_mixture(name: str, mixture: Mixture, horizon: int | None = None, **options: Any) -> dict[str, Tokenizer]:
    """A tokenizer for each robot, in its own units, all with one vocabulary. `rmse=` is in normalised units here.

    Without a `horizon`, each robot's is one second.
    """
    if refused := {"tolerance", "normalize", "space"} & set(options):
        raise KinelexError(
            f"A mixture has no one unit or space, so it takes no {refused.pop()}=. Fit each robot on its own for that."
        )
    if lookup("tokenizer", name, TOKENIZERS).universal and options.get("rmse") is None:
        return {robot: fit(data, name, horizon=horizon, **options) for robot, data in mixture.datasets.items()}
    horizons = {data.default_horizon() if horizon is None else horizon for data in mixture.datasets.values()}
    if len(horizons) > 1:
        raise KinelexError(
            f"A second is {listing(map(str, sorted(horizons)))} steps on these robots, but this tokenizer is fitted to "
            "one shape. Give horizon=, or use cascade without a precision."
        )
    return _fit_padded(name, mixture, horizons.pop(), options)


def _fit_padded(name: str, mixture: Mixture, horizon: int, options: dict[str, Any]) -> dict[str, Tokenizer]:
    """One fit to all robots' normalised chunks, padded to the widest."""
    bindings: dict[str, dict[str, Any]] = {}
    parts = []
    for (robot, data), share in zip(mixture.datasets.items(), mixture.shares, strict=True):
        unwrap = Unwrap.fit(data.space, data.actions)
        normalizer = Normalizer.fit(unwrap.each(data.actions))
        spelling = unwrap.state() if unwrap.circles else None
        bindings[robot] = {"space": data.space, "normalizer": normalizer, "spelling": spelling, "fps": data.fps}
        chunks = data.chunks(horizon)
        count = max(1, int(share * min(SAMPLE_VALUES / (horizon * mixture.dims), 20_000)))
        sample = chunks.take(np.linspace(0, len(chunks) - 1, count).round().astype(int))
        parts.append(PadDims(len(data.space), mixture.dims).apply(normalizer.apply(unwrap.apply(sample))))
    common = fit_tokenizer(name, np.concatenate(parts), normalize="none", **options)
    fields: dict[str, Any] = {"horizon": horizon, "vocab_size": common.vocab_size, "common": common.state()}
    return {robot: Shared(**binding, **fields) for robot, binding in bindings.items()}


def train_mixture(
    mixture: Mixture,
    recipe: str = DEFAULT_RECIPE,
    *,
    horizon: int | None = None,
    out: PathLike | None = None,
    show_progress: bool = False,
    **options: Any,
) -> dict[str, Policy]:
    """Train one network on all robots. Each gets a policy in its own units, saved in `out/<robot>`.

    Without a `horizon`, each robot's is one second.
    """
    with needs_extra("train"):
        from kinelex.training.train import train_policies
    policies = train_policies(
        lambda: mixture, Settings(recipe=recipe, horizon=horizon, **options), out, show_progress=show_progress
    )
    return dict(zip(mixture.datasets, policies, strict=True))
