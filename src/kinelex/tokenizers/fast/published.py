"""The folder format of the published FAST processor, read as data only."""

from pathlib import Path

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.arrays import require_count, require_positive
from kinelex.base.errors import KinelexError, reading
from kinelex.base.storage import read_json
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
