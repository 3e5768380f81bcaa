"""Noticing that the node at the other end of a connection has gone silent.

A task gives up a little before the coordinator does. So a node that is cut off has killed its ranks by the time at
which the coordinator replaces them. The kernel's own timeout is too vague for that: any write starts it anew.
"""

from collections.abc import Callable

from ..system.loop import Loop
from .channel import Channel

WARN_AFTER = 20.0  # seconds

_KILL_TIME = 1.0  # seconds for a task to notice its limit, and to kill its ranks
_KERNELS_LEAD = 10.0  # seconds after our limit at which the kernel gives up too


def probe_interval(node_timeout: float) -> int:
    return max(1, min(int(node_timeout / 16), 5))


def tasks_limit(node_timeout: float) -> float:
    """The silence after which a task takes the coordinator for lost. One probe may always go missing."""
    interval = probe_interval(node_timeout)
    return max(2.5 * interval, node_timeout - interval - _KILL_TIME)


def coordinators_limit(node_timeout: float) -> float:
    """The same for the coordinator. Its last news of a task may be one interval older than that task's news of it."""
    return tasks_limit(node_timeout) + probe_interval(node_timeout) + _KILL_TIME


class SilenceWatch:
    """Calls `quiet` whenever a silence reaches WARN_AFTER, and `lost` once if it reaches `limit`."""

    def __init__(
        self, loop: Loop, channel: Channel, limit: float, quiet: Callable[[], object], lost: Callable[[], object]
    ) -> None:
        self._loop = loop
        self._channel = channel
        self._limit = limit
        self._quiet = quiet
        self._lost = lost
        self._was_quiet = False

    def start(self, interval: int) -> None:
        self._channel.keep_alive(self._limit + _KERNELS_LEAD, interval)
        self._loop.after(min(self._limit, WARN_AFTER), self._look)

    def _look(self) -> None:
        if self._channel.fileno() < 0:
            return
        silence = self._channel.silence()
        if silence >= self._limit:
            self._lost()
            return
        is_quiet = silence >= WARN_AFTER
        next_mark = self._limit if is_quiet else min(self._limit, WARN_AFTER)
        self._loop.after(min(next_mark - silence, WARN_AFTER), self._look)
        is_news, self._was_quiet = is_quiet and not self._was_quiet, is_quiet
        if is_news:
            self._quiet()
