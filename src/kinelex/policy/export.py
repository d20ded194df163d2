"""Export a policy to ONNX."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.base.storage import PathLike
from kinelex.models.observation import Observation
from kinelex.policy.onnx_backend import OnnxBackend, graph_inputs
from kinelex.policy.policy import Policy
from kinelex.policy.request import checked
from kinelex.policy.store import EXPORT, POLICY, answers, require_same, save_policy
from kinelex.policy.torch_backend import TorchBackend

TRACED_POSITION = 4
"""Tracing takes a length of 0 or 1 for fixed, so a cache is filled this far first."""


class _Call(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def export_policy(policy: Policy, folder: PathLike) -> Policy:
    """Write the ONNX graphs with the whole pipeline, once they give the policy's own actions."""
    if not isinstance(policy.backend, TorchBackend) or not policy.backend.network.backbone.exports:
        raise KinelexError(
            f"Only PyTorch policies without a language model export, not this {policy.blueprint.recipe!r}. "
            "Serve it instead."
        )
    if POLICY.path(folder).exists():
        raise KinelexError(f"{folder} holds a policy, which would load in place of the export. Choose another folder.")
    network, device, b = policy.backend.network, policy.backend.device, policy.blueprint
    first_pass, step = network.head.graphs()
    request = checked(policy.pipeline, policy.example_observation(), np.random.default_rng(0))
    example = policy.observe([request, request])
    arrays = {"noise": np.zeros((2, b.horizon * b.dims), np.float32)} | graph_inputs(example)
    inputs = {name: torch.as_tensor(values, device=device) for name, values in arrays.items() if values.size}

    def main(*tensors: Tensor) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        noise = given["noise"]
        empty = {name: noise.new_zeros(noise.shape[0], *values.shape[1:]) for name, values in example.numbers().items()}
        numbers: dict[str, Any] = {name: given.get(name, nothing) for name, nothing in empty.items()}
        images = [tensor for name, tensor in given.items() if name not in numbers and name != "noise"]
        return first_pass(network.perceive(Observation(**numbers, images=images)), noise)

    graphs = {"main": _graph(_Call(network, main), inputs)}
    if step is not None:
        cache, previous = main(*inputs.values()), torch.zeros(2, dtype=torch.int64, device=device)
        for position in torch.arange(TRACED_POSITION, device=device):
            _, cache = step(cache, previous, position)
        state = {
            "cache": cache.detach(),
            "previous": previous,
            "position": torch.tensor(TRACED_POSITION, device=device),
        }
        graphs["step"] = _graph(_Call(network, step), state)
    exported = Policy(policy.pipeline, b, policy.tokenizer, OnnxBackend(graphs, b, policy.tokenizer), policy.facts)
    noise = np.random.default_rng(1).standard_normal((5, b.horizon, b.dims))
    require_same(exported, noise, answers(policy, noise), "The export")
    save_policy(exported, folder, EXPORT)
    return exported


def _graph(module: nn.Module, inputs: dict[str, Tensor]) -> Array:
    """The serialised graph, for any batch size and any length of cache."""
    free = {name: {0: Dim.DYNAMIC} if tensor.ndim else {} for name, tensor in inputs.items()}
    if "cache" in free:
        free["cache"][1] = Dim.AUTO
    shapes = tuple(axes or None for axes in free.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            dynamic_shapes=(shapes,),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:  # stack traces, with this machine's paths
        del node.metadata_props[:]
    return np.frombuffer(model.SerializeToString(), np.uint8)
