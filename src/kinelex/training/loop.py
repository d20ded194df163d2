"""The training loop: a budget of time or steps, averaged weights, and a checkpoint to resume from."""

import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel

from kinelex.base.errors import KinelexError, listing
from kinelex.base.progress import progress
from kinelex.base.storage import Format, Tree
from kinelex.models.network import Network
from kinelex.models.recipes import Recipe
from kinelex.models.vision import SmallVision
from kinelex.policy.facts import Run
from kinelex.training.batches import Batches, Step
from kinelex.training.logs import scalar_log
from kinelex.training.muon import Muon, matrices
from kinelex.training.settings import Settings

CHECKPOINT = Format("checkpoint")
CHECKPOINT_SECONDS = 15
AVERAGE_EVERY, LOG_EVERY = 10, 50
WARM_UP = 0.02
WEIGHT_DECAY = 0.01
BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
PRETRAINED_RATE = 0.05
"""A pretrained encoder that is fine-tuned learns at this share of the rate."""

clock = time.monotonic
"""What budgets are measured on, in seconds."""


@dataclass
class Progress:
    """How far a run has come. Times are in seconds."""

    step: int = 0
    seconds: float = 0.0
    allowed: float | None = None
    waited: float = 0.0
    """For batches."""
    loss: float = 0.0
    """A running mean."""


