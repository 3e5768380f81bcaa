"""How long a rank waits for a free core, from the scheduler's statistics in /proc."""

import os
import time
from contextlib import suppress

from ..files import read_text


class RunQueueMeter:
    def __init__(self) -> None:
        self._first: tuple[float, dict[int, float]] | None = None

    def share(self, pid: int) -> float:
        """Of the time since the first call. The main thread also waits for its slowest worker, as under OpenMP."""
        now, queued = time.monotonic(), _seconds_queued(pid)
        since, before = self._first = self._first or (now, queued)
        gained = {thread: total - before.get(thread, 0) for thread, total in queued.items()}
        seconds = gained.pop(pid, 0) + max(gained.values(), default=0)
        return min(1, seconds / (now - since)) if now > since else 0


def _seconds_queued(pid: int) -> dict[int, float]:
    found = {}
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if fields := read_text(f"/proc/{pid}/task/{thread}/schedstat").split():
                found[int(thread)] = int(fields[1]) / 1e9
    return found
