"""What to train, and for how long."""

from dataclasses import dataclass

from kinelex.base.errors import KinelexError, require_count, require_positive

VISION_MODEL = "facebook/dinov2-small"
READERS = {"language": "HuggingFaceTB/SmolLM2-135M-Instruct", "text": "sentence-transformers/all-MiniLM-L6-v2"}
DEFAULT_MINUTES = 3.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = "flow"
    """regression, l1, act, bins, fast, tokens, parallel, cascade, diffusion, flow, hybrid, or a published system."""
    tokenizer: str | None = None
    """The tokenizer of a token head, in place of the recipe's own."""
    tokens: str | None = None
    """A folder that `encode` wrote for this data: its ids and tokenizer are used."""
    backbone: str | None = None
    """A Hub name or folder: the language model (rt1: the text encoder; small recipes: the image encoder)."""
    vision: str | None = None
    """The image encoder's Hub name or folder."""
    inputs: str | None = None
    """With commas: state, prompt, images (all cameras) or cameras by name. By default, all that the data has."""
    ignore: str | None = None
    """Kinds of fault that `inspect` reports, with commas, to train in spite of."""
    minutes: float | None = None
    """Time to optimise for; 3 if neither this nor steps is given."""
    steps: int | None = None
    """Optimiser steps. The same seed and steps give the same weights."""
    seed: int = 0
    horizon: int | None = None
    """Steps in a chunk; by default the task's, or one second."""
    execute_steps: int | None = None
    """Steps to run of each chunk; by default half."""
    batch_size: int | None = None
    """By default 256; fewer for long token sequences and for pretrained models."""
    learning_rate: float | None = None
    sampling_steps: int = 4
    """Steps of a flow or diffusion head."""
    temperature: float | None = None
    """Scales the sampling noise; by default the task's, or 1."""
    state_noise: float = 0.005
    """Noise on the training states, as a share of each column's standard deviation."""
    width: int = 256
    depth: int = 4
    image_size: int = 112
    layers: int = 8
    """Keep this many of the language model's first layers; 0 keeps all."""

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "horizon",
            "execute_steps",
            "batch_size",
            "sampling_steps",
            "width",
            "depth",
            "image_size",
        ):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name)
        for name in ("minutes", "learning_rate"):
            if getattr(self, name) is not None:
                require_positive(getattr(self, name), name)
        require_count(self.seed, "seed", 0)
        require_count(self.layers, "layers", 0)
        if not 0 <= self.state_noise <= 1 or not 0 <= (self.temperature or 0) <= 10:
            raise KinelexError(
                f"state_noise must be 0 to 1 and temperature 0 to 10, not {self.state_noise} and {self.temperature}."
            )

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or (float("inf") if self.steps else DEFAULT_MINUTES))
