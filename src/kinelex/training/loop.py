"""The training loop: a budget of time or steps, averaged weights, and a checkpoint to resume from."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kinelex.base.errors import KinelexError, listing
from kinelex.base.progress import progress
from kinelex.base.storage import Format, Tree
from kinelex.training.logs import scalar_log
from kinelex.training.settings import Settings

CHECKPOINT = Format("checkpoint")
CHECKPOINT_SECONDS = 15
AVERAGE_EVERY, LOG_EVERY = 10, 50
WARM_UP = 0.02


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


@dataclass
class Loop:
    """`loss` draws a batch from the generator that it is given, and runs the model that it is given on it."""

    accelerator: Accelerator
    network: nn.Module
    loss: Callable[[nn.Module, np.random.Generator], Tensor]
    settings: Settings
    learning_rate: float
    folder: Path | None
    fingerprint: dict[str, str]
    """A digest of each thing that decides the result, to tell this run's checkpoint from another's."""
    step: int = 0
    seconds: float = 0.0
    recent_loss: float = math.nan

    def run(self, show: bool) -> float:
        """Train, leave the averaged weights in the network, and return the recent loss."""
        accelerator, settings = self.accelerator, self.settings
        self._weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self._average = [weight.detach().clone() for weight in self._weights]
        self._optimizer = torch.optim.AdamW(
            self._weights, self.learning_rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True
        )
        self._resume()
        model = accelerator.prepare(self.network.train())
        began, saved = time.monotonic() - self.seconds, self.seconds
        folder = self.folder if accelerator.is_main_process else None
        with (
            progress(f"Training {settings.recipe}", show and accelerator.is_main_process) as report,
            scalar_log(folder) as log,
        ):
            while (done := self._share_done()) < 1:
                rate = self.learning_rate * min(done / WARM_UP + 0.01, 1) * (1 - done)
                loss, recent = self._advance(model, rate), self.recent_loss
                self.recent_loss = loss if math.isnan(recent) else recent + 0.05 * (loss - recent)
                self.seconds = time.monotonic() - began
                if self.step % LOG_EVERY == 1:
                    log(self.step, {"loss": self.recent_loss, "learning_rate": rate})
                report(done, f"step {self.step:,}, loss {self.recent_loss:.4g}")
                if folder is not None and self.seconds - saved > CHECKPOINT_SECONDS:
                    CHECKPOINT.save(folder, self._state(), keep_previous=False)
                    saved = self.seconds
        self._blend()
        with torch.no_grad():
            torch._foreach_copy_(self._weights, self._average)  # type: ignore[arg-type]
        return self.recent_loss

    def _share_done(self) -> float:
        done = max(self.step / (self.settings.steps or math.inf), self.seconds / self.settings.seconds)
        if self.accelerator.num_processes > 1:  # one clock decides for all
            return float(broadcast(torch.tensor(done, dtype=torch.float64, device=self.accelerator.device)))
        return done

    def _advance(self, model: nn.Module, rate: float) -> float:
        """One step. Its randomness hangs only on the seed and the step, so a resumed run goes on as it would have."""
        rng, device = np.random.default_rng([self.settings.seed, self.step]), self.accelerator.device
        seed = int(rng.integers(1 << 62)) + self.accelerator.process_index
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.zero_grad()
        # On a CPU, fused attention is several times slower to differentiate at these lengths.
        with autocast(device), sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext():
            loss = self.loss(model, rng)
        self.accelerator.backward(loss)
        norm = nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        if not loss.item() < 1e6 or not math.isfinite(norm):
            raise KinelexError(
                f"The loss diverged at step {self.step} ({loss.item():.3g}). Lower --learning-rate from "
                f"{self.learning_rate:g}. What was saved before is untouched."
            )
        self._optimizer.step()
        self.step += 1
        if self.step % AVERAGE_EVERY == 0:
            self._blend()
        return float(loss.item())

    def _blend(self) -> None:
        """Average over about the last twentieth of the steps so far."""
        with torch.no_grad():
            torch._foreach_lerp_(self._average, self._weights, min(1.0, 20 * AVERAGE_EVERY / max(self.step, 1)))  # type: ignore[arg-type]

    def _state(self) -> Tree:
        moments = self._optimizer.state_dict()["state"]
        return {
            "fingerprint": self.fingerprint,
            "step": self.step,
            "seconds": self.seconds,
            "recent_loss": self.recent_loss,
            "weights": {
                str(i): np.stack([w.detach().cpu(), a.cpu()])
                for i, (w, a) in enumerate(zip(self._weights, self._average, strict=True))
            },
            "optimizer": {
                str(i): {name: value.cpu().numpy() for name, value in entry.items()} for i, entry in moments.items()
            },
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
        self.step, self.seconds, self.recent_loss = state["step"], state["seconds"], state["recent_loss"]
        for i, pair in enumerate(zip(self._weights, self._average, strict=True)):
            for tensor, saved in zip(pair, state["weights"][str(i)], strict=True):
                tensor.data.copy_(torch.from_numpy(saved))
        moments = {
            int(i): {name: torch.from_numpy(value) for name, value in entry.items()}
            for i, entry in state["optimizer"].items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
