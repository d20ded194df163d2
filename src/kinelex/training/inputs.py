"""What a policy reads: by default, everything in the data that could change its action."""

from typing import NamedTuple

import numpy as np

from kinelex.base.errors import KinelexError, listing, lookup, warn
from kinelex.data import Dataset
from kinelex.guard.camera import CameraCheck


class ChosenInputs(NamedTuple):
    state_names: list[str]
    """Empty if it reads no state."""
    cameras: dict[str, CameraCheck]
    prompts: list[str] | None
    """The prompts that it knows; empty if it reads any text; `None` if it reads none."""


def choose_inputs(data: Dataset, wanted: str | None, reads_text: bool, image_size: int) -> ChosenInputs:
    """`wanted` names the inputs, with commas. A model that `reads_text` always takes a prompt and a camera."""
    tasks = sorted(data.distinct_tasks)
    names = _default_names(data, len(tasks)) if wanted is None else [name.strip() for name in wanted.split(",")]
    choices = {"state": [], "prompt": [], "images": list(data.cameras)} | {camera: [camera] for camera in data.cameras}
    if wanted is None:
        choices["images"] = [camera for camera in data.cameras if camera not in data.absent_cameras]
    asked = dict.fromkeys(camera for name in names for camera in lookup("input", name, choices))
    cameras = {camera: CameraCheck.fit(data, camera, image_size) for camera in asked}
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
    state_names = data.state_names if "state" in names else []
    if reads_text or "prompt" in names:
        _require_labels(data, len(tasks))
        return ChosenInputs(state_names, cameras, [] if reads_text else tasks)
    if len(tasks) > 1:
        warn(f"{data.name} has {len(tasks)} different prompts, but the inputs {wanted!r} leave the prompt out.")
    return ChosenInputs(state_names, cameras, None)


def _default_names(data: Dataset, prompts: int) -> list[str]:
    names = ["images"]
    if data.states is not None or not data.cameras:
        names.append("state")
    if prompts > 1:
        names.append("prompt")
    return names


def _working(cameras: dict[str, CameraCheck]) -> dict[str, CameraCheck]:
    """Without the placeholders that some datasets keep for a missing camera."""
    if blank := [name for name, check in cameras.items() if not check.thumbnails.any()]:
        warn(f"{listing(blank)} show nothing in any sampled frame, and are not read.")
    return {name: check for name, check in cameras.items() if name not in blank}


def _require_labels(data: Dataset, prompts: int) -> None:
    if unlabelled := np.unique(data.episode_of(np.flatnonzero(~data.frame_tasks.astype(bool)))).tolist():
        raise KinelexError(
            f"This needs a prompt ({data.name} has {prompts} different ones), but these episodes have no task text: "
            f"{listing(unlabelled)}. Add it, or leave them out with --episodes. If the prompt does not matter, use "
            "a small recipe with --inputs state."
        )