def start_accelerator() -> Accelerator:
    # An action expert reads only keys and values, so the rest of the language model's last layer gets no gradient.
    unused = DistributedDataParallelKwargs(find_unused_parameters=True)
    return Accelerator(kwargs_handlers=[unused])


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16 where the processor has instructions for it."""
    native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device.type == "cuda"
        else device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


class Loop:
    """Optimises a network. It takes up the checkpoint in `folder`, and refuses one with another `fingerprint`.

    Args:
        fingerprint: A digest of each thing that decides the result.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        network: Network,
        settings: Settings,
        recipe: Recipe,
        folder: Path | None,
        fingerprint: dict[str, str],
    ) -> None:
        self.accelerator = accelerator
        self.network = network
        self.settings = settings
        self.learning_rate = settings.learning_rate or recipe.learning_rate
        self.folder = folder
        self.fingerprint = fingerprint
        self.progress = Progress()
        trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self._weights = nn.ParameterList(trained.values())
        self._average = AveragedModel(self._weights, multi_avg_fn=_recent_average)
        # Muon's step costs several of an MLP's, so it pays only beside a costlier network.
        by_muon = recipe.muon if network.vision is None else isinstance(network.vision, SmallVision)
        orthogonal = matrices(network) if by_muon else []
        pretrained = [] if network.vision is None else list(network.vision.pretrained_weights())
        apart = {*orthogonal, *pretrained}
        groups = [
            {"params": [weight for weight in trained.values() if weight not in apart], "share": 1.0},
            {"params": [weight for weight in pretrained if weight.requires_grad], "share": PRETRAINED_RATE},
        ]
        self._adam = torch.optim.AdamW(
            groups, self.learning_rate, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )
        self._muon = Muon(orthogonal, WEIGHT_DECAY)
        self._resume()

    def run(self, batches: Batches, *, spent: float, show: bool) -> Run:
        """Train, and leave the averaged weights in the network.

        Args:
            spent: The seconds of the budget that are gone already. At least half of it is left for this.
        """
        accelerator, state = self.accelerator, self.progress
        if not state.step and math.isfinite(self.settings.seconds):
            state.allowed = max(self.settings.seconds - spent, self.settings.seconds / 2)
        model = accelerator.prepare(self.network.train())
        steps = batches.load(state.step, accelerator.device)
        began, saved = clock() - state.seconds, state.seconds
        folder = self.folder if accelerator.is_main_process else None
        with (
            progress(f"Training {self.network.head.blueprint.recipe}", show) as report,
            scalar_log(folder) as log,
            # After each small product, NumPy's idle threads would spin on the cores that PyTorch needs.
            ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1),
        ):
            while (done := self._share_done()) < 1:
                rate = self.learning_rate * min(done / WARM_UP + 0.01, 1) * (1 - done)
                asked = clock()
                batch = next(steps)
                state.waited += clock() - asked
                loss = self._advance(model, batch, rate)
                state.loss += (loss - state.loss) * (0.05 if state.step > 1 else 1)
                state.seconds = clock() - began
                if state.step % LOG_EVERY == 1:
                    log(state.step, {"loss": state.loss, "learning_rate": rate})
                report(done, f"step {state.step:,}, loss {state.loss:.4g}")
                if folder is not None and state.seconds - saved > CHECKPOINT_SECONDS:
                    CHECKPOINT.save(folder, self._state(), keep_previous=False)
                    saved = state.seconds
        self._average.update_parameters(self._weights)
        self._weights.load_state_dict(self._average.module.state_dict())
        return Run(
            loss=state.loss,
            steps=state.step,
            seconds=state.seconds,
            seed=self.settings.seed,
            batch_size=batches.size,
            waiting_share=state.waited / max(state.seconds, 1e-9),
        )

    def _share_done(self) -> float:
        state = self.progress
        done = max(state.step / (self.settings.steps or math.inf), state.seconds / (state.allowed or math.inf))
        if self.accelerator.num_processes > 1:  # one clock decides for all
            return float(broadcast(torch.tensor(done, dtype=torch.float64, device=self.accelerator.device)))
        return done

    def _advance(self, model: nn.Module, batch: Step, rate: float) -> float:
        """One step. Its randomness hangs only on the seed and the step, so a resumed run goes on as it would have."""
        device, state = self.accelerator.device, self.progress
        seed = int(np.random.SeedSequence([self.settings.seed, state.step]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed + self.accelerator.process_index)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed + self.accelerator.process_index)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["share"]
        self._weights.zero_grad()
        # On a CPU, fused attention is several times slower to differentiate at these lengths.
        with autocast(device), sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext():
            loss: Tensor = model(*batch)
        self.accelerator.backward(loss)
        norm = nn.utils.clip_grad_norm_(self._weights.parameters(), 1.0, foreach=True)
        if not loss.item() < 1e6 or not math.isfinite(norm):
            raise KinelexError(
                f"The loss diverged at step {state.step} ({loss.item():.3g}). Lower --learning-rate from "
                f"{self.learning_rate:g}. What was saved before is untouched."
            )
        self._adam.step()
        with autocast(device):
            self._muon.step(rate)
        state.step += 1
        if state.step % AVERAGE_EVERY == 0:
            self._average.update_parameters(self._weights)
        return float(loss.item())

    def _saved_tensors(self) -> dict[str, Tensor]:
        """The trained weights, their average, Muon's momenta, and the running statistics of normalising layers."""
        norms = {name: buffer for name, buffer in self.network.named_buffers() if name.endswith(BATCH_STATISTICS)}
        return self._weights.state_dict() | self._average.state_dict() | self._muon.momenta | norms

    def _state(self) -> Tree:
        """Plain arrays: Accelerate's own checkpoints are pickles."""
        moments = self._adam.state_dict()["state"]
        return {
            "fingerprint": self.fingerprint,
            "progress": vars(self.progress),
            "tensors": _arrays(self._saved_tensors()),
            "optimizer": {str(i): _arrays(entry) for i, entry in moments.items()},
        }

    def _resume(self) -> None:
        if self.folder is None or not CHECKPOINT.path(self.folder).exists():
            return
        state = CHECKPOINT.load(self.folder)
        theirs = state["fingerprint"] if isinstance(state["fingerprint"], dict) else {}
        if changed := [name for name, digest in self.fingerprint.items() if theirs.get(name) != digest]:
            raise KinelexError(
                f"{CHECKPOINT.path(self.folder)} is an unfinished run with other {listing(changed)}. Repeat its "
                "command to resume it, delete that file, or choose another --out."
            )
        self.progress = Progress(**state["progress"])
        for name, tensor in self._saved_tensors().items():
            tensor.copy_(torch.from_numpy(state["tensors"][name]))
        moments = {
            int(i): {name: torch.from_numpy(value) for name, value in entry.items()}
            for i, entry in state["optimizer"].items()
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})


def _recent_average(average: Any, weights: Any, count: Tensor | int) -> None:
    """Average over about the last twentieth of the steps so far."""
    with torch.no_grad():
        torch._foreach_lerp_(average, weights, min(1.0, 20 / (int(count) + 1)))


def _arrays(tensors: Mapping[str, Tensor]) -> Tree:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
