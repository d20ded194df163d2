"""Run an exported policy in ONNX Runtime, without PyTorch."""

import numpy as np
import onnxruntime

from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.models.blueprint import Blueprint
from kinelex.models.observation import Observation
from kinelex.policy.migrations import packed_inputs
from kinelex.tokenizers import Tokenizer


def graph_inputs(observation: Observation[Array]) -> dict[str, Array]:
    """An observation's arrays, by the names that a graph gives them."""
    return observation.numbers() | {f"camera_{i}": pictures for i, pictures in enumerate(observation.images)}


class OnnxBackend:
    """The graph `main` gives the chunk; or, for a softmax head, the cache that the graph `step` then advances."""

    def __init__(self, graphs: Tree, blueprint: Blueprint, tokenizer: Tokenizer | None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 0 if blueprint.pretrained else 1  # a small network is fastest on one thread
        self.graphs, self.tokenizer, self.temperature = graphs, tokenizer, blueprint.temperature
        self._sessions = {
            name: onnxruntime.InferenceSession(graph.tobytes(), options, ["CPUExecutionProvider"])
            for name, graph in graphs.items()
        }
        self._inputs = {
            name: [entry.name for entry in session.get_inputs()] for name, session in self._sessions.items()
        }

    def _run(self, graph: str, **inputs: Array) -> list[Array]:
        outputs: list[Array] = self._sessions[graph].run(None, {name: inputs[name] for name in self._inputs[graph]})
        return outputs

    def sample(self, observation: Observation[Array], noise: Array) -> Array:
        inputs = packed_inputs(observation) if "vector" in self._inputs["main"] else graph_inputs(observation)
        (output,) = self._run("main", noise=noise, **inputs)
        if "step" not in self._sessions or self.tokenizer is None:
            return output

        def logits(previous: Array, position: int) -> Array:
            nonlocal output
            scores, output = self._run("step", cache=output, previous=previous, position=np.array(position, np.int64))
            return scores

        return self.tokenizer.sample(logits, noise, self.temperature)

    def tune_threads(self) -> None:
        """Each session has its own, set when it was made."""

    def state(self) -> Tree:
        return self.graphs
