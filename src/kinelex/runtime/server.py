"""Serve a policy over openpi's websocket protocol."""

import asyncio
import hmac
import ipaddress
import logging
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from kinelex.base.errors import KinelexError, lookup, require_count
from kinelex.guard.freeze import FreezeWatch
from kinelex.policy import Policy
from kinelex.policy.request import Request as Question
from kinelex.runtime import wire
from kinelex.runtime.batcher import Batcher

DRAIN_SECONDS = 30


class Server:
    """`keys` renames what clients send: `{"observation/state": "state", "observation/image": "images.top"}`."""

    def __init__(
        self,
        policy: Policy,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        keys: Mapping[str, str] | None = None,
        max_connections: int = 128,
    ) -> None:
        if not api_key and not _is_loopback(host):
            raise KinelexError(
                f"Serving on {host!r} lets other machines move the robot, so it needs an API key. "
                "Set KINELEX_API_KEY, or use 127.0.0.1."
            )
        for target in (keys or {}).values():
            lookup(
                "observation key",
                target,
                dict.fromkeys(["state", "prompt", *(f"images.{name}" for name in policy.metadata["cameras"])]),
            )
        self.policy, self.host, self.port, self.keys = policy, host, require_count(port, "The port", 0, 65535), keys
        extras = {"keys": dict(keys or {}), "example_observation": policy.example_observation()}
        self._greeting = wire.pack(policy.metadata | extras)
        self._key = f"Api-Key {api_key}".encode() if api_key else None
        self._most, self._admitted, self._busy, self._draining = (
            require_count(max_connections, "max_connections"),
            set[ServerConnection](),
            0,
            False,
        )
        self._metrics = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("kinelex_requests", "Requests answered.", ["outcome"], registry=registry)
        self._served, self._refused = requests.labels("ok"), requests.labels("error")
        self._sizes = Histogram(
            "kinelex_batch_size", "Requests in a batch.", buckets=[1, 2, 4, 8, 16, 32, 64], registry=registry
        )
        self._times = Histogram(
            "kinelex_inference_seconds",
            "Time of a batch.",
            buckets=[2**i / 1000 for i in range(-2, 13)],
            registry=registry,
        )
        Gauge("kinelex_connections", "Open connections.", registry=registry).set_function(lambda: len(self._admitted))

    def run(self, ready: Callable[[str], None] = print) -> None:
        """Serve until SIGTERM or SIGINT, then answer the requests in hand and return. `ready` is given the URL."""

        async def until_signal() -> None:
            stop = asyncio.Event()
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            async with self.listening() as url:
                ready(url)
                await stop.wait()

        self.policy.backend.tune_threads()
        asyncio.run(until_signal())

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Warm the policy, listen, and yield the URL; drain on leaving."""
        self._batcher = Batcher(self.policy.infer_batch, self._observe)
        example = self.policy.prepare(self.policy.example_observation())
        for size in 1, 2, 1:
            self.policy.infer_batch([example] * size)
        quiet = logging.getLogger("kinelex.websockets")
        quiet.setLevel(logging.CRITICAL)  # dropped connections are routine
        try:
            server = await serve(
                self._converse,
                self.host,
                self.port,
                process_request=self._screen,
                compression=None,
                max_size=wire.MAX_MESSAGE_BYTES,
                max_queue=1,
                close_timeout=2,
                server_header=None,
                logger=quiet,
            )
        except OSError as error:
            raise KinelexError(
                f"Cannot listen on {self.host}:{self.port} ({error.strerror}). Choose another --port."
            ) from error
        async with server:
            host, self.port = next(iter(server.sockets)).getsockname()[:2]
            yield f"ws://{f'[{host}]' if ':' in host else host}:{self.port}"
            self._draining, deadline = True, time.monotonic() + DRAIN_SECONDS
            while self._busy and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        self._batcher.close()

    def _observe(self, size: int, seconds: float) -> None:
        self._sizes.observe(size)
        self._times.observe(seconds)

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        path, keys = request.path.partition("?")[0], request.headers.get_all("Authorization")
        if self._draining:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.\n")
        if path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin header.\n")
        if self._key is not None and not any(
            hmac.compare_digest(key.encode(errors="replace"), self._key) for key in keys
        ):
            return connection.respond(
                HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong. Send 'Authorization: Api-Key KEY'.\n"
            )
        if path == "/metrics":
            return connection.respond(HTTPStatus.OK, generate_latest(self._metrics).decode())
        if len(self._admitted) >= self._most:
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"Too many connections: the limit is {self._most}. Close one, or raise --max-connections.\n",
            )
        self._admitted.add(connection)
        connection.connection_lost_waiter.add_done_callback(lambda _: self._admitted.discard(connection))
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        timing: dict[str, float] = {}
        watch = self.policy.pipeline.guard.watch()
        with suppress(ConnectionClosed):
            await connection.send(self._greeting)
            async for message in connection:
                if self._draining:
                    await connection.close(CloseCode.GOING_AWAY, "The server is shutting down.")
                    break
                began, self._busy = time.perf_counter(), self._busy + 1
                try:
                    await connection.send(await self._answer(message, watch, timing))
                finally:
                    self._busy -= 1
                timing = {"prev_total_ms": 1000 * (time.perf_counter() - began)}

    async def _answer(self, message: bytes | str, watch: FreezeWatch, timing: dict[str, float]) -> bytes | str:
        """The reply: a binary frame with the chunk, or a text frame with the reason that there is none."""
        began = time.perf_counter()
        try:
            heavy = len(message) > 1 << 16  # resizing pictures would hold up the other clients
            request = await asyncio.to_thread(self._read, message, watch) if heavy else self._read(message, watch)
            result, seconds = await self._batcher.submit(request, alone=len(self._admitted) == 1)
        except KinelexError as error:
            result = error
        if isinstance(result, KinelexError):
            self._refused.inc()
            kind = type(result).__name__
            return (f"{kind}: {result}" if kind in wire.REFUSALS else str(result))[:1000]
        self._served.inc()
        server_timing = {"infer_ms": 1000 * (time.perf_counter() - began), **timing}
        return wire.pack(result | {"policy_timing": {"infer_ms": 1000 * seconds}, "server_timing": server_timing})

    def _read(self, message: bytes | str, watch: FreezeWatch) -> Question:
        observation = wire.unpack(message)
        if self.keys:
            observation = wire.rename(observation, self.keys)
        request = self.policy.prepare(observation)
        if request.pictures:
            watch.see(self.policy.as_read(observation)["images"], request.state, time.monotonic())
        return request


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
