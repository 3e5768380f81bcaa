"""A small event loop. asyncio would cost every rank its import time and memory."""

import heapq
import itertools
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .wire import Channel, Message


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._now = 0.0
        self._running = True

    def on_readable(self, source: Any, action: Callable[[], object]) -> None:
        self.forget(source)
        self._selector.register(source, selectors.EVENT_READ, action)

    def listen(self, channel: Channel, heard: Callable[[Message], object], lost: Callable[[OSError], object]) -> None:
        def read() -> None:
            try:
                messages = channel.receive()
            except OSError as error:
                self.drop(channel)
                lost(error)
            else:
                for message in messages:
                    heard(message)

        self.on_readable(channel, read)

    def forget(self, source: Any) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def drop(self, source: Any) -> None:
        if source.fileno() >= 0:
            self.forget(source)
            source.close()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (self._now + seconds, next(self._order), action))

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        last = time.monotonic()
        sources = self._selector.get_map()
        while self._running:
            wait = min(1.0, max(0.0, self._timers[0][0] - self._now)) if self._timers else None
            events = self._selector.select(wait)
            # A longer gap is a suspended job, and that time counts toward no deadline.
            now = time.monotonic()
            self._now += min(now - last, 2.0)
            last = now
            for key, _ in events:
                if self._running and sources.get(key.fd) is key:
                    key.data()
            while self._running and self._timers and self._timers[0][0] <= self._now:
                heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        self._selector.close()
