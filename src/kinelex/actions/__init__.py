"""What the numbers mean, and the transforms between meanings. Each transform has `apply` and `invert`."""

from kinelex.actions.chunks import Chunks
from kinelex.actions.convert import ConvertRotation, ConvertUnits, PadDims
from kinelex.actions.normalize import Normalizer, Statistics
from kinelex.actions.relative import ChunkRelative, StepDelta
from kinelex.actions.resample import Resample
from kinelex.actions.space import ActionSpace, Dimension, PlanarScene
from kinelex.actions.space_file import load_space
from kinelex.actions.statistics_file import load_normalizer, load_statistics, save_statistics
from kinelex.actions.unwrap import Unwrap

__all__ = [
    "ActionSpace",
    "ChunkRelative",
    "Chunks",
    "ConvertRotation",
    "ConvertUnits",
    "Dimension",
    "Normalizer",
    "PadDims",
    "PlanarScene",
    "Resample",
    "Statistics",
    "StepDelta",
    "Unwrap",
    "load_normalizer",
    "load_space",
    "load_statistics",
    "save_statistics",
]
