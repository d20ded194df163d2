"""Several robots' demonstrations, with weights."""

import re
from collections.abc import Mapping

import numpy as np

from kinelex.base.errors import KinelexError, listing, require_positive
from kinelex.data.dataset import Dataset


class Mixture:
    """Datasets by robot name. Each keeps its own action space and gets its own normaliser.

    `weights` are the robots' shares of the examples; by default, in proportion to their frames.
    """

    def __init__(self, datasets: Mapping[str, Dataset], weights: Mapping[str, float] | None = None) -> None:
        if not datasets or not all(re.fullmatch(r"\w[\w.-]*", name) for name in datasets):
            raise KinelexError(
                f"A mixture needs datasets whose names can name folders, but got: {listing(map(repr, datasets))}."
            )
        if weights is not None and set(weights) != set(datasets):
            raise KinelexError(
                f"Got weights for {listing(weights)}, but the datasets are {listing(datasets)}. Give one each."
            )
        self.datasets = dict(datasets)
        sizes = [
            len(d.actions) if weights is None else require_positive(weights[name], f"The weight of {name}")
            for name, d in datasets.items()
        ]
        self.shares = np.array(sizes) / sum(sizes)
        self.dims = max(len(data.space) for data in datasets.values())
