"""--stall-timeout in one task: noticing that none of its ranks makes progress."""

from collections.abc import Callable, Sequence

from ..protocol import messages as m
from ..system.loop import Loop
from .rank import Rank


class StallWatch:
    """Tells the coordinator when all living ranks have been idle for `timeout`, and when that ends."""

    def __init__(
        self, loop: Loop, timeout: float | None, living: Callable[[], Sequence[Rank]], send: Callable[[m.Message], None]
    ) -> None:
        self._loop = loop
        self._timeout = timeout
        self._living = living
        self._send = send
        self._is_idle = False

    def start(self) -> None:
        if self._timeout:
            self._tick(self._timeout)

    def reset(self) -> None:
        """For a new attempt, of which the coordinator has heard nothing."""
        self._is_idle = False

    def _tick(self, timeout: float) -> None:
        step = min(1.0, timeout / 4)
        idle_times = [rank.add_idle_time(step) for rank in self._living()]
        # Boot looks for progress once a step, and the first step counts in full: allow for both.
        is_idle = bool(idle_times) and min(idle_times) >= timeout + 2 * step
        if is_idle != self._is_idle:
            self._is_idle = is_idle
            self._send(m.Idle(is_idle))
        self._loop.after(step, lambda: self._tick(timeout))
