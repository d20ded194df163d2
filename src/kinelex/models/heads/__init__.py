"""Heads: from a backbone's context to a chunk. Each has `loss` and `sample`."""

from kinelex.models.heads.act import ACTHead
from kinelex.models.heads.base import Head
from kinelex.models.heads.cascade import CascadeHead
from kinelex.models.heads.decoders import AttentionDecoder, Decoder, ParallelDecoder, RunningSumDecoder
from kinelex.models.heads.denoising import Denoiser, DiffusionHead, FlowHead, MedianFlowHead
from kinelex.models.heads.hybrid import HybridHead
from kinelex.models.heads.regression import RegressionHead, Regressor
from kinelex.models.heads.tokens import TokenHead

__all__ = [
    "ACTHead",
    "AttentionDecoder",
    "CascadeHead",
    "Decoder",
    "Denoiser",
    "DiffusionHead",
    "FlowHead",
    "Head",
    "HybridHead",
    "MedianFlowHead",
    "ParallelDecoder",
    "RegressionHead",
    "Regressor",
    "RunningSumDecoder",
    "TokenHead",
]
