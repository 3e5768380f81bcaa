"""A small event loop. asyncio would cost every task its import time and memory."""

import heapq
import itertools
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_MAX_WAIT = 1.0  # seconds between turns while a timer is set
_MAX_STEP = 2.0  # a longer gap between turns is a suspended job, which counts toward no deadline


class Loop:
    """Calls a function when a descriptor is readable, or when a time has come."""

    def __init__(self) -> None:
        self.now = 0.0  # seconds; it keeps time only while a timer is set, and not while the job is suspended
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._is_running = True

    def on_readable(self, source: Any, action: Callable[[], object]) -> None:
        """`source` is a descriptor, or an object with `fileno`."""
        self._selector.register(source, selectors.EVENT_READ, action)

    def forget(self, source: Any) -> None:
        """Stops watching a source, if it is watched."""
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def drop(self, source: Any) -> None:
        """Stops watching a socket or a file, and closes it. Either may have been done already."""
        with suppress(ValueError):  # a closed file has no number
            if source.fileno() >= 0:
                self.forget(source)
        source.close()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (when, next(self._order), action))

    def stop(self) -> None:
        self._is_running = False

    def run(self) -> None:
        """Runs until `stop`. It can be called again after an action has raised."""
        last = time.monotonic()
        sources = self._selector.get_map()
        while self._is_running:
            events = self._selector.select(self._time_to_wait())
            now = time.monotonic()
            self.now += min(now - last, _MAX_STEP)
            last = now
            for key, _ in events:
                if self._is_running and sources.get(key.fd) is key:  # an earlier action may have dropped it
                    key.data()
            while self._is_running and self._timers and self._timers[0][0] <= self.now:
                _, _, action = heapq.heappop(self._timers)
                action()

    def close(self) -> None:
        self._selector.close()

    def _time_to_wait(self) -> float | None:
        if not self._timers:
            return None
        return min(_MAX_WAIT, max(0.0, self._timers[0][0] - self.now))


class Alarm:
    """Wakes a state machine at its next deadline. It may also ring for a deadline that has since moved."""

    def __init__(self, loop: Loop, ring: Callable[[], object]) -> None:
        self._loop = loop
        self._ring = ring
        self._times: set[float] = set()

    def set(self, when: float | None) -> None:
        if when is not None and all(when < other for other in self._times):
            self._times.add(when)
            self._loop.at(when, partial(self._due, when))

    def _due(self, when: float) -> None:
        self._times.remove(when)
        self._ring()
