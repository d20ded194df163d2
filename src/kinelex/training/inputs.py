"""What a policy reads: by default, everything in the data that could change its action."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np

from kinelex.base.errors import KinelexError, listing, lookup, warn
from kinelex.data import Dataset
from kinelex.guard.camera import CameraCheck
from kinelex.models.recipes import Recipe
from kinelex.models.vision import GRID
from kinelex.policy.pipeline import History
from kinelex.training.settings import Settings

HISTORY_SECONDS = 0.1


class Encoder(NamedTuple):
    """What the image encoder asks of its pictures."""

    kind: Literal["small", "frozen", "tuned"] = "small"
    cell: int = 8
    """Each side of a picture is a multiple of this many pixels."""
    channels: int = 0

    @classmethod
    def of(cls, description: dict[str, Any], tuned: bool) -> Self:
        """For a pretrained model."""
        return cls("tuned" if tuned else "frozen", description["config"].get("patch_size", 8), description["channels"])

    def size_for(self, recorded: tuple[int, ...], side: int) -> tuple[int, int]:
        """The height and width with the recorded shape and about `side` squared pixels."""
        scale = side / np.sqrt(recorded[0] * recorded[1])
        if self.kind == "small":  # only a pretrained model gains from a picture that is enlarged
            scale = min(scale, 1)
        height, width = (self.cell * max(2, round(scale * length / self.cell)) for length in recorded[:2])
        return height, width


class ChosenInputs(NamedTuple):
    state_names: list[str]
    """Empty if it reads no state."""
    cameras: dict[str, CameraCheck]
    prompts: list[str] | None
    """The prompts that it knows; empty if it reads any text; `None` if it reads none."""
    history: History
    encoder: Encoder

    @property
    def sizes(self) -> dict[str, tuple[int, int]]:
        """The height and width at which each camera is read."""
        return {name: check.example.shape[:2] for name, check in self.cameras.items()}

    @property
    def frame_bytes(self) -> int:
        """What the cache keeps of one frame: its pictures, or their features in half precision."""
        if self.encoder.kind == "frozen":
            return len(self.cameras) * self.encoder.channels * GRID**2 * 2
        return sum(check.example.nbytes for check in self.cameras.values())


def choose_inputs(
    data: Dataset, settings: Settings, recipe: Recipe, encoder: Encoder, like: ChosenInputs | None = None
) -> ChosenInputs:
    """A recipe that reads text always takes a prompt and a camera. In a mixture, all robots read `like` the first."""
    wanted, reads_text = settings.inputs, recipe.reader is not None
    tasks = sorted(data.distinct_tasks)
    names = _names(data, wanted)
    choices = {"state": [], "prompt": [], "images": list(data.cameras)} | {camera: [camera] for camera in data.cameras}
    if wanted is None:
        choices["images"] = [camera for camera in data.cameras if camera not in data.absent_cameras]
    asked = dict.fromkeys(camera for name in names for camera in lookup("input", name, choices))
    recorded = {camera: next(iter(data.cameras[camera](np.zeros(1, np.int64)))).shape for camera in asked}
    cameras = {
        c: CameraCheck.fit(data, c, encoder.size_for(shape, settings.image_size)) for c, shape in recorded.items()
    }
    if wanted is None:
        cameras = _working(cameras)
        if data.absent_cameras:
            warn(f"The pictures of {listing(data.absent_cameras)} cannot all be read, so the policy does without.")
    if "state" in names and data.states is None:
        raise KinelexError(f"{data.name} has no state. Name its column with --state, or train with --inputs images.")
    if not cameras and (reads_text or (wanted is not None and "images" in names)):
        absent = f" (the videos of {listing(data.absent_cameras)} are absent)" if data.absent_cameras else ""
        raise KinelexError(
            f"This needs a camera, but none is among the inputs; {data.name} has: {listing(data.cameras)}{absent}."
        )
    if "state" not in names and not cameras:
        raise KinelexError(f"The inputs {','.join(names)!r} hold neither the state nor a working camera. Add one.")
    if like is not None:
        cameras = _resized_like(data, cameras, like)
    prompts: list[str] | None = None
    if reads_prompt(data, settings, recipe):
        prompts = [] if reads_text else tasks
    elif len(tasks) > 1:
        warn(f"{data.name} has {len(tasks)} different prompts, but the inputs {wanted!r} leave the prompt out.")
    state_names = data.state_names if "state" in names else []
    history = _history(data, settings, recipe, bool(state_names), bool(cameras))
    if like is not None:
        history = like.history._replace(stride=history.stride)
    return ChosenInputs(state_names, cameras, prompts, history, encoder)


def _history(data: Dataset, settings: Settings, recipe: Recipe, reads_state: bool, reads_cameras: bool) -> History:
    images = reads_cameras and (settings.image_history or recipe.image_history)
    steps = max(recipe.history, int(images)) if settings.history is None else settings.history
    if not steps or not (reads_state or images):
        return History()
    return History(steps, max(1, round(HISTORY_SECONDS * data.rate())), images)


def _resized_like(data: Dataset, cameras: dict[str, CameraCheck], like: ChosenInputs) -> dict[str, CameraCheck]:
    if len(cameras) != len(like.cameras):
        raise KinelexError(
            f"The robots of a mixture must read equally many cameras, not {len(like.cameras)} and {len(cameras)}. "
            "Choose them with inputs=."
        )
    return {name: CameraCheck.fit(data, name, size) for name, size in zip(cameras, like.sizes.values(), strict=True)}


def reads_prompt(data: Dataset, settings: Settings, recipe: Recipe) -> bool:
    return recipe.reader is not None or "prompt" in _names(data, settings.inputs)


def _names(data: Dataset, wanted: str | None) -> list[str]:
    if wanted is not None:
        return [name.strip() for name in wanted.split(",")]
    names = ["images"]
    if data.states is not None or not data.cameras:
        names.append("state")
    if len(data.distinct_tasks) > 1:
        names.append("prompt")
    return names


def _working(cameras: dict[str, CameraCheck]) -> dict[str, CameraCheck]:
    """Without the placeholders that some datasets keep for a missing camera."""
    if blank := [name for name, check in cameras.items() if not check.thumbnails.any()]:
        warn(f"{listing(blank)} show nothing in any sampled frame, and are not read.")
    return {name: check for name, check in cameras.items() if name not in blank}


def require_labels(data: Dataset) -> None:
    """Refuse data in which some frame has no task text."""
    prompts = len(data.distinct_tasks)
    if unlabelled := np.unique(data.episode_of(np.flatnonzero(~data.frame_tasks.astype(bool)))).tolist():
        raise KinelexError(
            f"This needs a prompt ({data.name} has {prompts} different ones), but these episodes have no task text: "
            f"{listing(unlabelled)}. Add it, or leave them out with --episodes. If the prompt does not matter, use "
            "a small recipe with --inputs state."
        )
