"""Export a small-backbone policy to ONNX."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.base.storage import PathLike
from kinelex.models.backbones.small import SmallBackbone
from kinelex.models.heads import TokenHead
from kinelex.policy.onnx_backend import OnnxBackend
from kinelex.policy.policy import Policy
from kinelex.policy.store import EXPORT, POLICY, answers, require_same, save_policy
from kinelex.policy.torch_backend import TorchBackend


class _Call(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def export_policy(policy: Policy, folder: PathLike) -> Policy:
    """Write the ONNX graphs with the whole pipeline, once they give the policy's own actions."""
    if not isinstance(policy.backend, TorchBackend) or not isinstance(policy.backend.network.backbone, SmallBackbone):
        raise KinelexError(
            f"Only PyTorch policies on the small backbone export, not this {policy.blueprint.recipe!r}. "
            "Serve it instead."
        )
    if POLICY.path(folder).exists():
        raise KinelexError(f"{folder} holds a policy, which would load in place of the export. Choose another folder.")
    network, b, size, device = (
        policy.backend.network,
        policy.blueprint,
        policy.pipeline.image_size,
        policy.backend.device,
    )
    head = network.head

    def main(vector: Tensor, noise: Tensor, pictures: Tensor | None = None) -> Any:
        context = network.perceive(vector, pictures)
        return head.decoder.start(context) if isinstance(head, TokenHead) else head.sample(context, noise)

    inputs = {
        "vector": torch.zeros(2, b.features, device=device),
        "noise": torch.zeros(2, b.horizon * b.dims, device=device),
    }
    if b.cameras:
        inputs["pictures"] = torch.zeros(2, b.cameras, size, size, 3, dtype=torch.uint8, device=device)
    graphs = {"main": _graph(_Call(network, main), inputs)}
    if isinstance(head, TokenHead):
        state = {
            "cache": main(**inputs),
            "previous": torch.zeros(2, dtype=torch.int64, device=device),
            "position": torch.tensor(1, device=device),
        }
        graphs["step"] = _graph(_Call(network, head.decoder.step), state)
    exported = Policy(policy.pipeline, b, policy.tokenizer, OnnxBackend(graphs, b, policy.tokenizer), policy.facts)
    noise = np.random.default_rng(1).standard_normal((5, b.horizon, b.dims))
    require_same(exported, noise, answers(policy, noise), "The export")
    save_policy(exported, folder, EXPORT)
    return exported


def _graph(module: nn.Module, inputs: dict[str, Tensor]) -> Array:
    """The serialised graph, for any batch size."""
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if tensor.ndim else None for tensor in inputs.values())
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
