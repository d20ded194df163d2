"""A policy on a Kinelex or openpi server. It needs no PyTorch."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from kinelex.base.errors import KinelexError, require_positive
from kinelex.runtime import wire


class ServerError(KinelexError):
    """The server refused a request, went away, or did not answer in time."""


class RemotePolicy:
    """Use it like a local policy, also in an `Executor`. `timeout` is in seconds, for connecting and for each reply.

    `keys` renames observations for a server that expects others: `{"state": "observation/state"}`.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        timeout: float = 10.0,
        keys: Mapping[str, str] | None = None,
    ) -> None:
        self.url = (
            host if host.startswith(("ws://", "wss://")) else f"ws://{f'[{host}]' if ':' in host else host}:{port}"
        )
        self.timeout, self.keys, self._exits = require_positive(timeout, "timeout"), keys, ExitStack()
        headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        try:
            options: dict[str, Any] = {
                "compression": None,
                "max_size": wire.MAX_MESSAGE_BYTES,
                "proxy": None,
                "close_timeout": 0.2,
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
            raise ServerError(f"The server refused the request: {reply}")
        return wire.unpack(reply)
