"""`kinelex serve` on loopback: throughput against a plain server, a soak with bad requests, and Push-T through
openpi.
"""

import asyncio
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

import kinelex
from benchmarks.control import OUT, trained
from benchmarks.protocol import print_row
from kinelex.runtime import wire
from kinelex.sim.tasks import find_task

FOLDER = OUT / "pusht-flow-0"
SOAK_REQUESTS, SOAK_SECONDS, CLIENTS = 100_000, 300, 16


async def plain_server():
    """One request at a time, on the event loop, as openpi's own server does."""
    policy = kinelex.load_policy(FOLDER)

    async def converse(socket):
        with suppress(ConnectionClosed):
            await socket.send(wire.pack({}))
            async for message in socket:
                await socket.send(wire.pack(policy.infer(wire.unpack(message))))

    async with serve(converse, "127.0.0.1", 0, compression=None) as server:
        print(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await asyncio.sleep(2 * SOAK_SECONDS)


@asynccontextmanager
async def started(*arguments):
    with subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()


async def opened(url):
    socket = await connect(url, compression=None, proxy=None)
    await socket.recv()
    return socket


async def throughput(url, clients, message, seconds=1.0):
    async def client(socket):
        count = 0
        while time.perf_counter() < end and count < SOAK_REQUESTS:
            await socket.send(message)
            count += isinstance(await socket.recv(), bytes)
        await socket.close()
        return count

    sockets = [await opened(url) for _ in range(clients)]
    end = time.perf_counter() + seconds
    return sum(await asyncio.gather(*map(client, sockets))) / seconds


async def soak(process, url, policy):
    observations = [
        {"state": np.random.default_rng(i).uniform([100] * 4 + [0], [400] * 4 + [6]), "seed": i} for i in range(500)
    ]
    good, answers = [wire.pack(o) for o in observations], [policy.infer(o)["actions"] for o in observations]
    bad, end = (
        [b"\xc1", wire.pack({}), wire.pack({"state": np.full(5, np.nan)}), good[0][:-3]],
        time.monotonic() + SOAK_SECONDS,
    )

    async def client(seed, count):
        rng, socket, wrong = np.random.default_rng(seed), await opened(url), 0
        for kind, i in zip(rng.random(count), rng.integers(len(good), size=count), strict=True):
            assert time.monotonic() < end
            await socket.send(bad[i % len(bad)] if kind < 0.1 else good[i])
            if kind > 0.99:  # gone before the reply
                socket.transport.abort()
                socket = await opened(url)
            elif kind < 0.1:
                wrong += not isinstance(await socket.recv(), str)
            else:
                wrong += abs(wire.unpack(await socket.recv())["actions"] - answers[i]).max() > 0.01
        await socket.close()
        return wrong

    wrong, memory = 0, []
    for part in range(5):
        wrong += sum(await asyncio.gather(*(client([part, i], SOAK_REQUESTS // 5 // CLIENTS) for i in range(CLIENTS))))
        memory.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) // 256)
    print(f"\n{SOAK_REQUESTS:,} requests: {wrong} wrong replies; resident MB after each fifth: {memory}")


def through_openpi(url, episodes=20):
    client, env, scores = WebsocketClientPolicy(url), find_task("pusht").make(), []
    for seed in range(episodes):
        broker, state, best = ActionChunkBroker(client, 8), env.reset(seed=100_000 + seed)[0], 0
        for _ in range(300):
            state, reward, done, *_ = env.step(broker.infer({"observation/state": state})["actions"])
            best = max(best, reward)
            if done:
                break
        scores.append(best)
    print(f"Push-T through openpi-client: score {np.mean(scores):.3f} over {episodes} episodes")


async def main():
    policy, ours = trained("pusht", "flow"), ["kinelex", "serve", FOLDER, "--port", "0"]
    message = wire.pack(policy.example_observation())
    async with started(*ours) as (process, url), started("benchmarks.serving", "plain") as (_, plain):
        print_row("Clients", "Plain, requests/s", "Kinelex, requests/s", "Ratio", header=True)
        for clients in 1, CLIENTS:
            rates = np.median([[await throughput(u, clients, message) for u in (plain, url)] for _ in range(5)], axis=0)
            print_row(clients, f"{rates[0]:.0f}", f"{rates[1]:.0f}", f"{rates[1] / rates[0]:.2f}x")
        await soak(process, url, policy)
    async with started(*ours, "--map", "observation/state=state") as (_, url):
        await asyncio.to_thread(through_openpi, url)


if __name__ == "__main__":
    asyncio.run(plain_server() if sys.argv[1:] == ["plain"] else main())
