"""From a dataset and settings to a trained and scored policy."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory

import numpy as np
import torch
from accelerate import Accelerator

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, require_count, warn
from kinelex.base.files import exclusive, reporting_failed_writes, require_writable
from kinelex.base.storage import PathLike, fingerprint
from kinelex.data import Dataset
from kinelex.data.mixture import Mixture
from kinelex.models.recipes import RECIPES, Recipe
from kinelex.models.vision import FrozenVision, SmallVision
from kinelex.policy import Policy, load_policy
from kinelex.policy.facts import Split
from kinelex.policy.store import save_policy
from kinelex.policy.torch_backend import TorchBackend
from kinelex.runtime.offline import MOMENTS, score_policy
from kinelex.training import loop
from kinelex.training.batches import Batches
from kinelex.training.build import Untrained, build_policies
from kinelex.training.cache import PictureCache
from kinelex.training.finetune import continue_policy
from kinelex.training.identity import identify
from kinelex.training.loop import CHECKPOINT, Loop, autocast, start_accelerator
from kinelex.training.settings import Settings
from kinelex.training.split import choose_held_out

BATCH_TOKENS = 1024
BATCH_PICTURES = {"small": 128, "frozen": 256, "tuned": 16}
CALIBRATION_FRAMES = 1000
LEAST_MOMENTS = 10
CACHE = ".pictures"


def train_policies(
    source: Callable[[], Dataset | Mixture],
    settings: Settings,
    folder: PathLike | None,
    *,
    show_progress: bool,
) -> list[Policy]:
    """Train one network, and give a policy for each robot. With a `folder` they are saved, and a killed run resumes.

    Args:
        source: Gives the data. Like decoding, it is on the clock.
    """
    began = loop.clock()
    out = None if folder is None else Path(folder)
    if out is not None:
        require_writable(out)
    accelerator = start_accelerator()
    data = source()
    datasets = data.datasets if isinstance(data, Mixture) else {".": data}
    untrained, shares = _build(data, settings)
    own = out if accelerator.is_main_process else None
    with ExitStack() as stack:
        if own is not None:
            stack.enter_context(exclusive(own / "run"))
            for draft in own.glob(".*.draft.safetensors"):  # left by a kill
                draft.unlink()
        scratch = own / CACHE if own else Path(stack.enter_context(TemporaryDirectory()))
        run = _Job(accelerator, untrained, settings, out, show_progress and accelerator.is_main_process)
        run.optimize(shares, scratch, began)
        for policy, (name, dataset) in zip(untrained.policies, datasets.items(), strict=True):
            if accelerator.is_main_process and settings.hold_out:
                _score(policy, dataset, show_progress)
            if own is not None:
                save_policy(policy, own / name)
        if own is not None:
            CHECKPOINT.path(own).unlink(missing_ok=True)
            rmtree(scratch, ignore_errors=True)
    return untrained.policies


def _build(data: Dataset | Mixture, settings: Settings) -> tuple[Untrained, list[float]]:
    """The policies, fitted to the training episodes alone; and each robot's share of the examples."""
    mixture = data if isinstance(data, Mixture) else Mixture({"robot": data})
    saved = None if settings.init is None else load_policy(settings.init, device="cpu")
    earlier = None if saved is None else saved.facts.split
    splits = []
    for dataset in mixture.datasets.values():
        share = 0 if settings.tokens else settings.hold_out  # stored ids are those of every episode
        unseen = range(len(dataset.episode_ends)) if earlier is None else earlier.unseen(dataset)
        splits.append(Split.of(dataset, choose_held_out(dataset, share, unseen), earlier))
    if saved is None:
        untrained = build_policies(data, settings, [split.held_out for split in splits])
    elif isinstance(data, Mixture):
        raise KinelexError("A mixture cannot start from a saved policy. Leave init out.")
    else:
        untrained = continue_policy(saved, data, settings, splits[0].held_out)
    for policy, split in zip(untrained.policies, splits, strict=True):
        policy.facts.split = split
    return untrained, mixture.shares.tolist()


