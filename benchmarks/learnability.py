"""How well one standard transformer learns each tokenizer's ids: `python -m benchmarks.learnability [CODE...]`.

It uses a GPU if there is one. Results are kept in out/learnability, and reused.
"""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from cyclopts import App
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import kinelex
from benchmarks.protocol import ARMS, SHARED, arm, print_row, protocol_scaling
from kinelex.analysis.prediction import Misses
from kinelex.base.arrays import spread_indices
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads import Denoiser, FlowHead
from kinelex.models.heads.decoders import AttentionBlock
from kinelex.models.heads.tokens import pad_count_to_multiple
from kinelex.models.layers import Context, mlp
from kinelex.training.loop import autocast

OUT = Path("out/learnability")
WIDTH, LAYERS, STEPS, BATCH, RATE = 96, 2, 1500, 64, 3e-3
POSITIONS = 2048
MOMENTS, DRAWS = 200, 3
RECENT_SECONDS = 0.2
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
app = App()


def examples(name):
    """For training and then held out: the state with its recent change, and the next second less the last action."""
    train, held = arm(name).split()
    scaled, parts = protocol_scaling(train), []
    for data in train, held:
        chunks = data.chunks(data.default_horizon())
        firsts = data.episode_starts[data.episode_of(chunks.starts)]
        later = chunks.starts > firsts
        now = chunks.starts[later]
        before = np.maximum(now - round(RECENT_SECONDS * data.fps), firsts[later])
        inputs = np.hstack([data.states[now], data.states[now] - data.states[before]])
        parts.append((inputs, scaled(np.asarray(chunks[later])) - scaled(data.actions[now - 1, None])))
    mean, deviation = parts[0][0].mean(0), parts[0][0].std(0) + 1e-6
    return [
        (torch.tensor((inputs - mean) / deviation).clamp(-5, 5).float().to(DEVICE), targets.astype(np.float32))
        for inputs, targets in parts
    ]


class Writer(nn.Module):
    """A causal transformer that reads the observation as its first token. Its rows start from the tokenizer's."""

    def __init__(self, inputs, tokenizer):
        super().__init__()
        self.tokenizer = tokenizer
        self.entry = nn.Linear(inputs, WIDTH)
        self.words = nn.Embedding(tokenizer.vocab_size, WIDTH)
        self.places = nn.Parameter(0.3 * torch.randn(tokenizer.length or POSITIONS, WIDTH))
        self.blocks = nn.ModuleList(AttentionBlock(WIDTH) for _ in range(LAYERS))
        self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, tokenizer.vocab_size, bias=False))
        if (rows := tokenizer.embeddings(WIDTH)) is not None:
            self.words.weight.data = torch.tensor(rows)
            self.out[1].weight.data = 0.1 * torch.tensor(rows)
        self.words.weight.data *= 0.3

    def loss(self, inputs, targets, rng):
        ids = torch.tensor(self.tokenizer.encode(targets, rng=rng).ids, device=DEVICE)
        ids = nn.functional.pad(ids, (0, 0 if self.tokenizer.length else -ids.shape[1] % 8), value=-1)
        hidden = torch.cat([self.entry(inputs)[:, None].float(), self.words(ids[:, :-1].clamp(min=0))], 1)
        hidden = hidden + self.places[: ids.shape[1]]
        for block in self.blocks:
            hidden, _ = block(hidden)
        scored = pad_count_to_multiple(ids >= 0)
        return nn.functional.cross_entropy(self.out(hidden[scored]).float(), ids[scored], ignore_index=-1)

    def draw(self, inputs, rng):
        """Plain draws under the grammar."""
        score = self._scorer(inputs)

        def logits(tokens):
            return score(tokens.ids[:, -1:].clip(0).ravel(), tokens.ids.shape[1])

        return self.tokenizer.decode(self.tokenizer.grammar(len(inputs)).sample(logits, rng))

    def steady(self, inputs):
        return self.tokenizer.sample(self._scorer(inputs), np.zeros((len(inputs), 1)), temperature=0)

    def _scorer(self, inputs):
        past = [inputs.new_zeros(len(inputs), 0, 2 * WIDTH)] * LAYERS

        def score(previous, position):
            hidden = self.words(torch.tensor(previous, device=DEVICE)) if position else self.entry(inputs)
            hidden = hidden[:, None] + self.places[min(position, len(self.places) - 1)]
            for i, block in enumerate(self.blocks):
                hidden, entry = block(hidden, past[i])
                past[i] = torch.cat([past[i], entry], 1)
            return self.out(hidden[:, 0]).cpu().numpy()

        return score


