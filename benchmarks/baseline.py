"""FAST as published: SciPy's DCT and the `tokenizers` package, chunk by chunk, through strings.

It is the tests' oracle and the benchmarks' peer, so it keeps the published silent clamping and zeroing.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.fft import dct, idct
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


@dataclass
class PublishedFast:
    bpe: Tokenizer
    scale: float
    min_token: int

    @classmethod
    def load(cls, folder):
        config = json.loads((Path(folder) / "processor_config.json").read_text())
        return cls(Tokenizer.from_file(str(Path(folder) / "tokenizer.json")), config["scale"], config["min_token"])

    @classmethod
    def fit(cls, chunks, scale=10, vocab_size=1024):
        rounded = np.around(dct(chunks, axis=1, norm="ortho") * scale).astype(int).reshape(len(chunks), -1)
        lowest, span = int(rounded.min()), int(np.ptp(rounded))
        if span > vocab_size:
            raise ValueError(f"{span} symbols do not fit a vocabulary of {vocab_size}")
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            show_progress=False,
            initial_alphabet=[chr(i) for i in range(span + 1)],
            max_token_length=10000,
        )
        bpe.train_from_iterator(("".join(map(chr, row - lowest)) for row in rounded), trainer)
        return cls(bpe, scale, lowest)

    def encode(self, chunks):
        rounded = np.around(dct(chunks, axis=1, norm="ortho") * self.scale)
        symbols = (np.maximum(chunk.ravel() - self.min_token, 0).astype(int) for chunk in rounded)
        return [self.bpe.encode("".join(map(chr, row))).ids for row in symbols]

    def decode(self, rows, horizon, dims):
        chunks = []
        for ids in rows:
            values = np.array(list(map(ord, self.bpe.decode(ids)))) + self.min_token
            values = values if values.size == horizon * dims else np.zeros(horizon * dims)
            chunks.append(idct(values.reshape(horizon, dims) / self.scale, axis=0, norm="ortho"))
        return np.stack(chunks)
