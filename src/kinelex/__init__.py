"""Kinelex: from a robot policy's output to motor commands. Names load on first use, so importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kinelex.base.errors import needs_extra

if TYPE_CHECKING:
    from kinelex.actions import ActionSpace as ActionSpace
    from kinelex.actions import Chunks as Chunks
    from kinelex.actions import Dimension as Dimension
    from kinelex.actions import Normalizer as Normalizer
    from kinelex.actions import PlanarScene as PlanarScene
    from kinelex.actions import load_space as load_space
    from kinelex.analysis.health import inspect as inspect
    from kinelex.base.errors import KinelexError as KinelexError
    from kinelex.data import Dataset as Dataset
    from kinelex.data import load_dataset as load_dataset
    from kinelex.data.load import open_dataset as open_dataset
    from kinelex.data.mixture import Mixture as Mixture
    from kinelex.models.generation import ActionCollator as ActionCollator
    from kinelex.models.generation import ActionConstraint as ActionConstraint
    from kinelex.models.recipes import register_head as register_head
    from kinelex.models.vocabulary import VocabularyMap as VocabularyMap
    from kinelex.policy import Policy as Policy
    from kinelex.policy import load_policy as load_policy
    from kinelex.policy.export import export_policy as export_policy
    from kinelex.runtime.client import RemotePolicy as RemotePolicy
    from kinelex.runtime.executor import Executor as Executor
    from kinelex.runtime.profile import profile as profile
    from kinelex.runtime.robot import run_robot as run_robot
    from kinelex.sim.task import Task as Task
    from kinelex.tokenizers import Tokenizer as Tokenizer
    from kinelex.tokenizers import Tokens as Tokens
    from kinelex.tokenizers import fit_tokenizer as fit_tokenizer
    from kinelex.tokenizers import load_tokenizer as load_tokenizer
    from kinelex.tokenizers import register_tokenizer as register_tokenizer
    from kinelex.tokenizers.processor import ActionProcessor as ActionProcessor
    from kinelex.tokenizers.stored import TokenDataset as TokenDataset
    from kinelex.workflows.compare import compare as compare
    from kinelex.workflows.encode import encode as encode
    from kinelex.workflows.evaluate import evaluate as evaluate
    from kinelex.workflows.examples import ActionExamples as ActionExamples
    from kinelex.workflows.fit import fit as fit
    from kinelex.workflows.mixture import fit_mixture as fit_mixture
    from kinelex.workflows.mixture import train_mixture as train_mixture
    from kinelex.workflows.train import train as train

__version__ = "0.1.0"

_EXPORTS = {
    "actions": ["ActionSpace", "Chunks", "Dimension", "Normalizer", "PlanarScene", "load_space"],
    "analysis.health": ["inspect"],
    "base.errors": ["KinelexError"],
    "data": ["Dataset", "load_dataset"],
    "tokenizers": ["Tokenizer", "Tokens", "fit_tokenizer", "load_tokenizer", "register_tokenizer"],
    "workflows.compare": ["compare"],
    "data.load": ["open_dataset"],
    "data.mixture": ["Mixture"],
    "tokenizers.stored": ["TokenDataset"],
    "workflows.encode": ["encode"],
    "workflows.examples": ["ActionExamples"],
    "workflows.fit": ["fit"],
    "workflows.mixture": ["fit_mixture", "train_mixture"],
    "models.generation": ["ActionCollator", "ActionConstraint"],
    "models.recipes": ["register_head"],
    "models.vocabulary": ["VocabularyMap"],
    "policy": ["Policy", "load_policy"],
    "policy.export": ["export_policy"],
    "runtime.client": ["RemotePolicy"],
    "runtime.executor": ["Executor"],
    "runtime.profile": ["profile"],
    "runtime.robot": ["run_robot"],
    "workflows.evaluate": ["evaluate"],
    "sim.task": ["Task"],
    "tokenizers.processor": ["ActionProcessor"],
    "workflows.train": ["train"],
}
_EXTRAS = {"policy.export": "export", "runtime.client": "serve"}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kinelex' has no attribute {name!r}")
    with needs_extra(_EXTRAS.get(_HOMES[name], "train")):
        return getattr(import_module(f"kinelex.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
