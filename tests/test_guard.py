"""Observations that the training data rules out are refused with their cause. New ones are answered."""

import math

import numpy as np
import pytest
from PIL import Image

import kinelex
from benchmarks import guard as real
from kinelex import ActionSpace, Dataset, Dimension, Executor, KinelexError
from kinelex.base.errors import ObservationError
from tests.conftest import TINY, waves

NAMES = ["pan", "lift", "elbow", "wrist", "roll"]


def fitted(middle, size, **options):
    path = np.add(middle, waves(np.random.default_rng(0), 1201, len(middle)) * size)
    data = Dataset(path[1:], np.arange(60, 1201, 60), 10, path[:-1], state_names=NAMES[: len(middle)], **options)
    return kinelex.train(data, "regression", steps=2, **TINY), data


@pytest.fixture(scope="module")
def degrees():
    return fitted([0, -20, 60, -60, 5], [40, 70, 25, 16, 90])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (np.radians, r"'wrist' \(column 3\), at -1\.\d+, .* range of -76 to -44.*radians where training had degrees"),
        (lambda s: s * [1, 1, 1, 1, 0] + [0, 0, 0, 0, 2048], r"'roll'.* 2048"),
        (lambda s: s[[0, 1, 3, 2, 4]], "swapped columns"),
    ],
)
def test_a_refusal_names_the_column_the_value_the_range_and_the_cause(degrees, change, message):
    policy, data = degrees
    for ask in policy.infer, Executor(policy).step:
        with pytest.raises(ObservationError, match=message):
            ask({"state": change(data.states[7])})


@pytest.mark.parametrize(
    ("size", "factor", "cause"),
    [
        (0.9, 1000, "millimetres where training had metres"),
        (0.9, 180 / math.pi, "degrees where training had radians"),
        (400, 0.001, "metres where training had millimetres"),
        (80, math.pi / 180, "radians where training had degrees"),
    ],
)
def test_a_wrong_unit_is_caught_even_where_every_range_holds_zero(size, factor, cause):
    policy, data = fitted([0] * 5, size)
    assert real.refused(policy, ({"state": state * factor} for state in data.states)) >= 0.99
    with pytest.raises(ObservationError, match=cause):
        policy.infer({"state": data.states[np.linalg.norm(data.states, axis=1).argmax()] * factor})


def test_what_is_merely_new_is_answered(degrees):
    policy, data = degrees
    low, high, rng = data.states.min(0), data.states.max(0), np.random.default_rng(0)
    anywhere = rng.uniform(low - 0.2 * (high - low), high + 0.2 * (high - low), (2000, 5))
    one_far = data.states[:5] + np.diag(high + 0.8 * (high - low) - data.states[:5].diagonal())
    assert real.refused(policy, ({"state": state} for state in [*anywhere, *one_far])) == 0


def test_an_angle_may_come_in_its_other_spelling():
    space = ActionSpace([Dimension("pan", "deg", "absolute", period=360)])
    policy, _ = fitted([170], 9, space=space)
    first, second = (policy.infer({"state": [angle], "seed": 0})["actions"] for angle in (181, -179))
    np.testing.assert_allclose(first, second)


def test_the_executor_checks_every_tick_and_forgets_its_plan(degrees):
    policy, data = degrees
    executor = Executor(policy)
    executor.step({"state": data.states[0]})
    with pytest.raises(ObservationError):
        executor.step({"state": np.radians(data.states[1])})
    assert (
        abs(executor.step({"state": data.states[30]}) - data.states[30])
        <= [e.lead + 1e-9 for e in policy.pipeline.guard.envelopes]
    ).all()
    assert executor.counts.chunks == 2


@pytest.mark.parametrize("name", real.RATES)
@pytest.mark.filterwarnings("ignore::kinelex.base.errors.KinelexWarning")
def test_real_held_out_states_pass_and_wrong_units_do_not(shared, name):
    policy, held = real.fitted(name, inputs="state", **TINY)
    assert real.refused(policy, ({"state": state} for state in held.states)) < 0.001
    for factor in real.FACTORS.values():
        assert real.refused(policy, ({"state": factor * state} for state in held.states[::7])) >= 0.99


def view(camera, position, light=1.0):
    """A 4:3 picture: a table under a bright wall, or its edge from the side, with a red tool."""
    y, x = np.mgrid[:60, :80]
    table = (y > 22 + x / 4) if camera == "top" else (x < 30)
    picture = np.where(table[..., None], [170, 120, 60], [225, 225, 220])
    picture[np.hypot(x - 40 - 25 * position[0], y - 30 - 20 * position[1]) < 5] = 200, 30, 30
    return (light * picture).astype(np.uint8)