@dataclass(frozen=True)
class _Job:
    accelerator: Accelerator
    untrained: Untrained
    settings: Settings
    out: Path | None
    show: bool

    def optimize(self, shares: list[float], scratch: Path, began: float) -> None:
        """Cache the pictures in `scratch`, run the loop, and leave the network ready to act."""
        policies, network, robots = self.untrained
        accelerator, settings = self.accelerator, self.settings
        recipe = RECIPES.get(policies[0].blueprint.recipe, Recipe(""))
        network.to(accelerator.device)
        identity = identify(settings, robots, shares, network)
        network.backbone.adapt()
        trainer = Loop(accelerator, network, settings, recipe, self.out, identity)
        caches = [] if network.vision is None else self._caches(scratch, identity)
        size = settings.batch_size or _batch_size(recipe, policies)
        if isinstance(network.vision, SmallVision):  # it normalises over each process's rows
            require_count(size, "With cameras, batch_size", 2 * accelerator.num_processes)
        batches = Batches(
            robots=robots,
            shares=shares,
            caches=caches,
            encoded=isinstance(network.vision, FrozenVision),
            size=size + -size % accelerator.num_processes,
            seed=settings.seed,
            process=accelerator.process_index,
            processes=accelerator.num_processes,
        )
        run = trainer.run(batches, spent=loop.clock() - began, show=self.show)
        network.backbone.merge()
        network.eval()
        for policy in policies:
            policy.facts.training = run
            if policy.tokenizer is not policies[0].tokenizer:  # the same weights, with this robot's own binding
                weights, device = policy.backend.state(), str(accelerator.device)
                policy.backend = TorchBackend.restore(weights, policy.blueprint, policy.tokenizer, device)

    def _caches(self, scratch: Path, identity: dict[str, str]) -> list[PictureCache]:
        """A filled cache for each robot. What another run left in `scratch` is deleted."""
        vision, robots = self.untrained.network.vision, self.untrained.robots
        paths = [scratch / f"{fingerprint(dict(identity))[:16]}-{i}" for i in range(len(robots))]
        with reporting_failed_writes(scratch):
            scratch.mkdir(exist_ok=True)
            for stale in set(scratch.iterdir()) - set(paths):
                stale.unlink()
        encode = partial(self._features, vision) if isinstance(vision, FrozenVision) else np.asarray
        caches = [PictureCache(examples, path, encode) for examples, path in zip(robots, paths, strict=True)]
        for cache in caches:
            cache.fill(self.show)
        if isinstance(vision, FrozenVision) and self.settings.init is None:
            most = CALIBRATION_FRAMES // len(caches) + 1
            samples = [cache.read(cache.frames[spread_indices(len(cache.frames), most), None]) for cache in caches]
            vision.calibrate([torch.from_numpy(np.concatenate(camera)) for camera in zip(*samples, strict=True)])
        return caches

    def _features(self, vision: FrozenVision, pictures: Array) -> Array:
        device = self.accelerator.device
        with torch.no_grad(), autocast(device):
            return vision.encode(torch.as_tensor(pictures, device=device)[:, None])[:, 0].half().cpu().numpy()


def _score(policy: Policy, data: Dataset, show: bool) -> None:
    """Score on the held-out episodes, or for want of any on the others. A short run gets a short look."""
    facts = policy.facts
    steps = 0 if facts.training is None else facts.training.steps
    moments = min(MOMENTS, max(LEAST_MOMENTS, steps // 10))
    try:
        policy.score = score_policy(policy, data, moments=moments, show_progress=show)
    except KinelexError as error:
        warn(str(error))
        return
    if policy.score.held_out:
        facts.energy_ratio = policy.score.energy_ratio
        facts.error_ratio = policy.score.error_ratio


def _batch_size(recipe: Recipe, policies: list[Policy]) -> int:
    sight = policies[0].blueprint.sight
    tokens = max(1, *(policy.facts.tokens for policy in policies))
    size = min(recipe.batch_size, int(BATCH_TOKENS / tokens))
    return max(8, size if sight is None else min(size, BATCH_PICTURES[sight.encoder]))
