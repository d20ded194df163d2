"""`fast`: a DCT over time, rounded, then byte-pair encoded."""

from kinelex.tokenizers.fast.published import load_published
from kinelex.tokenizers.fast.tokenizer import Fast

__all__ = ["Fast", "load_published"]
