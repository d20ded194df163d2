"""Demonstrations from any supported format, behind one `Dataset`."""

from kinelex.data.dataset import Dataset
from kinelex.data.load import load_dataset

__all__ = ["Dataset", "load_dataset"]
