"""Cascade: every id adds a correction to the chunk, the most important first."""

from kinelex.tokenizers.cascade.tokenizer import Cascade

__all__ = ["Cascade"]
