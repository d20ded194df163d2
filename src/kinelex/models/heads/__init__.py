"""Heads: from a backbone's context to a chunk. Each has `loss` and `sample`."""

from kinelex.models.heads.base import Head
from kinelex.models.heads.cascade import CascadeHead
from kinelex.models.heads.denoising import Denoiser, DiffusionHead, FlowHead
from kinelex.models.heads.hybrid import HybridHead
from kinelex.models.heads.regression import CVAEHead, RegressionHead, Regressor
from kinelex.models.heads.tokens import CausalDecoder, Decoder, ParallelDecoder, TokenHead

__all__ = [
    "CVAEHead",
    "CascadeHead",
    "CausalDecoder",
    "Decoder",
    "Denoiser",
    "DiffusionHead",
    "FlowHead",
    "Head",
    "HybridHead",
    "ParallelDecoder",
    "RegressionHead",
    "Regressor",
    "TokenHead",
]
