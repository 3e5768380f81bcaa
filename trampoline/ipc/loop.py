"""A small event loop. asyncio would cost every task its import time and memory."""

import heapq
import itertools
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .channel import Channel
from .messages import Message

_RETRY = 0.01


class Loop:
    def __init__(self) -> None:
        self.now = 0.0  # seconds; it keeps time only while a timer is set, and not while the job is suspended
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._running = True

    def on_readable(self, source: Any, action: Callable[[], object]) -> None:
        self.forget(source)
        self._selector.register(source, selectors.EVENT_READ, action)

    def listen(
        self, channel: Channel, received: Callable[[Message], object], lost: Callable[[OSError], object]
    ) -> Callable[[], None]:
        """Returns the function that reads the channel, for a caller that cannot wait for the next turn."""

        def read() -> None:
            try:
                messages = channel.receive() if channel.fileno() >= 0 else []
            except OSError as error:
                self.drop(channel)
                lost(error)
            else:
                for message in messages:
                    received(message)

        channel.socket.setblocking(False)
        self.on_readable(channel, read)
        return read

    def send(self, channel: Channel, message: Message | bytes) -> None:
        """Never blocks, so a stopped peer holds up nobody else."""

        def retry() -> None:
            if channel.flush() and channel.unsent:
                self.after(_RETRY, retry)

        retrying = bool(channel.unsent)
        if channel.send(message) and channel.unsent and not retrying:
            self.after(_RETRY, retry)

    def forget(self, source: Any) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def drop(self, source: Any) -> None:
        with suppress(ValueError):  # a closed file has no number
            if source.fileno() >= 0:
                self.forget(source)
        source.close()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (when, next(self._order), action))

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        last = time.monotonic()
        sources = self._selector.get_map()
        while self._running:
            wait = min(1.0, max(0.0, self._timers[0][0] - self.now)) if self._timers else None
            events = self._selector.select(wait)
            now = time.monotonic()
            self.now += min(now - last, 2.0)  # a longer gap is a suspended job, which counts toward no deadline
            last = now
            for key, _ in events:
                if self._running and sources.get(key.fd) is key:
                    key.data()
            while self._running and self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        self._selector.close()
