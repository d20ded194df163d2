"""The folder format of the published FAST processor, as data only."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.errors import KinelexError, reading, require_count, require_positive
from kinelex.base.files import writing
from kinelex.base.storage import read_json, to_json
from kinelex.tokenizers.base import FORMAT
from kinelex.tokenizers.fast.tokenizer import Fast

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
STAND_INS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""The character that spells each byte in `tokenizer.json`."""


def load_published(folder: Path, horizon: int | None, dims: int | None, normalizer: Normalizer | None) -> Fast:
    config, document = read_json(folder / "processor_config.json"), read_json(folder / "tokenizer.json")
    with reading(folder):
        horizon = config.get("time_horizon") if horizon is None else horizon
        dims = config.get("action_dim") if dims is None else dims
        if horizon is None or dims is None:
            raise KinelexError(f"{folder} does not store the shape of a chunk. Give horizon= and dims=.")
        model, splitter = document["model"], document["pre_tokenizer"]
        found = [model["type"], splitter["type"], splitter["add_prefix_space"], splitter.get("use_regex", True)]
        extras = [document.get(key) for key in ("normalizer", "added_tokens")]
        if (
            found != ["BPE", "ByteLevel", False, True]
            or any(extras)
            or model.get("ignore_merges")
            or model.get("dropout")
        ):
            raise KinelexError(f"{folder}/tokenizer.json is not FAST's plain byte-level BPE: it has {found + extras}.")
        ids = {text: require_count(token, "An id", 0, (1 << 20) - 1) for text, token in model["vocab"].items()}
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        tokenizer = Fast(
            horizon=require_count(horizon, "horizon", most=2000),
            space=ActionSpace.named(require_count(dims, "dims", most=4096)),
            normalizer=normalizer or Normalizer.identity(dims),
            vocab_size=max(ids.values()) + 1,
            scale=require_positive(config["scale"], "The scale"),
            min_token=require_count(config["min_token"], "min_token", -0x10FFFF, 0x10FFFF),
            byte_ids=np.array([ids.get(STAND_INS[byte], -1) for byte in range(256)]),
            merges=np.array([(ids[left], ids[right], ids[left + right]) for left, right in pairs], np.int64).reshape(
                -1, 3
            ),
        )
        _ = tokenizer.vocabulary  # a faulty merge list fails here, not at first use
        return tokenizer


def save_published(tokenizer: Fast, folder: Path, horizon: int | None = None, dims: int | None = None) -> None:
    """Write the data files that the published processor reads. Its own code file is not ours to ship.

    The format has no place for a normaliser, so the files take chunks after `tokenizer.normalizer.apply`.
    """
    if FORMAT.path(folder).exists():
        raise KinelexError(
            f"{folder} holds a Kinelex tokenizer, which would load in place of this one. Choose another folder."
        )
    texts = ["".join(STAND_INS[byte] for byte in spelling) for spelling in tokenizer.vocabulary.spellings]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {
        "type": "BPE",
        "vocab": {text: token for token, text in enumerate(texts) if text},
        "merges": [f"{texts[left]} {texts[right]}" for left, right, _ in tokenizer.merges.tolist()],
    }
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": None,
            "pre_tokenizer": level,
            "post_processor": level,
            "decoder": level,
            "model": model,
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False},
        "special_tokens_map.json": {},
        "processor_config.json": {
            "processor_class": "UniversalActionProcessor",
            "auto_map": {
                "AutoProcessor": "physical-intelligence/fast--processing_action_tokenizer.UniversalActionProcessor"
            },
            "scale": tokenizer.scale,
            "vocab_size": tokenizer.vocab_size,
            "min_token": tokenizer.min_token,
            "time_horizon": horizon,
            "action_dim": dims,
        },
    }
    with ExitStack() as drafts:  # every file is complete before any replaces an old one
        for name, document in files.items():
            drafts.enter_context(writing(folder / name)).write_bytes(to_json(document))
