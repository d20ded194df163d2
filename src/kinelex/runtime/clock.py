"""The executor's sense of time: stalls, and a loop that runs at another rate than the policy's."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from kinelex.base.errors import KinelexError

STALL_SECONDS, STALL_TICKS = 0.25, 2
"""A tick that is late by more than both has stalled."""
SLOWEST = 1.5
"""A real-time loop whose ticks usually take this many times as long as they should is refused."""
MEASURED_TICKS = 9


class Ticker:
    """Times the pauses between ticks by `clock`, in seconds. Without one, the world waits, as a simulator does."""

    def __init__(self, clock: Callable[[], float] | None, fps: float | None, *, realtime: bool) -> None:
        self._clock = clock
        self._period = None if fps is None else 1 / fps
        self._realtime = realtime
        self._ended: float | None = None
        self._due = -float("inf")
        self._pauses: deque[float] = deque(maxlen=MEASURED_TICKS)

    def now(self) -> float:
        return 0.0 if self._clock is None else self._clock()

    def is_stall(self, seconds: float) -> bool:
        """Whether a pause of `seconds` between two ticks is too long to go on with a plan."""
        period = self._period or statistics.median_low(self._pauses or [0])
        return seconds > period + max(STALL_SECONDS, STALL_TICKS * period)

    def begin(self) -> bool:
        """Start a tick, and say whether the loop stalled before it."""
        if self._clock is None or self._ended is None:
            return False
        pause = self._clock() - self._ended
        stalled = self.is_stall(pause)
        self._pauses.append(pause)
        if self._realtime and len(self._pauses) == MEASURED_TICKS:
            self._require_rate(statistics.median(self._pauses))
        return stalled

    def _require_rate(self, usual_pause: float) -> None:
        if self._period is not None and usual_pause > SLOWEST * self._period:
            raise KinelexError(
                f"step() is called at about {1 / usual_pause:.3g} Hz, but the policy runs at {1 / self._period:g} Hz. "
                "Speed the loop up, or train on data resampled to its rate. For a simulator, give clock=None."
            )

    def end(self) -> None:
        """Finish a tick. In real time, one that is early waits: a fast loop would break every speed limit."""
        if self._clock is not None and self._realtime and self._period is not None:
            early = self._due - self._clock()
            if early > self._period / 2:
                time.sleep(min(early, 2 * self._period))
            self._due = max(self._due, self._clock() - self._period / 2) + self._period
        self._ended = self.now()
