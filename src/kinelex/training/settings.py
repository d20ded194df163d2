"""What to train, and for how long."""

from dataclasses import dataclass

from kinelex.base.errors import KinelexError, require_count, require_positive

DEFAULT_RECIPE = "flow-l1"
VISION_MODEL = "facebook/dinov2-small"
READERS = {"language": "HuggingFaceTB/SmolLM2-135M-Instruct", "text": "sentence-transformers/all-MiniLM-L6-v2"}
DEFAULT_MINUTES = 3.0
MOST_HISTORY = 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = DEFAULT_RECIPE
    """flow-l1, flow, regression, l1, act, diffusion, diffusion-mlp, bins, fast, tokens, parallel, cascade, hybrid,
    or a published system."""
    init: str | None = None
    """A saved policy to fine-tune. Its recipe, size, inputs and horizon are kept."""
    tokenizer: str | None = None
    """For a token head, in place of the recipe's own: a kind to fit, a fitted or published folder, or cascade+."""
    tokens: str | None = None
    """A folder that `encode` wrote for this data: its ids and tokenizer are used."""
    backbone: str | None = None
    """A Hub name or folder: the language model (rt1: the text encoder; small recipes: the image encoder)."""
    vision: str | None = None
    """A pretrained image encoder's Hub name or folder; or "small", the default, for one that trains from scratch."""
    tune_vision: bool = False
    """Train the pretrained image encoder's weights too."""
    inputs: str | None = None
    """With commas: state, prompt, images (all cameras) or cameras by name. By default, all that the data has."""
    history: int | None = None
    """Earlier states to read, a tenth of a second apart; by default the recipe's, which is 1 or 0."""
    image_history: bool = False
    """Read the earlier pictures too."""
    ignore: str | None = None
    """Kinds of fault that `inspect` reports, with commas, to train in spite of."""
    hold_out: float = 0.1
    """The share of the episodes to keep out of training, for the score."""
    drop_idle: bool = False
    """Leave out the chunks in which nothing moves."""
    resample: float | None = None
    """Train at this rate, in Hz, in place of the data's."""
    minutes: float | None = None
    """The time to take, decoding included; 3 if neither this nor steps is given."""
    steps: int | None = None
    """Optimiser steps. The same seed and steps give the same weights."""
    seed: int = 0
    horizon: int | None = None
    """Steps in a chunk; by default the task's, or one second, or less if episodes are hardly longer."""
    execute_steps: int | None = None
    """Steps to run of each chunk; by default half."""
    batch_size: int | None = None
    """By default 256; fewer with cameras, long token sequences and larger models."""
    learning_rate: float | None = None
    sampling_steps: int = 4
    """Steps of a flow or diffusion head."""
    temperature: float | None = None
    """Scales the sampling noise; by default the task's, or 0.5 for flow-l1, or 1."""
    state_noise: float | None = None
    """Noise on the training states, as a share of each column's standard deviation; by default from the data."""
    width: int | None = None
    """By default 256; 128 for act and diffusion; 96 for bins, fast and tokens."""
    depth: int | None = None
    """By default 4, or 2 for bins, fast and tokens."""
    image_size: int = 112
    """Pictures keep their shape, and get about as many pixels as a square with this side."""
    cache_gb: float = 16.0
    """The most disk for decoded pictures. Larger data is sampled more thinly in time."""
    layers: int = 8
    """Keep this many of the language model's first layers; 0 keeps all."""

    def __post_init__(self) -> None:
        for name in ("steps", "horizon", "execute_steps", "batch_size", "sampling_steps", "width", "depth"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name)
        for name in ("minutes", "learning_rate", "resample", "cache_gb"):
            if getattr(self, name) is not None:
                require_positive(getattr(self, name), name)
        require_count(self.image_size, "image_size", 8, 2048)
        require_count(self.history or 0, "history", 0, MOST_HISTORY)
        require_count(self.seed, "seed", 0)
        require_count(self.layers, "layers", 0)
        for name, most in ("state_noise", 1), ("temperature", 10), ("hold_out", 0.5):
            if not 0 <= (getattr(self, name) or 0) <= most:
                raise KinelexError(f"{name} must be from 0 to {most}, not {getattr(self, name)}.")

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or (float("inf") if self.steps else DEFAULT_MINUTES))
