"""The simulated tasks give a policy what their demonstrations hold."""

from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest

import kinelex
from kinelex import KinelexError
from kinelex.sim import aloha, rendering
from kinelex.sim.tasks import find_task
from kinelex.workflows.train import for_task
from tests.conftest import python


@pytest.fixture(scope="module")
def opengl():
    try:
        rendering._opengl()
    except KinelexError as error:
        pytest.skip(str(error))


def test_a_missing_renderer_says_what_to_install(monkeypatch):
    monkeypatch.setattr(rendering, "import_module", lambda _: 1 / 0)
    with pytest.raises(KinelexError, match="apt-get install libegl1"):
        rendering._opengl.__wrapped__()


def test_pusht_pixels_hides_the_block_and_declares_nothing(shared):
    task, whole = find_task("pusht-pixels"), kinelex.load_dataset(shared / "data/pusht.zarr")
    data = for_task(whole, task)
    np.testing.assert_array_equal(data.states, whole.states[:, :2])
    assert (data.space.scene, data.space.columns(None), task.horizon, task.temperature) == (None, [0, 1], None, None)


@pytest.mark.usefixtures("opengl")
def test_training_can_start_after_rendering():
    code = "from kinelex.sim.aloha import Environment; Environment().picture(); import torch._dynamo; print('alive')"
    assert python(code).strip() == "alive"


def test_pushts_pictures_match_the_demonstrations(shared):
    data, task = kinelex.load_dataset(shared / "data/pusht.zarr"), find_task("pusht-pixels")
    env = task.make()
    env.reset(seed=0)
    frames = np.array([0, 500, 3000])
    for state, recorded in zip(data.states[frames].tolist(), data.cameras["img"](frames), strict=True):
        env.agent.position, env.block.angle, env.block.position = state[:2], state[4], state[2:4]
        env.space.step(1e-6)
        assert np.mean(abs(task.cameras(env)["img"] - recorded.astype(float)) > 20) < 0.005


def test_aloha_moves_and_scores_as_gym_aloha_does(shared, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "off")
    from dm_control import mujoco
    from gym_aloha import constants
    from gym_aloha.tasks.sim import BOX_POSE, TransferCubeTask

    data = for_task(kinelex.load_dataset(shared / "data/aloha_transfer_cube", episodes=[0]), find_task("aloha-cube"))
    physics = mujoco.Physics.from_xml_path(str(constants.ASSETS_DIR / "bimanual_viperx_transfer_cube.xml"))
    theirs, ours = TransferCubeTask(), aloha.Environment()
    BOX_POSE[0] = [*data.states[0, 14:], 1, 0, 0, 0]
    theirs.initialize_episode(physics)
    ours.place(data.states[0, 14:16])
    agreed = []
    for action in data.actions.astype(float):
        theirs.before_step(action, physics)
        physics.step(aloha.SUBSTEPS)
        observation, reward, succeeded, *_ = ours.step(action)
        np.testing.assert_allclose(observation[:14], theirs.get_qpos(physics), atol=5e-3)
        agreed.append(4 * reward == theirs.get_reward(physics))
        if succeeded:
            break
    assert succeeded and np.mean(agreed) > 0.98  # rounding can move a contact by a step


@pytest.mark.usefixtures("opengl")
def test_alohas_pictures_are_the_simulators_and_its_video_is_rendered(shared, tmp_path):
    recorded = kinelex.load_dataset(shared / "data/aloha_transfer_cube", episodes=[0])
    data, env = for_task(recorded, find_task("aloha-cube-pixels")), aloha.Environment()
    env.place(for_task(recorded, find_task("aloha-cube")).states[0, 14:16])
    for action in data.actions[:100]:
        env.step(action)
    (picture,) = data.cameras["top"](np.array([100]))
    np.testing.assert_array_equal(picture, env.picture())
    assert data.states.shape == (400, 14) and (picture[..., 0] > 100 + picture[..., 1].astype(int)).any()
    holding = SimpleNamespace(infer=lambda _: {"actions": data.actions[:5]})
    kinelex.evaluate(
        holding, replace(find_task("aloha-cube-pixels"), max_steps=5), episodes=1, video=tmp_path / "v.mp4"
    )
    with av.open(tmp_path / "v.mp4") as video:
        assert [frame.to_ndarray(format="rgb24").shape for frame in video.decode(video=0)] == [(360, 480, 3)] * 5


@pytest.mark.usefixtures("opengl")
def test_metaworlds_pictures_can_be_read_in_any_order(monkeypatch):
    monkeypatch.setattr("kinelex.sim.metaworld.TRIES_EACH", 1)
    task = find_task("metaworld-pixels")
    data, env = task.demonstrate(), task.make()
    assert len(data.distinct_tasks) == 10 and data.states.shape[1] == 4
    env.reset(seed=2)
    for action in data.actions[data.rows(2)[:20]]:
        observation = env.step(action)[0]
    frame = data.rows(2)[20]
    *_, picture = data.cameras["corner"](np.array([frame + 5, 3, frame]))
    np.testing.assert_array_equal(picture, task.cameras(env)["corner"])
    assert task.observe(observation)["prompt"] == data.tasks[2]
