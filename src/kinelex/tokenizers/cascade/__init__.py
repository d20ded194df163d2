"""`cascade`: a few tokens that each add a correction, then an entropy-coded remainder."""

from kinelex.tokenizers.cascade.tokenizer import Cascade

__all__ = ["Cascade"]
