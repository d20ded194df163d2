"""Pretrained parts. They are fetched once, for training; a saved policy holds their configuration and weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.base.errors import KinelexError, listing


@contextmanager
def _fetching(name: str) -> Iterator[Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except KinelexError:
        raise
    except Exception as error:
        raise KinelexError(
            f"The model {name!r} cannot be had ({str(error).strip().splitlines()[0][:200]}). "
            "Give a Hub name or a folder, "
            "with safetensors weights and no code of its own."
        ) from error


def fetch(role: str, name: str, layers: int | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and weights of a `vision`, `text` or `language` model, the last cut to its first `layers`."""
    with _fetching(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if layers and layers < config.num_hidden_layers:
            config.num_hidden_layers = layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[:layers]
        whole, report = transformers.AutoModel.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        path, model = _vision_tower(whole) if role == "vision" else ("", whole)
        _require_loaded(name, [key for key in report["missing_keys"] if key.startswith(path)])
        config = model.config
        settings = {
            key: value
            for key, value in json.loads(config.to_json_string(use_diff=False)).items()
            if key not in ("_name_or_path", "dtype")
        }
        description: dict[str, Any] = {"config": settings}
        if role == "vision":
            processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            channels = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
            description |= {"mean": processor["image_mean"], "std": processor["image_std"], "channels": channels}
        else:
            description["tokenizer"] = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            ).backend_tokenizer.to_str()
        return description, model.state_dict()


def _vision_tower(whole: Any) -> tuple[str, Any]:
    """The image encoder inside a model, with the prefix of its weights. Only the whole model knows their names."""
    if (config := getattr(whole.config, "vision_config", None)) is None:
        return "", whole
    return next(
        (f"{path}.", part)
        for path, part in whole.named_modules()
        if type(getattr(part, "config", None)) is type(config)
    )


def _require_loaded(name: str, missing: list[str]) -> None:
    """A weight that the checkpoint lacks would stay random, and frozen. Nothing here reads a pooler."""
    if needed := sorted(key for key in missing if "pooler." not in key):
        raise KinelexError(
            f"The model {name!r} lacks {len(needed)} of its weights, which would be random: {listing(needed, 3)}. "
            "Check that the checkpoint is whole, and belongs to its configuration."
        )


class Pretrained(nn.Module):
    """A model built from its description, frozen at first. Its dropout and batch statistics never train."""

    def __init__(self, role: str, description: dict[str, Any]) -> None:
        from transformers import AutoConfig, AutoModel
        from transformers.initialization import no_init_weights

        super().__init__()
        self.role, self.description = role, description
        with no_init_weights():
            self.model: Any = AutoModel.from_config(AutoConfig.for_model(**description["config"]), dtype=torch.float32)
        self.model.requires_grad_(False).eval()
        if "tokenizer" in description:
            from tokenizers import Tokenizer

            self.words = Tokenizer.from_str(description["tokenizer"])
            self.words.no_padding()
            self.words.no_truncation()
            self.words.encode_special_tokens = True  # a prompt stays text, whatever it spells

    def train(self, mode: bool = True) -> Pretrained:
        return super().train(False)

    def require_fits(self, length: int) -> None:
        if length > (most := getattr(self.model.config, "max_position_embeddings", length)):
            raise KinelexError(
                f"A sequence of {length} tokens is past the model's length of {most}. Shorten the prompt or the chunk."
            )


class ImageEncoder(Pretrained):
    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__("vision", description)

    def forward(self, pixels: Tensor) -> Tensor:
        """Pixels (N, 3, height, width) in 0..255 to a map (N, channels, rows, columns)."""
        mean = torch.tensor(self.description["mean"], device=pixels.device)[:, None, None]
        std = torch.tensor(self.description["std"], device=pixels.device)[:, None, None]
        patch = getattr(self.model.config, "patch_size", 0)
        options = {"interpolate_pos_encoding": True} if patch else {}
        hidden: Tensor = self.model((pixels / 255 - mean) / std, **options).last_hidden_state.float()
        if hidden.ndim == 4:
            return hidden
        rows, columns = (side // patch for side in pixels.shape[2:])  # a transformer's patches follow its class tokens
        return torch.unflatten(hidden[:, -rows * columns :].mT, 2, (rows, columns))
