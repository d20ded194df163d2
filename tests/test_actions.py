import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

from kinelex import ActionSpace, Dataset, Dimension, KinelexError, Normalizer, load_space
from kinelex.actions import (
    ChunkRelative,
    ConvertRotation,
    ConvertUnits,
    PadDims,
    Resample,
    Statistics,
    StepDelta,
    Unwrap,
    load_normalizer,
    load_statistics,
    running,
    save_statistics,
)
from kinelex.base.errors import KinelexWarning

CONVENTIONS = {
    "rotvec": 3,
    "quat_xyzw": 4,
    "quat_wxyz": 4,
    "6d_rows": 6,
    "6d_columns": 6,
    "extrinsic_xyz": 3,
    "intrinsic_zyx": 3,
}
CHUNKS = arrays(float, (3, 5, 2), elements=st.floats(-100, 100))


def line(**fields):
    return ActionSpace([Dimension("x", **fields)])


def wrist(convention, unit="rad", mode="absolute"):
    count = CONVENTIONS.get(convention, 3)
    return ActionSpace([Dimension(f"r{i}", unit, mode, rotation="wrist", convention=convention) for i in range(count)])


@given(CHUNKS)
def test_transforms_round_trip_and_leave_their_input(chunks):
    space = ActionSpace([Dimension("a", "deg", "absolute"), Dimension("b", "mm", "absolute")])
    relative, states, before = ChunkRelative(space, [2, 0]), np.arange(9.0).reshape(3, 3), chunks.copy()
    plain = [Normalizer.fit(chunks, method) for method in ("quantile", "zscore", "minmax", "none")]
    plain += [ConvertUnits(space, {"deg": "rad", "mm": "m"}), PadDims(2, 7), Resample(space, 10, 30)]
    for transform in plain:
        np.testing.assert_allclose(transform.invert(transform.apply(chunks[0])), chunks[0], atol=1e-9)
    for transform in relative, StepDelta(relative):
        np.testing.assert_allclose(transform.invert(transform.apply(chunks, states), states), chunks, atol=1e-9)
    assert (chunks == before).all()


@given(st.sampled_from(list(CONVENTIONS)), st.sampled_from(list(CONVENTIONS)), st.integers(0, 999))
def test_rotations_round_trip_and_compose(source, target, seed):
    space, values = wrist(source), np.empty((2, 4, CONVENTIONS[source]))
    space.rotations()["wrist"].write(Rotation.random(8, seed), values)
    convert, delta = ConvertRotation(space, "wrist", target), StepDelta(ChunkRelative(space, range(len(space))))
    for restored in (
        convert.invert(convert.apply(values)),
        delta.invert(delta.apply(values, values[:, 1]), values[:, 1]),
    ):
        np.testing.assert_allclose(space.difference(restored, values), 0, atol=1e-7)


def test_constant_and_rare_dimensions_stay_small():
    values = np.column_stack(
        [np.full(1000, 0.3), np.arange(1000) < 5, (np.arange(1000) < 5) + np.linspace(0, 1e-5, 1000)]
    )
    normalizer = Normalizer.fit(values)
    np.testing.assert_allclose(normalizer.apply([0.3001, 1, 1]), [1e-4, 1, 1], atol=1e-5)


def test_missing_statistics_list_their_keys(tmp_path):
    (path := tmp_path / "stats.json").write_text(json.dumps({"so100.buffer.action": {"mean": [120], "std": [20]}}))
    with pytest.raises(KinelexError, match=r"so100\.buffer\.action"):
        load_normalizer(path, "action")
    assert load_normalizer(path, "so100.buffer.action", "zscore").invert([0.5]) == 130
    with pytest.raises(KinelexError, match="lack q01, q99"):
        load_normalizer(path, "so100.buffer.action")


@pytest.mark.parametrize(("layout", "forward"), [("openpi", 1.4), ("lerobot", 1.4), ("openvla", 1)])
def test_each_system_keeps_its_own_clipping(tmp_path, layout, forward):
    save_statistics(tmp_path / "s.json", Statistics(*np.array([[5.0], [3], [-1], [11], [0], [10]])), layout)
    normalizer = load_normalizer(tmp_path / "s.json")
    assert (normalizer.apply([12]).item(), normalizer.invert([1.4]).item()) == pytest.approx((forward, 12), rel=1e-6)
    assert load_statistics(tmp_path / "s.json").std == 3


