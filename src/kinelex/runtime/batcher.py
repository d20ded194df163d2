"""Requests that arrive while the policy is busy run together in its next call."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kinelex.base.errors import KinelexError

MAX_BATCH = 64
INLINE_SECONDS = 0.005
"""A policy this quick runs on the event loop: handing over to a thread would cost more than it frees."""


class Batcher:
    """`infer` gives, for each request, its result or its error. `observe` is told each batch's size and seconds."""

    def __init__(self, infer: Callable[[Sequence[Any]], Sequence[Any]], observe: Callable[[int, float], None]) -> None:
        self._infer, self._observe = infer, observe
        self._waiting: list[tuple[Any, asyncio.Future[Any]]] = []
        self._thread, self._running, self._seconds = ThreadPoolExecutor(1), False, float("inf")

    async def submit(self, request: Any, *, alone: bool) -> Any:
        """The result or error, and the seconds that its batch took. A client that is `alone` waits for no others."""
        if alone and not self._running and self._seconds < INLINE_SECONDS:
            (result,) = self._timed([request])
            self._observe(1, self._seconds)
            return result, self._seconds
        loop = asyncio.get_running_loop()
        self._waiting.append((request, answer := loop.create_future()))
        if not self._running:
            self._running = True
            loop.call_soon(self._dispatch)
        return await answer

    def close(self) -> None:
        self._thread.shutdown()

    def _dispatch(self) -> None:
        batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
        loop, requests = asyncio.get_running_loop(), [request for request, _ in batch]

        def deliver(results: Sequence[Any]) -> None:
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result((result, self._seconds))
            self._observe(len(batch), self._seconds)
            self._running = bool(self._waiting)
            if self._running:
                loop.call_soon(self._dispatch)

        if self._seconds < INLINE_SECONDS:
            deliver(self._timed(requests))
        else:
            loop.run_in_executor(self._thread, self._timed, requests).add_done_callback(
                lambda done: deliver(done.result())
            )

    def _timed(self, requests: Sequence[Any]) -> Sequence[Any]:
        began = time.perf_counter()
        results = self._isolated(requests)
        self._seconds = time.perf_counter() - began
        return results

    def _isolated(self, requests: Sequence[Any]) -> Sequence[Any]:
        """One request's failure is its own: a batch that fails is run again one by one."""
        try:
            return self._infer(requests)
        except Exception as error:
            if len(requests) > 1:
                return [self._isolated([request])[0] for request in requests]
            if isinstance(error, KinelexError):
                return [error]
            logging.getLogger("kinelex").exception("Inference failed")
            return [KinelexError("Inference failed on the server; its log has the cause.")]
