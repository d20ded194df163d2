"""`ActionExamples`: what `train` learns from, for a model and a training loop of your own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data import Dataset
from kinelex.models.layers import seeded_rng
from kinelex.policy.pipeline import History
from kinelex.tokenizers.registry import SAMPLE_VALUES
from kinelex.training.inputs import ChosenInputs, Encoder
from kinelex.training.prepare import prepare_examples
from kinelex.training.repair import repaired
from kinelex.training.settings import Settings
from kinelex.workflows.fit import fit_relative


class ActionExamples:
    """A PyTorch dataset with a `"prompt"`, a `"state"` (S,) and `"actions"` (H, D) for each frame, in robot units.

    The state has fresh noise at each reading, and `tokenizer` codes actions as offsets from it where that helps. A
    model thus learns to return to the demonstrated path. The noise follows PyTorch's seed.

    Args:
        tokenizer: The kind to fit. `options` are those of `fit_tokenizer`.
        horizon: Steps in a chunk; one second by default.
        state_noise, ignore: As in `train`.
    """

    def __init__(
        self,
        data: Dataset,
        tokenizer: str = "cascade",
        *,
        horizon: int | None = None,
        state_noise: float | None = None,
        ignore: str | None = None,
        **options: Any,
    ) -> None:
        if data.states is None:
            raise KinelexError(
                f"{data.name} has no state. Name its column with state=, or use `fit` and `data.chunks`."
            )
        data = repaired(data, ignore)
        horizon = data.default_horizon() if horizon is None else horizon
        inputs = ChosenInputs(data.state_names, {}, None, History(), Encoder())
        self._moments = prepare_examples(data, Settings(state_noise=state_noise), inputs, horizon).moments
        sample = self._moments.sample(SAMPLE_VALUES // self._moments.chunks[0].size + 1)
        self._scaling = Normalizer.fit(sample.origin, "zscore")
        self.tokenizer = fit_relative(data, sample, tokenizer, **options)

    def standardize(self, states: ArrayLike) -> Array:
        """States (B, S) in standard deviations from their mean, as float32: what a network should read."""
        return self._scaling.apply(states).astype(np.float32)

    def __len__(self) -> int:
        return len(self._moments.chunks)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Several at once, as `DataLoader` asks for them."""
        window, frames, _ = self._moments.draw(np.asarray(rows), seeded_rng())
        prompts = self._moments.data.frame_tasks[frames[:, 0]]
        return [
            {"prompt": prompt or "", "state": state, "actions": actions}
            for prompt, state, actions in zip(prompts, window.origin, window.actions, strict=True)
        ]
