"""The named pairings of a backbone and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from kinelex.models import heads
from kinelex.models.backbones.expert import ActionExpert
from kinelex.models.backbones.film import FilmBackbone
from kinelex.models.backbones.language import LanguageBackbone, LanguageDecoder, LanguageRegressor
from kinelex.models.backbones.small import SmallBackbone
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads import Head

Build = Callable[[Blueprint, Any], tuple[nn.Module, Head]]
"""Takes the blueprint and the fitted tokenizer, if the recipe has one."""


@dataclass(frozen=True)
class Recipe:
    build: Build
    tokenizer: str | None = None
    """The default tokenizer, for a head that needs one."""
    reader: Literal["text", "language"] | None = None
    """The pretrained model that reads the prompt. A recipe with one also reads the cameras."""
    chunked: bool = True
    """False if, with its default tokenizer, it predicts one step as published."""


def small(head: Callable[[Blueprint, Any], Head], tokenizer: str | None = None) -> Recipe:
    """A recipe of `head` on the small backbone."""
    return Recipe(lambda b, fitted: (SmallBackbone(b), head(b, fitted)), tokenizer)


def _language(
    head: Callable[[Blueprint, Any, LanguageBackbone], Head], tokenizer: str | None = None, chunked: bool = True
) -> Recipe:
    return Recipe(lambda b, fitted: (lm := LanguageBackbone(b), head(b, fitted, lm)), tokenizer, "language", chunked)


def _softmax(b: Blueprint, tokenizer: Any) -> Head:
    return heads.TokenHead(b, tokenizer, heads.CausalDecoder(b, tokenizer))


def _parallel(b: Blueprint, tokenizer: Any) -> Head:
    return heads.TokenHead(b, tokenizer, heads.ParallelDecoder(b, tokenizer))


def _flow(b: Blueprint, _: Any = None) -> Head:
    return heads.FlowHead(b, heads.Denoiser(b))


def _next_token(b: Blueprint, tokenizer: Any, lm: LanguageBackbone) -> Head:
    return heads.TokenHead(b, tokenizer, LanguageDecoder(lm, tokenizer))


def _expert(b: Blueprint, _: Any, lm: LanguageBackbone) -> Head:
    return heads.FlowHead(b, ActionExpert(b, lm))


RECIPES = {
    "regression": small(lambda b, _: heads.RegressionHead(b, heads.Regressor(b), power=2)),
    "l1": small(lambda b, _: heads.RegressionHead(b, heads.Regressor(b), power=1)),
    "act": small(lambda b, _: heads.CVAEHead(b)),
    "bins": small(_softmax, "bins"),
    "fast": small(_softmax, "fast"),
    "tokens": small(_softmax, "cascade"),
    "parallel": small(_parallel, "bins"),
    "cascade": small(heads.CascadeHead, "cascade"),
    "diffusion": small(lambda b, _: heads.DiffusionHead(b, heads.Denoiser(b))),
    "flow": small(_flow),
    "hybrid": small(lambda b, tokenizer: heads.HybridHead(_softmax(b, tokenizer), _flow(b)), "fast"),
    "rt1": Recipe(lambda b, tokenizer: (FilmBackbone(b), _parallel(b, tokenizer)), "rt1", "text", chunked=False),
    "openvla": _language(_next_token, "openvla", chunked=False),
    "oft": _language(lambda b, _, lm: heads.RegressionHead(b, LanguageRegressor(b, lm), power=1)),
    "pi0": _language(_expert),
    "insulated": _language(
        lambda b, t, lm: heads.HybridHead(_next_token(b, t, lm), _expert(b, t, lm), insulated=True), "fast"
    ),
}


def register_head(name: str, head: Callable[[Blueprint, Any], Head], tokenizer: str | None = None) -> None:
    """Make a head a recipe on the small backbone, for `train` and `compare`. It gets the fitted tokenizer."""
    RECIPES[name] = small(head, tokenizer)