def letterboxed(picture, size=224):
    """As openpi's `resize_with_pad` does it."""
    scale = size / max(picture.shape[:2])
    small = Image.fromarray(picture).resize(
        (int(picture.shape[1] * scale), int(picture.shape[0] * scale)), Image.BILINEAR
    )
    canvas = Image.new("RGB", (size, size))
    canvas.paste(small, ((size - small.width) // 2, (size - small.height) // 2))
    return np.asarray(canvas)


@pytest.fixture(scope="module")
def seeing(tiny):
    path = waves(np.random.default_rng(0), 241, 2)
    cameras = {name: np.array([view(name, position) for position in path[:-1]]) for name in ("top", "side")}
    data = Dataset(path[1:], np.arange(20, 241, 20), 10, path[:-1], cameras=cameras | {"unplugged": 0 * cameras["top"]})
    with pytest.warns(UserWarning, match="unplugged show nothing"):
        return kinelex.train(data, "regression", steps=30, **tiny | {"backbone": None})


def seen(position=(0.3, -0.2), change=lambda picture: picture, **images):
    return {"state": position, "images": {name: change(view(name, position)) for name in ("top", "side")} | images}


def test_working_cameras_are_read_by_default(seeing):
    assert seeing.metadata["cameras"] == ["top", "side"]


@pytest.mark.parametrize(
    "change",
    [
        lambda picture: picture.transpose(2, 0, 1),
        lambda picture: picture.repeat(8, 0).repeat(8, 1),
        letterboxed,
        lambda picture: letterboxed(picture).transpose(2, 0, 1),
    ],
)
def test_pictures_as_clients_send_them_are_the_picture_that_was_trained_on(seeing, change):
    plain, sent = (
        np.array([*seeing.prepare(observation).pictures.values()], int) for observation in (seen(), seen(change=change))
    )
    assert abs(plain - sent).mean() < 1.5


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        (seen(top=np.zeros((60, 80, 3), np.uint8)), "'top' is black"),
        (seen(side=np.full((60, 80, 3), 128, np.uint8)), "'side' is blank"),
        (seen(top=view("side", (0.3, 0)), side=view("top", (0.3, 0))), "swapped cameras, since it looks like 'side'"),
        (seen(change=lambda picture: picture[..., ::-1]), "BGR"),
        (seen(change=lambda picture: picture[:, 10:70]), "is 60 x 60, but training had 80 x 60.*aspect"),
        (seen(change=lambda picture: letterboxed(picture[8:53])), "black bars.*aspect"),
    ],
)
def test_wrong_pictures_are_refused(seeing, observation, cause):
    with pytest.raises(ObservationError, match=cause):
        seeing.infer(observation)


def test_new_light_and_new_objects_are_answered(seeing):
    cluttered = view("top", (0, 0))
    cluttered[35:55, 5:30] = 30, 60, 220
    warmer = seen(change=lambda picture: (picture * [1, 0.95, 0.8]).astype(np.uint8))
    assert real.refused(seeing, [seen(top=view("top", (0.9, 0.9), 0.5)), seen(top=cluttered), warmer]) == 0


def test_a_frozen_camera_stops_the_executor_but_a_still_scene_does_not(seeing):
    positions = np.linspace(-0.5, 0.5, 40)[:, None].repeat(2, 1)
    for observations in map(seen, positions), [seen()] * 40:
        executor = Executor(seeing, clock=None)
        assert len([executor.step(observation) for observation in observations]) == 40
    executor.reset()
    with pytest.raises(KinelexError, match=r"'side' has been exactly the same for 1\.5 s.*frozen"):
        for position in positions:
            executor.step(seen(position, side=view("side", (0, 0))))


def test_the_server_guards_openpis_client(seeing, monkeypatch):
    from openpi_client import image_tools
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    from tests.conftest import serving

    def padded(picture):
        return image_tools.resize_with_pad(picture, 224, 224).transpose(2, 0, 1)

    monkeypatch.setitem(seeing.pipeline.guard.freeze_seconds, "top", 0.0)
    with serving(seeing) as (url, _):
        client = WebsocketClientPolicy(url)
        actions = client.infer(seen(change=padded))["actions"]
        np.testing.assert_allclose(actions, seeing.infer(seen(change=letterboxed))["actions"], atol=1e-6)
        with pytest.raises(RuntimeError, match="millimetres"):
            client.infer(seen() | {"state": np.array([300.0, -200])})
        with pytest.raises(RuntimeError, match="frozen"):
            for x in 0, 0.1, 0.2:
                client.infer(seen() | {"state": np.array([x, 0])})
