"""Cascade at a precision that was asked for: fitted codewords, and then an entropy-coded remainder."""

from kinelex.tokenizers.cascade.precise.tokenizer import PreciseCascade

__all__ = ["PreciseCascade"]
