"""The published FAST processor's interface, over `fast` or `cascade`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError
from kinelex.base.storage import PathLike, read_json
from kinelex.tokenizers.base import FORMAT, Tokenizer
from kinelex.tokenizers.fast import Fast
from kinelex.tokenizers.fast.published import save_published
from kinelex.tokenizers.fast.tokenizer import DEFAULT_SCALE
from kinelex.tokenizers.registry import UNFITTED, fit_tokenizer, load_tokenizer


class ActionProcessor:
    """Stands in for `AutoProcessor.from_pretrained("physical-intelligence/fast", trust_remote_code=True)`.

    Unlike it, `decode` raises on malformed ids instead of returning zeros.
    """

    def __init__(self, tokenizer: Tokenizer, *, shape_known: bool = True) -> None:
        self.tokenizer = self._latest = tokenizer
        self.time_horizon = tokenizer.horizon if shape_known else None
        self.action_dim = tokenizer.dims if shape_known else None
        self._called = False

    @classmethod
    def from_pretrained(cls, name: PathLike, **_: Any) -> Self:
        """Load "cascade+", or a Kinelex or published FAST folder from disk or the Hub. No code in it is run."""
        if name == UNFITTED:
            return cls(load_tokenizer(name, horizon=1, dims=1), shape_known=False)
        folder = Path(name)
        if not folder.exists():
            from huggingface_hub import snapshot_download

            try:
                folder = Path(snapshot_download(str(name), allow_patterns=["*.json", "tokenizer.safetensors"]))
            except Exception as error:
                raise KinelexError(
                    f"{name} is not a folder, and could not be fetched from the Hub ({type(error).__name__}). "
                    "Check the name."
                ) from error
        if FORMAT.path(folder).exists():
            return cls(load_tokenizer(folder))
        config = read_json(folder / "processor_config.json")
        if config.get("time_horizon") and config.get("action_dim"):
            return cls(load_tokenizer(folder))
        return cls(load_tokenizer(folder, horizon=1, dims=1), shape_known=False)

    @classmethod
    def fit(
        cls,
        action_data: Sequence[ArrayLike] | Array,
        scale: float = DEFAULT_SCALE,
        vocab_size: int = 1024,
        *,
        time_horizon: int | None = None,
        action_dim: int | None = None,
        tokenizer: str = "fast",
    ) -> Self:
        """Fit on normalised chunks. Only `fast` has a `scale`.

        Where the chunks differ in length, it fits on those of `time_horizon`, or else of the commonest length.
        """
        chunks = [as_floats(chunk, "Chunks") for chunk in action_data]
        horizon = time_horizon or int(np.bincount([len(chunk) for chunk in chunks] or [0]).argmax())
        chunks = [chunk for chunk in chunks if len(chunk) == horizon]
        if not chunks or action_dim not in (None, chunks[0].shape[-1]):
            raise KinelexError(
                f"action_data holds no chunk of shape ({horizon}, {action_dim or 'dims'}). "
                "Check time_horizon and action_dim."
            )
        if tokenizer != "fast":
            return cls(fit_tokenizer(tokenizer, chunks, vocab_size=vocab_size, normalize="none"))
        fast = fit_tokenizer("fast", chunks, vocab_size=vocab_size, normalize="none", scale=scale)
        processor = cls(fast, shape_known=False)
        processor.time_horizon, processor.action_dim, processor._called = time_horizon, action_dim, True
        return processor

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def __call__(self, action_chunk: ArrayLike) -> list[list[int]]:
        """Chunks (B, H, D), or one (H, D), to a list of id lists."""
        chunks = as_floats(action_chunk, "Chunks")
        tokenizer = self._shaped(*chunks.shape[-2:]) if chunks.ndim >= 2 else self.tokenizer
        self._called = True
        return tokenizer.encode(chunks).tolist()

    def decode(self, tokens: Any, *, time_horizon: int | None = None, action_dim: int | None = None) -> Array:
        """Id lists to chunks (B, H, D). The shape is the one given, else the stored one, else the last one used."""
        last = (self._latest.horizon, self._latest.dims) if self._called else (None, None)
        horizon, dims = time_horizon or self.time_horizon or last[0], action_dim or self.action_dim or last[1]
        if horizon is None or dims is None:
            raise KinelexError(
                "The shape of a chunk is not known. Encode one first, or give time_horizon= and action_dim=."
            )
        return self._shaped(horizon, dims).decode(tokens)

    def save_pretrained(self, save_directory: PathLike) -> None:
        """`fast` on normalised chunks is written in the published folder format; anything else in Kinelex's own."""
        if isinstance(self.tokenizer, Fast) and self.tokenizer.normalizer.is_identity:
            save_published(self.tokenizer, Path(save_directory), self.time_horizon, self.action_dim)
        else:
            self.tokenizer.save(save_directory)

    def _shaped(self, horizon: int, dims: int) -> Tokenizer:
        if (horizon, dims) != (self._latest.horizon, self._latest.dims):
            self._latest = self.tokenizer.reshaped(horizon, dims)
        return self._latest
