"""The backbones and heads that a blueprint can name, and the recipes that pair them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from kinelex.models import heads
from kinelex.models.backbones.base import Backbone
from kinelex.models.backbones.expert import ActionExpert
from kinelex.models.backbones.film import FilmBackbone
from kinelex.models.backbones.language import LanguageBackbone, LanguageDecoder, LanguageRegressor
from kinelex.models.backbones.small import SmallBackbone
from kinelex.models.backbones.transformer import TokenBackbone
from kinelex.models.backbones.unet import TemporalUNet
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads import Head

BuildHead = Callable[[Blueprint, Any, Any], Head]
"""Takes the blueprint, the fitted tokenizer if there is one, and the backbone."""


def _attention(b: Blueprint, tokenizer: Any, _: Any) -> Head:
    return heads.TokenHead(b, tokenizer, heads.AttentionDecoder(b, tokenizer))


def _running_sum(b: Blueprint, tokenizer: Any, _: Any) -> Head:
    return heads.TokenHead(b, tokenizer, heads.RunningSumDecoder(b, tokenizer))


def _flow(b: Blueprint, *_: Any) -> Head:
    return heads.FlowHead(b, heads.Denoiser(b))


def _next_token(b: Blueprint, tokenizer: Any, language: LanguageBackbone) -> Head:
    return heads.TokenHead(b, tokenizer, LanguageDecoder(language, tokenizer))


def _expert(b: Blueprint, _: Any, language: LanguageBackbone) -> Head:
    return heads.FlowHead(b, ActionExpert(b, language))


BACKBONES: dict[str, Callable[[Blueprint, int], Backbone]] = {
    "small": SmallBackbone,
    "tokens": TokenBackbone,
    "film": FilmBackbone,
    "language": LanguageBackbone,
}
HEADS: dict[str, BuildHead] = {
    "squared": lambda b, *_: heads.RegressionHead(b, heads.Regressor(b), power=2),
    "l1": lambda b, *_: heads.RegressionHead(b, heads.Regressor(b), power=1),
    "act": lambda b, *_: heads.ACTHead(b),
    "attention": _attention,
    "softmax": _running_sum,
    "parallel": lambda b, tokenizer, _: heads.TokenHead(b, tokenizer, heads.ParallelDecoder(b, tokenizer)),
    "codewords": lambda b, tokenizer, _: heads.CascadeHead(b, tokenizer),
    "mlp-diffusion": lambda b, *_: heads.DiffusionHead(b, heads.Denoiser(b)),
    "unet-diffusion": lambda b, *_: heads.DiffusionHead(b, TemporalUNet(b)),
    "flow": _flow,
    "median-flow": lambda b, *_: heads.MedianFlowHead(b, heads.Denoiser(b, carries_noise=False)),
    "attention-flow": lambda *parts: heads.HybridHead(_attention(*parts), _flow(*parts)),
    "hybrid": lambda *parts: heads.HybridHead(_running_sum(*parts), _flow(*parts)),
    "next-token": _next_token,
    "placeholders": lambda b, _, language: heads.RegressionHead(b, LanguageRegressor(b, language), power=1),
    "expert": _expert,
    "insulated": lambda *parts: heads.HybridHead(_next_token(*parts), _expert(*parts), insulated=True),
}


@dataclass(frozen=True)
class Recipe:
    """A head on a backbone, with the defaults that suit them."""

    head: str
    backbone: str = "small"
    tokenizer: str | None = None
    """The default tokenizer, for a head that needs one."""
    reader: Literal["text", "language"] | None = None
    """The pretrained model that reads the prompt. A recipe with one also reads the cameras."""
    chunked: bool = True
    """False if, with its default tokenizer, it predicts one step as published."""
    _: KW_ONLY
    rmse: float | None = None
    """The precision to fit the tokenizer to, in half ranges."""
    history: int = 1
    image_history: bool = False
    width: int = 256
    depth: int = 4
    batch_size: int = 256
    learning_rate: float = 2e-3
    temperature: float = 1.0
    muon: bool = False
    """Train by Muon even without cameras."""


def _writing(tokenizer: str) -> Recipe:
    return Recipe("attention", tokenizer=tokenizer, width=96, depth=2, learning_rate=3e-3, muon=True)


def _published(head: str, tokenizer: str | None = None, *, chunked: bool = True) -> Recipe:
    return Recipe(head, "language", tokenizer, "language", chunked, history=0, batch_size=16, learning_rate=1e-3)


RECIPES = {
    "regression": Recipe("squared"),
    "l1": Recipe("l1"),
    "act": Recipe("act", "tokens", history=0, width=128, batch_size=32, learning_rate=1e-3),
    "bins": _writing("bins"),
    "fast": _writing("fast"),
    "tokens": _writing("cascade"),
    "parallel": Recipe("parallel", tokenizer="bins"),
    "cascade": Recipe("codewords", tokenizer="cascade", rmse=0.02),
    "diffusion": Recipe("unet-diffusion", image_history=True, width=128, batch_size=64, learning_rate=1e-3),
    "diffusion-mlp": Recipe("mlp-diffusion"),
    "flow": Recipe("flow"),
    "flow-l1": Recipe("median-flow", temperature=0.5),
    "hybrid": Recipe("attention-flow", tokenizer="fast"),
    "rt1": Recipe("parallel", "film", "rt1", "text", chunked=False, history=0, batch_size=64, learning_rate=1e-3),
    "openvla": _published("next-token", "openvla", chunked=False),
    "oft": _published("placeholders"),
    "pi0": _published("expert"),
    "insulated": _published("insulated", "fast"),
}


def register_head(name: str, head: Callable[[Blueprint, Any], Head], tokenizer: str | None = None) -> None:
    """Make a head a recipe on the small backbone, for `train` and `compare`. It gets the fitted tokenizer."""
    HEADS[f"registered {name}"] = lambda b, fitted, _: head(b, fitted)
    RECIPES[name] = Recipe(f"registered {name}", tokenizer=tokenizer)


def registered_heads() -> list[str]:
    return [name for name, recipe in RECIPES.items() if recipe.head == f"registered {name}"]
