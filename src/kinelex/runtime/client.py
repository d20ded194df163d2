"""A policy on a Kinelex or openpi server. It needs no PyTorch."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from kinelex.base.errors import KinelexError, require_count, require_positive
from kinelex.policy.keys import own_keys
from kinelex.runtime import wire


class ServerError(KinelexError):
    """The server refused a request, went away, or did not answer in time."""


class RemotePolicy:
    """Use it like a local policy, also in an `Executor`. `timeout` is in seconds, for connecting and for each reply.

    `host` is a name, an address or a ws:// URL. The port is 8000 by default, and a URL's own if it has one.
    `keys` renames observations for a server that expects others: `{"state": "observation/state"}`.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 10.0,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        self.url = _url(host, port)
        self.timeout, self.keys, self._exits = require_positive(timeout, "timeout"), keys, ExitStack()
        headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        try:
            options: dict[str, Any] = {
                "compression": None,
                "max_size": wire.MAX_MESSAGE_BYTES,
                "proxy": None,
                "close_timeout": 0.2,
                "ping_interval": None,  # a busy server answers no ping, and `timeout` covers a dead one
            }
            self._socket = self._exits.enter_context(
                connect(self.url, additional_headers=headers, open_timeout=timeout, **options)
            )
        except InvalidStatus as error:
            raise ServerError(
                f"{self.url} refused: {bytes(error.response.body).decode(errors='replace').strip() or error}"
            ) from error
        except (OSError, WebSocketException) as error:
            raise ServerError(f"Cannot connect to {self.url} ({error}). Check that the server is running.") from error
        self.metadata = self._exchange(None)

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """`{"actions": (H, D)}`, and the server's timings."""
        return self._exchange(wire.pack(wire.rename(observation, self.keys) if self.keys else dict(observation)))

    def example_observation(self) -> dict[str, Any]:
        """A training frame, under the keys that `infer` takes."""
        if "example_observation" not in self.metadata:
            raise ServerError(
                f"{self.url} gives no example observation. See its own manual for the keys that it reads."
            )
        example: dict[str, Any] = copy.deepcopy(self.metadata["example_observation"])
        for keys in self.metadata["keys"], self.keys or {}:
            example = wire.unrename(example, keys)
        return example

    def as_read(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        """`observation`, with its values also under the keys that the policy reads after all renaming."""
        renamed = observation
        for keys in self.keys, self.metadata.get("keys"):
            renamed = wire.rename(renamed, keys) if keys else renamed
        return own_keys(
            {**observation, **renamed}, self.metadata.get("state_names", ()), self.metadata.get("cameras", ())
        )

    def close(self) -> None:
        self._exits.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: bytes | None) -> dict[str, Any]:
        try:
            if request is not None:
                self._socket.send(request)
            reply = self._socket.recv(self.timeout)
        except BaseException as error:
            self.close()  # a late reply must never pass for the next one
            if not isinstance(error, OSError | WebSocketException):
                raise
            cause = (
                f"did not answer within {self.timeout:g} s"
                if isinstance(error, TimeoutError)
                else f"closed the connection ({error})"
            )
            raise ServerError(f"{self.url} {cause}. Stop the robot, and connect again.") from error
        if isinstance(reply, str):
            kind = wire.REFUSALS.get(reply.partition(":")[0], ServerError)
            raise kind(f"The server refused the request: {reply}")
        return wire.unpack(reply)


def _url(host: str, port: int | None) -> str:
    if port is not None:
        require_count(port, "The port", 1, 65535)
    if not host.startswith(("ws://", "wss://")):
        address = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
        host = f"ws://{address}"
        port = port or (None if address.rpartition(":")[2].isdecimal() and ":" in address else 8000)
    try:
        parts = urlsplit(host)
        own = parts.port
    except ValueError as error:
        raise KinelexError(f"{host!r} is not a server's address ({error}). Write it as ws://box:8000.") from error
    if port is None or own == port:
        return host
    if own is not None:
        raise KinelexError(f"{host} names port {own}, but port={port} was given too. Give only one.")
    return parts._replace(netloc=f"{parts.netloc}:{port}").geturl()
