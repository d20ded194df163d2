"""Topics become columns on the action's clock."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinelex import KinelexError, load_dataset
from tests.writers import bag, joints, message, stamped

COMMANDS = [(1 + t / 10, joints(["a", "b"], [t, -t])) for t in range(8)]
TIMES = st.lists(st.integers(1000, 1900), min_size=1, max_size=20, unique=True).map(sorted)


@settings(max_examples=15)
@given(TIMES, TIMES, st.sampled_from(["MCAP", "SQLITE3"]))
def test_a_row_holds_the_latest_message_and_never_a_later_one(tmp_path_factory, commanded, measured, storage):
    commanded = [*commanded, 1900 + 1]
    topics = {
        topic: [(ms / 1000, joints(["a"], [ms])) for ms in times]
        for topic, times in {"/arm/commands": commanded, "/joint_states": measured}.items()
    }
    data = load_dataset(bag(tmp_path_factory.mktemp("bag") / "run", topics, storage), fps=10)
    kept = [ms for ms in commanded if ms >= measured[0]]
    assert data.actions.ravel().tolist() == kept
    assert data.states.ravel().tolist() == [max(seen for seen in measured if seen <= ms) for ms in kept]


def test_joints_go_by_name_in_any_order_and_from_several_publishers(tmp_path):
    measured = [(0.8, joints(["b", "a"], [2, 1])), (0.9, joints(["jaw"], [3])), (1.35, joints(["a", "b"], [4, 5]))]
    data = load_dataset(bag(tmp_path / "run", {"/commands": COMMANDS, "/joint_states": measured}))
    assert (list(data.state_names), data.states[3:5].tolist()) == (["b", "a", "jaw"], [[2, 1, 3], [5, 4, 3]])
    assert (list(data.space.names), data.fps) == (["a", "b"], 10)


def test_several_commands_are_for_the_user_to_join(tmp_path):
    jaw = [(seconds, message("std_msgs/Float64", data=value)) for seconds, value in [(0.5, 0.0), (1.55, 1.0)]]
    path = bag(tmp_path / "run", {"/arm/commands": COMMANDS, "/gripper/command": jaw})
    with pytest.raises(KinelexError, match=r"/arm/commands, /gripper/command.*--action"):
        load_dataset(path)
    assert load_dataset(path, action="/arm/commands,/gripper/command").actions[5:7].tolist() == [[5, -5, 0], [6, -6, 1]]


def test_pictures_and_text(tmp_path):
    def image(encoding, pixel):
        rows = np.array([[*pixel, *pixel, 0, 0]] * 2, np.uint8)  # each row is padded
        sizes = {"height": 2, "width": 2, "step": rows.shape[1]}
        return stamped("sensor_msgs/Image", encoding=encoding, is_bigendian=0, data=rows.ravel(), **sizes)

    topics = {
        "/commands": COMMANDS,
        "/camera/image_raw": [(0.95 + t / 4, image("bgr8", [0, 1, 10 + t])) for t in range(4)],
        "/camera/aligned": [(0.9, image("16UC1", [0, 1]))],
        "/instruction": [(1.05, message("std_msgs/String", data="stack"))],
    }
    data = load_dataset(bag(tmp_path / "run", topics))
    assert (list(data.cameras), data.tasks) == (["/camera/image_raw"], ["stack"])
    seen = data.frames("/camera/image_raw", 0)[:, 1, 1]
    assert seen.tolist() == [[red, 1, 0] for red in (10, 10, 11, 11, 11, 12, 12, 13)]


def test_a_pause_between_demonstrations_cuts_the_bag(tmp_path):
    later = [(seconds + 30, content) for seconds, content in COMMANDS]
    assert load_dataset(bag(tmp_path / "run", {"/commands": COMMANDS + later})).episode_ends.tolist() == [8, 16]