def test_real_openpi_statistics(shared):
    entry = json.loads((path := shared / "compat/openpi_norm_stats.json").read_text())["norm_stats"]["actions"]
    low, high, values = np.array(entry["q01"]), np.array(entry["q99"]), np.linspace(-1, 1, 32) * (np.arange(32) < 8)
    np.testing.assert_allclose(
        load_normalizer(path).apply(values), 2 * (values - low) / (high - low + 1e-6) - 1, atol=1e-9
    )


def test_deltas_are_never_made_relative_again():
    with pytest.raises(KinelexError, match="already deltas"):
        ChunkRelative(line(mode="delta"), [0])
    rng = np.random.default_rng(0)
    with pytest.warns(KinelexWarning, match="widens"):
        ChunkRelative(line(), [0]).apply(rng.normal(0, 0.01, (50, 4, 1)), rng.normal(0.5, 0.2, (50, 1)))


def test_state_columns_match_by_name_never_by_position():
    space = ActionSpace(
        [Dimension("p0", mode="absolute"), Dimension("p1", mode="absolute"), Dimension("jaw", gripper="continuous")]
    )
    relative = ChunkRelative.match(space, ["p0", "v0", "p1", "v1", "jaw"])
    np.testing.assert_allclose(relative.apply([[1.1, 2.1, 0.7]], [1, 9, 2, 9, 5]), [[0.1, 0.1, 0.7]])
    with pytest.raises(KinelexError, match="No state column is known for p0, p1"):
        ChunkRelative.match(space, ["a", "b", "c"])


def test_chunk_relative_and_step_delta_differ():
    relative, offsets = ChunkRelative(line(mode="absolute"), [0]), [[0.1], [0.2], [0.3]]
    np.testing.assert_allclose(relative.invert(offsets, [1.0]).ravel(), [1.1, 1.2, 1.3])
    np.testing.assert_allclose(StepDelta(relative).invert(offsets, [1.0]).ravel(), [1.1, 1.3, 1.6])


@pytest.mark.parametrize(
    ("period", "old", "new", "step"), [(math.tau, 3.13, -3.13, 0.02319), (360, 359, 1, 2), (4096, 2, 4094, -4)]
)
def test_angles_go_the_short_way(period, old, new, step):
    space = line(period=period, mode="absolute", low=-period / 2 if new < 0 else 0)
    assert space.difference(np.array([new]), np.array([old])).item() == pytest.approx(step, abs=1e-5)
    assert space.mean(np.array([[old], [new]], float)).item() == pytest.approx(old + step / 2, abs=1e-5)
    smooth = Unwrap(space).apply([[old], [new]])
    assert smooth[1, 0] == pytest.approx(old + step, abs=1e-5)
    np.testing.assert_allclose(Unwrap(space).invert(smooth).ravel(), [old, new])


def test_equivalent_rotations():
    pair, space = np.array([[0, 0, 3.1], [0, 0, -3.1]]), wrist("rotvec")
    assert np.linalg.norm(space.difference(*pair)) == pytest.approx(0.083, abs=1e-3)
    for middle in space.mean(pair), Resample(space, 1, 2).apply(pair)[1]:
        assert np.linalg.norm(middle) == pytest.approx(math.pi)
    quaternion = np.full(4, 0.5)
    assert not wrist("quat_xyzw").difference(quaternion, -quaternion).any()


def test_conventions_must_be_declared():
    for convention, x_axis in ("extrinsic_xyz", [0, 1, 0]), ("intrinsic_xyz", [0, 0, 1]):
        columns = ConvertRotation(wrist(convention, "Degrees"), "wrist", "6d_columns").apply([90, 0, 90])
        np.testing.assert_allclose(columns[:3], x_axis, atol=1e-12)
    for convention in "euler", "quat", "intrinsic_xxz":
        with pytest.raises(KinelexError, match=convention):
            wrist(convention)


def test_units_convert_with_their_limits_or_refuse():
    convert = ConvertUnits(line(unit="deg", period=360, high=90), {"degrees": "rad"})
    assert (convert.apply([90]).item(), convert.space.dimensions[0].period) == pytest.approx(
        (1.5708, math.tau), abs=1e-4
    )
    with pytest.raises(KinelexError, match="Cannot convert 'deg' to 'm'"):
        ConvertUnits(line(unit="deg"), {"deg": "m"})


