"""Chunks to ids and back, with the grammar of valid sequences."""

from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.grammar import FixedGrammar, Grammar
from kinelex.tokenizers.registry import TOKENIZERS, fit_tokenizer, load_tokenizer, register_tokenizer, restore_tokenizer
from kinelex.tokenizers.tokens import Tokens

__all__ = [
    "TOKENIZERS",
    "FixedGrammar",
    "Grammar",
    "Request",
    "Tokenizer",
    "Tokens",
    "fit_tokenizer",
    "load_tokenizer",
    "register_tokenizer",
    "restore_tokenizer",
]
