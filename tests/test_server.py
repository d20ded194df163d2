import pickle
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

import kinelex
from kinelex import Executor, KinelexError, RemotePolicy, load_policy
from kinelex.runtime import wire
from kinelex.runtime.server import Server
from kinelex.sim.tasks import find_task
from tests.conftest import serving

START = {"state": np.array([-0.5, 0.0]), "seed": 1}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def policy(trained):
    return load_policy(trained("flow", 1200))


@contextmanager
def command(folder, *options):
    with subprocess.Popen(
        [sys.executable, "-m", "kinelex", "serve", folder, "--port", "0", *options], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def get(url, path, **headers):
    request = urllib.request.Request(url.replace("ws", "http", 1) + path, headers=headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20).read().decode()


def test_openpi_client_and_its_broker_drive_the_task(trained):
    with command(trained("flow", 1200), "--map", "observation/x=state", "--map", "observation/y=state") as (
        process,
        url,
    ):
        client, env, wins = WebsocketClientPolicy(url), find_task("obstacle").make(), 0
        assert (client.get_server_metadata()["horizon"], get(url, "/healthz")) == (10, "OK\n")
        for seed in range(10):
            broker, observation, done = ActionChunkBroker(client, 10), env.reset(seed=seed)[0], False
            while not done:
                result = broker.infer(
                    {"observation/x": observation["state"][:1], "observation/y": observation["state"][1], "seed": seed}
                )
                observation, reward, done, *_ = env.step(result["actions"])
            wins += reward
        assert wins >= 8
        assert set(result["server_timing"]) == {"infer_ms", "prev_total_ms"}
        with pytest.raises(RuntimeError, match="observation/x"):
            client.infer({})
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_a_killed_server_stops_the_executor(trained):
    with command(trained("flow", 1200)) as (process, url), RemotePolicy(url) as remote:
        executor = Executor(remote, realtime=True, on_starved="wait")
        executor.step(START)
        process.kill(), process.wait()
        with pytest.raises(KinelexError, match="closed the connection"):
            [executor.step(START) for _ in range(11)]
        with pytest.raises(KinelexError, match="closed the connection"):
            executor.step(START)


def test_remote_equals_local_and_replies_never_cross(policy):
    def ask(seed):
        with RemotePolicy(url) as remote:
            return [remote.infer(START | {"seed": seed + i})["actions"] for i in range(10)]

    with serving(policy) as (url, _), ThreadPoolExecutor(8) as pool:
        replies = np.concatenate(list(pool.map(ask, range(0, 80, 10))))
        assert 'kinelex_requests_total{outcome="ok"} 80' in get(url, "/metrics")
        with RemotePolicy(url) as remote:
            result = kinelex.evaluate(remote, "obstacle", episodes=5)
    assert result.results == kinelex.evaluate(policy, "obstacle", episodes=5).results
    np.testing.assert_allclose(
        replies, [policy.infer(START | {"seed": seed})["actions"] for seed in range(80)], atol=1e-4
    )


def array(**changes):
    return msgpack.packb(
        {
            "state": {b"__ndarray__": True, b"data": bytes(16), b"dtype": "<f8", b"shape": [2]}
            | {k.encode(): v for k, v in changes.items()}
        }
    )


def test_a_bad_request_gets_a_clear_error_and_service_goes_on(policy):
    messages = {
        "missing": wire.pack({}),
        r"not (3,)": wire.pack({"state": np.zeros(3)}),
        "NaN": wire.pack({"state": np.full(2, np.nan)}),
        "real numbers": wire.pack({"state": "ab"}),
        "'|O' is not a plain": array(dtype="|O"),
        "reshape": array(shape=[10**12]),
        "not valid msgpack": pickle.dumps(START),
        "must be a msgpack map": msgpack.packb([1]),
        "text frame": "hello",
        "lists": msgpack.packb({"state": [[]] * 20_000}),
        "seed": wire.pack(START | {"seed": -1}),
        "outside": wire.pack({"state": [1e30, 0]}),
    }
    with serving(policy) as (url, _), connect(url, proxy=None) as socket:
        socket.recv()
        for cause, message in messages.items():
            socket.send(message)
            assert cause in (reply := socket.recv())
            assert "Traceback" not in reply and ".py" not in reply
        with connect(url, proxy=None) as greedy, pytest.raises(ConnectionClosed):
            greedy.recv(), greedy.send(bytes(wire.MAX_MESSAGE_BYTES + 1)), greedy.recv()
        socket.send(wire.pack(START))
        np.testing.assert_allclose(wire.unpack(socket.recv())["actions"], policy.infer(START)["actions"])


@given(st.integers(0, 200), st.binary(min_size=1, max_size=4))
def test_any_damage_to_a_message_is_read_or_refused(policy, place, junk):
    message = bytearray(wire.pack(START | {"committed": np.zeros((1, 2)), "prompt": np.array("go")}))
    message[place : place + len(junk)] = junk
    try:
        assert np.isfinite(policy.prepare(wire.unpack(bytes(message))).state).all()
    except KinelexError as error:
        assert str(error).endswith(".")


def test_who_may_connect(policy):
    with pytest.raises(KinelexError, match="needs an API key"):
        Server(policy, host="0.0.0.0")
    with serving(policy, api_key="secret", max_connections=1) as (url, _):
        for key in None, "wrong":
            with pytest.raises(KinelexError, match="API key is missing or wrong"):
                RemotePolicy(url, api_key=key)
        with (
            pytest.raises(InvalidStatus, match="403"),
            connect(
                url, origin="https://example.com", additional_headers={"Authorization": "Api-Key secret"}, proxy=None
            ),
        ):
            pass
        with RemotePolicy(url, api_key="secret"), pytest.raises(KinelexError, match="limit is 1"):
            RemotePolicy(url, api_key="secret")


def test_slow_inference_blocks_no_handshake_is_batched_and_drains(policy, monkeypatch):
    gate, entered, sizes, infer = threading.Event(), threading.Event(), [], policy.infer_batch

    def gated(batch):
        sizes.append(len(batch))
        entered.set()
        assert gate.wait(30)
        return infer(batch)

    gate.set()
    monkeypatch.setattr(policy, "infer_batch", gated)
    with (
        serving(policy) as (url, shut_down),
        connect(url, proxy=None) as a,
        connect(url, proxy=None) as b,
        connect(url, proxy=None) as c,
    ):
        gate.clear(), entered.clear(), sizes.clear()
        for socket in a, b, c:
            socket.recv(), socket.send(wire.pack(START))
            assert entered.wait(30)
        with RemotePolicy(url) as newcomer:
            assert newcomer.metadata["fps"] == 10
        shut_down()
        gate.set()
        assert [wire.unpack(socket.recv(30))["actions"].shape for socket in (a, b, c)] == [(10, 2)] * 3
    assert sizes == [1, 2]


def test_our_client_works_against_an_openpi_server_and_times_out():
    def handle(socket):
        socket.send(msgpack_numpy.packb({}))
        for message in socket:
            observation = msgpack_numpy.unpackb(message)
            if set(observation) == {"observation/state", "observation/image"}:
                socket.send(
                    msgpack_numpy.packb(
                        {"actions": np.tile(observation["observation/state"], (4, 1)), "n": np.float32(2)}
                    )
                )

    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        keys = {"state": "observation/state", "images.top": "observation/image"}
        with RemotePolicy(port=server.socket.getsockname()[1], keys=keys, timeout=1) as remote:
            observation = {"state": np.array([3.0, 4.0]), "images": {"top": np.zeros((2, 2, 3), np.uint8)}}
            assert Executor(remote).step(observation).tolist() == [3, 4]
            with pytest.raises(KinelexError, match="did not answer within 1 s"):
                remote.infer(observation | {"unanswered": True})


def test_the_first_action_keeps_its_speed_behind_renamed_keys(trained):
    slow = kinelex.ActionSpace([kinelex.Dimension(name, max_speed=0.1) for name in "xy"])
    policy = load_policy(trained("flow", 1200), limits=slow)
    with serving(policy, keys={"observation/state": "state"}) as (url, _), RemotePolicy(url) as remote:
        observation = remote.example_observation()
        start = observation.pop("observation/state")
        assert (observation, start.tolist()) == ({}, policy.example_observation()["state"].tolist())
        observation = {"observation/state": start}
        firsts = [Executor(remote).step(observation), WebsocketClientPolicy(url).infer(observation)["actions"][0]]
    assert abs(np.array(firsts) - start).max(1) == pytest.approx([0.01, 0.01])


def test_a_lost_server_is_an_error_and_a_refusal_a_failed_episode(policy, monkeypatch):
    with serving(policy) as (url, _), RemotePolicy(url) as remote:
        with monkeypatch.context() as patch:
            patch.setattr(policy.backend, "sample", lambda *_: np.full((1, 10, 2), np.nan))
            assert kinelex.evaluate(remote, "obstacle", episodes=2).outcomes == {"error": 2}
        infer, calls = remote.infer, []

        def dying(observation):
            calls.append(observation)
            if len(calls) == 4:
                remote.close()
            return infer(observation)

        remote.infer = dying
        with pytest.raises(KinelexError, match="closed the connection"):
            kinelex.evaluate(remote, "obstacle", episodes=5)


def test_the_client_keeps_its_port_and_only_its_own_timeout(policy):
    with serving(policy) as (url, _):
        port = int(url.rpartition(":")[2])
        for arguments in ("ws://127.0.0.1", port), (url, port), (f"127.0.0.1:{port}",):
            with RemotePolicy(*arguments) as remote:
                assert (remote.url, remote._socket.ping_interval) == (url, None)
        with pytest.raises(KinelexError, match="Give only one"):
            RemotePolicy(url, port + 1)
