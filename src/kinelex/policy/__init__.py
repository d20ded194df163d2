"""Transforms around a network, as one saved thing. PyTorch and ONNX Runtime are back ends, loaded on demand."""

from kinelex.policy.policy import Policy
from kinelex.policy.store import load_policy

__all__ = ["Policy", "load_policy"]