def test_padding_holds_targets_stops_deltas_and_never_crosses_episodes():
    space = ActionSpace(
        [
            Dimension("at", mode="absolute"),
            Dimension("by", mode="delta"),
            Dimension("jaw", mode="delta", gripper="continuous"),
        ]
    )
    chunks = Dataset(np.array([1.0, 2, 3, 9, 9])[:, None].repeat(3, 1), [3, 5], space=space).chunks(4, pad=True)
    assert chunks[1].T.tolist() == [[2, 3, 3, 3], [2, 3, 0, 0], [2, 3, 3, 3]]
    assert chunks.mask[1].tolist() == [True, True, False, False]
    turns = Dataset([[0.5] * 4], space=wrist("quat_wxyz", None, "delta")).chunks(2, pad=True)
    assert turns[0][1].tolist() == [1, 0, 0, 0]


def test_idle_chunks():
    actions = np.column_stack([np.append(np.zeros(30), np.arange(1, 71)), np.zeros(100)])
    assert (Dataset(actions).chunks(10).idle().sum(), len(Dataset(actions).chunks(10).moving())) == (21, 70)
    actions[15:, 1] = 1
    assert Dataset(actions).chunks(10).idle().sum() == 12


def test_rates():
    space = ActionSpace([Dimension(mode, mode=mode) for mode in ("delta", "absolute", "velocity")])
    data = Dataset(np.column_stack([np.full(10, 0.01), np.arange(10), np.arange(10)]), fps=50, space=space)
    np.testing.assert_allclose(data.resample(10).actions, [[0.05, 0, 2], [0.05, 5, 7]])
    assert (data.default_horizon(), data.resample(10).default_horizon()) == (50, 10)
    with pytest.raises(KinelexError, match="Declare `mode`"):
        Resample(line(), 50, 10)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "name,unit,mode,low,Notes\nx,deg,absolute,\N{MINUS SIGN}1.5,ok\ny,,delta,,\n".encode()),
        ("a.CSV", "\ufeffMy robot;;;\r\n\r\nName;Unit;MODE;Low\r\nx;°;Absolute;-1,5\r\n;;;\r\ny;;Delta;\r\n".encode()),
        ("a.tsv", "name\tunit\tmode\tlow\nx\t°\tabsolute\t-1.5\ny\t\tdelta\t\n".encode("utf-16")),
        (
            "a.json",
            b'\xef\xbb\xbf[{"Name": "x", "unit": "Degrees", "mode": "Absolute", "low": -1.5},'
            b'{"name": "y", "mode": "delta"}]',
        ),
        (
            "a.toml",
            b'dimensions = [{name = "x", unit = "deg", mode = "absolute", low = -1.5}, {name = "y", mode = "delta"}]',
        ),
    ],
)
def test_space_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load_space(tmp_path / name) == ActionSpace(
        [Dimension("x", "deg", "absolute", low=-1.5), Dimension("y", mode="delta")]
    )


def test_an_encoding_that_cannot_be_told_is_asked_for(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("name,unit\nx,°\n".encode("cp1252"))
    with pytest.raises(KinelexError, match="--encoding"):
        load_space(path)
    assert load_space(path, "cp1252") == ActionSpace([Dimension("x", "deg")])


@pytest.mark.parametrize("position", ["1", "1.0", "1,0"])
def test_a_state_position_as_a_spreadsheet_saves_it(tmp_path, position):
    (path := tmp_path / "a.csv").write_text(f"name;state\nx;{position}\n")
    assert load_space(path).dimensions[0].state == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,mdoe\nx,delta", "Did you mean 'mode'"),
        ("name,mode\nx,relative", "'relative'"),
        ("name,gripper\nx,binary", "open and closed"),
    ],
)
def test_space_file_mistakes(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(KinelexError, match=cause):
        load_space(tmp_path / "a.csv")


@given(st.integers(0, 99), st.sampled_from([1, 7, 300]), st.booleans())
def test_streamed_quantiles_keep_their_stated_rank_error(monkeypatch, seed, parts, ordered):
    monkeypatch.setattr(running, "SKETCH_SIZE", 512)
    values = np.random.default_rng(seed).standard_cauchy((20_001, 2))
    values = np.sort(values, axis=0) if ordered else values
    stream = running.RunningStatistics()
    for part in np.array_split(values, parts):
        stream.update(part)
    result = stream.result()
    for share, quantile in (0.01, result.q01), (0.99, result.q99):
        assert abs((values <= quantile).mean(0) - share).max() <= stream.sketch.rank_error < 0.014
    np.testing.assert_allclose([result.mean, result.std], [values.mean(0), values.std(0)])
