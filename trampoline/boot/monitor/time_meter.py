"""Where a rank's time goes: to waiting for data, to collectives, or else to compute.

The clock starts at the first optimizer step, so that start-up does not count. Until there is one, it runs from the
first batch, and until then from the first collective.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from ..stdlib import time

_RECENT_STEPS = 20


@dataclass
class Seen:
    """What the patches have counted."""

    steps: int = 0
    step_times: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS + 1))
    batches: int = 0
    graph_replays: int = 0


class Stage(IntEnum):
    PROGRAM = 0
    COLLECTIVE = 1
    BATCH = 2
    STEP = 3


class TimeMeter:
    """The program's threads add the time for data, which is measured. Our own adds samples of communication."""

    def __init__(self) -> None:
        self.stage = Stage.PROGRAM
        self.started = time.monotonic()
        self.communication_seconds = 0.0
        self.is_blind = False  # the rank has had an NCCL group that does not tell when its GPU waits
        self.in_loader_since: float | None = None  # of the main thread
        self._loader_seconds = 0.0
        self._compared_seconds = 0.0  # the part of those in which the GPU was watched too
        self._gpu_idle_seconds = 0.0

    def reach(self, stage: Stage) -> None:
        """Starts the clock anew, if the rank has not come this far before."""
        if stage > self.stage:
            self.stage, self.started = stage, time.monotonic()
            self.communication_seconds = self._loader_seconds = self._compared_seconds = self._gpu_idle_seconds = 0

    def add_communication(self, seconds: float) -> None:
        self.communication_seconds += min(seconds, time.monotonic() - self.started)

    def add_loader_call(self, seconds: float) -> None:
        self._loader_seconds += seconds

    def add_gpu_idle(self, began: float, seconds: float, idle_seconds: float) -> None:
        """Notes for how much of one call to a loader the GPU had no work."""
        if began >= self.started:
            self._compared_seconds += seconds
            self._gpu_idle_seconds += min(idle_seconds, seconds)

    def data_seconds(self) -> float:
        """The time in loaders, less the share of it in which the GPU still had work. An open call counts whole."""
        idle_share = self._gpu_idle_seconds / self._compared_seconds if self._compared_seconds else 1
        since = self.in_loader_since
        return self._loader_seconds * idle_share + (time.monotonic() - max(since, self.started) if since else 0)


meter, seen = TimeMeter(), Seen()