class Flow(nn.Module):
    """The `flow` recipe's head, at its default size and with ten steps."""

    def __init__(self, inputs, targets):
        super().__init__()
        _, horizon, dims = targets.shape
        sizes = {"horizon": horizon, "dims": dims, "features": inputs, "width": 256, "depth": 4}
        blueprint = Blueprint(recipe="flow", backbone="small", head="flow", sampling_steps=10, temperature=1, **sizes)
        self.entry, self.head = mlp(inputs, 256, 256), FlowHead(blueprint, Denoiser(blueprint))
        self.normalizer, self.moving = kinelex.Normalizer.fit(targets), np.ptp(targets, axis=(0, 1)) > 0

    def loss(self, inputs, targets, rng):
        chunk = inputs.new_tensor(self.normalizer.apply(targets))
        return self.head.loss(Context(self.entry(inputs)), chunk, torch.tensor(self.moving, device=DEVICE))

    def draw(self, inputs, rng, noise=None):
        chunks = self.head.sample(Context(self.entry(inputs)), noise)
        return self.normalizer.invert(chunks.cpu().numpy()) * self.moving

    def steady(self, inputs):
        return self.draw(inputs, None, inputs.new_zeros(len(inputs), np.prod(self.head.shape)))


def tokenizer_for(code, targets):
    """Fitted in the protocol's units. Those that need no fit get the targets' normaliser, and nothing else."""
    _, horizon, dims = targets.shape
    if code in (unfitted := {"cascade+": "cascade+", "FAST+": SHARED / "compat/fast_plus"}):
        normalizer = kinelex.Normalizer.fit(targets)
        normalizer = kinelex.Normalizer(normalizer.offset, normalizer.scale, np.full(dims, code == "FAST+"))
        return kinelex.load_tokenizer(unfitted[code], horizon=horizon, dims=dims, normalize=normalizer)
    options = kinelex.tokenizers.TOKENIZERS[code].covering(targets)
    return kinelex.fit_tokenizer(code, targets, normalize="none", **options)


def learn(model, inputs, targets, steps, rng):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    for step in range(steps):
        rows = rng.integers(len(inputs), size=BATCH)
        with autocast(DEVICE), sdpa_kernel(SDPBackend.MATH) if DEVICE.type == "cpu" else nullcontext():
            loss = model.loss(inputs[rows], targets[rows], rng)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 50, 1) * (1 - step / steps)
        optimizer.step()


def measure(name, code, steps):
    """The energy ratio, the error ratio, and the tokens in a held-out chunk."""
    (inputs, targets), (held_inputs, held) = examples(name)
    rows, rng = spread_indices(len(held), MOMENTS), np.random.default_rng(0)
    held_inputs, held = held_inputs[rows], held[rows]
    tokenizer = None if code == "flow" else tokenizer_for(code, targets)
    torch.manual_seed(0)
    model = Flow(inputs.shape[1], targets) if tokenizer is None else Writer(inputs.shape[1], tokenizer)
    learn(model.to(DEVICE), inputs, targets, steps, rng)
    with torch.no_grad():
        draws = np.stack([model.draw(held_inputs, rng) for _ in range(DRAWS)], 1)
        steady = model.steady(held_inputs)
    reach = targets.min((0, 1)), targets.max((0, 1))  # so that one absurd draw does not decide a figure
    draws, steady = draws.clip(*reach), steady.clip(*reach)
    misses = Misses(rows, np.ones(held.shape[:2], bool), draws - held[:, None], steady - held, -held)
    tokens = np.nan if tokenizer is None else tokenizer.encode(held).lengths.mean()
    return [*misses.part(slice(held.shape[1] // 2)).ratios(), tokens]


def kept(name, code, steps):
    if not (path := OUT / f"{name}-{code}-{steps}.json").exists():
        OUT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(name, code, steps)))
    return json.loads(path.read_text())


@app.default
def table(*codes: str, steps: int = STEPS, data: tuple[str, ...] = ARMS):
    """CODES are cascade, fast, bins, flow, cascade+ and FAST+. Cells are: energy ratio / error ratio (tokens)."""
    codes = codes or ("cascade", "fast", "flow", "cascade+", "FAST+")

    def cell(energy, error, tokens):
        return f"{energy:.3f} / {error:.2f}" + ("" if np.isnan(tokens) else f" ({tokens:.1f})")

    print_row("Data", *codes, header=True)
    figures = []
    for name in data:
        figures.append([kept(name, code, steps) for code in codes])
        print_row(f"`{name}`", *(cell(*entry) for entry in figures[-1]))
    print_row("Geometric mean", *(cell(*entry) for entry in np.exp(np.log(figures).mean(0))))


if __name__ == "__main__":
    app()
