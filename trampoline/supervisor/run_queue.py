"""How long a rank waits for a free core, from the scheduler's statistics in /proc."""

import time

from ..system import processes
from ..system.files import read_text


class RunQueueMeter:
    """Measures one process, from the first call on."""

    def __init__(self) -> None:
        self._first: tuple[float, dict[int, float]] | None = None

    def share(self, pid: int) -> float:
        """The share of the time spent waiting. The main thread also waits for its slowest worker, as under OpenMP."""
        now, queued = time.monotonic(), _seconds_queued(pid)
        self._first = self._first or (now, queued)
        since, before = self._first
        gained = {thread: total - before.get(thread, 0) for thread, total in queued.items()}
        seconds = gained.pop(pid, 0) + max(gained.values(), default=0)
        return min(1, seconds / (now - since)) if now > since else 0


def _seconds_queued(pid: int) -> dict[int, float]:
    found = {}
    for thread in processes.threads(pid):
        if fields := read_text(f"/proc/{pid}/task/{thread}/schedstat").split():
            found[thread] = int(fields[1]) / 1e9
    return found
