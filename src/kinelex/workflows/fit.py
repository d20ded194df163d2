"""`fit`: one tokenizer on a whole dataset, saved."""

from pathlib import Path
from typing import Any

import numpy as np

from kinelex.analysis.comparison import Fitted
from kinelex.analysis.representations import rms
from kinelex.base.errors import KinelexError
from kinelex.base.files import exclusive, require_writable
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.tokenizers import fit_tokenizer
from kinelex.tokenizers.base import FORMAT

CHECKED_VALUES = 2_500_000


def fit_and_save(
    data: Dataset, name: str, folder: PathLike, *, horizon: int | None = None, overwrite: bool = False, **options: Any
) -> Fitted:
    """`options` are those of `fit_tokenizer`."""
    require_writable(folder)
    chunks = data.chunks(data.default_horizon() if horizon is None else horizon)
    with progress("Fitting") as report:
        report(0, f"{name} on {len(chunks):,} chunks")
        tokenizer = fit_tokenizer(name, chunks, whole=data.census and data.census.statistics, **options)
    sample = np.asarray(chunks.sample(CHECKED_VALUES // chunks[0].size + 1))
    tokens = tokenizer.encode(sample)
    errors = data.space.difference(tokenizer.decode(tokens), sample)
    with exclusive(Path(folder, "run")):
        published = Path(folder, "processor_config.json").exists()
        if not overwrite and (published or FORMAT.holds_other(folder, tokenizer.state())):
            raise KinelexError(
                f"{folder} holds another tokenizer, and ids made with it would change their meaning. "
                "Choose another --out, or add --overwrite."
            )
        tokenizer.save(folder)
    largest, clipped = abs(errors).max((0, 1)).tolist(), tokens.clipped / sample.size
    return Fitted(
        name,
        str(folder),
        tokenizer.horizon,
        tokenizer.vocab_size,
        tokens.summary(),
        data.space.names,
        rms(errors),
        largest,
        clipped,
        data.notes,
    )
