"""Run a policy's network in PyTorch."""

from contextlib import nullcontext
from typing import Self

import torch

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.base.storage import Tree
from kinelex.models.blueprint import Blueprint
from kinelex.models.network import Network
from kinelex.models.observation import Observation
from kinelex.tokenizers import Tokenizer


class TorchBackend:
    def __init__(self, network: Network) -> None:
        self.network = network.eval()

    @property
    def device(self) -> torch.device:
        return next(self.network.backbone.parameters()).device

    @classmethod
    def restore(cls, weights: Tree, blueprint: Blueprint, tokenizer: Tokenizer | None, device: str | None) -> Self:
        with torch.random.fork_rng(devices=[]):
            network = Network(blueprint, tokenizer)
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        try:
            return cls(network.to(device or ("cuda" if torch.cuda.is_available() else "cpu")))
        except (RuntimeError, AssertionError) as error:
            raise KinelexError(f"Cannot use the device {device!r} ({str(error)[:100]}). Try cpu.") from error

    def sample(self, observation: Observation[Array], noise: Array) -> Array:
        device = self.device
        with (
            torch.inference_mode(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if device.type == "cuda" else nullcontext(),
        ):
            context = self.network.perceive(observation.map(lambda values: torch.as_tensor(values, device=device)))
            return self.network.head.sample(context, torch.as_tensor(noise, device=device)).cpu().numpy()

    def tune_threads(self) -> None:
        if not self.network.head.blueprint.pretrained:  # a small network's threads would only wait for each other
            torch.set_num_threads(1)

    def state(self) -> Tree:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
