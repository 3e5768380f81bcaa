"""How long one rank has made no progress, and what shows that it is not at work in some way that boot cannot see."""

from collections import deque

from ..protocol import messages as m
from ..system import processes

_RECENT_PAUSES = 20
_BUSY = 0.1  # of a core; the threads of gloo and NCCL, and our own, use far less
_CPU_RESOLUTION = 0.02  # seconds


class StillnessClock:
    """The caller gives it `moved` at each sign of progress, and `tick` about once a second."""

    def __init__(self, now: float) -> None:
        self.moved_at: float | None = None
        self._counted_to = now
        self._excused_until = now
        self._seconds = self._blocked = self._asleep = 0.0
        self._pauses: deque[float] = deque(maxlen=_RECENT_PAUSES)  # between signs of progress
        self._has_moved = True  # since the last tick
        self._sleep = _SleepWatch()

    def moved(self, now: float) -> None:
        if self.moved_at is not None:
            self._pauses.append(now - self.moved_at)
        self.moved_at = now
        self.excuse(now, max(0, self._excused_until - now))

    def excuse(self, now: float, seconds: float) -> None:
        """Starts anew, and leaves out the next `seconds`."""
        self._excused_until = self._counted_to = now + seconds
        self._seconds = self._blocked = self._asleep = 0
        self._has_moved = True

    def unblock(self) -> None:
        self._blocked = 0

    def tick(self, now: float, pid: int, is_blocked: bool) -> None:
        """Time in which the rank is stopped is no stillness, since the whole job may have been paused."""
        seconds, self._counted_to = max(0, now - self._counted_to), max(now, self._counted_to)
        if self._has_moved or not seconds:  # a rank that moves costs no look at /proc
            self._seconds += seconds
            self._has_moved = False
        elif processes.is_stopped(pid):
            self._blocked += seconds
        else:
            self._seconds += seconds
            self._blocked = self._blocked + seconds if is_blocked else 0
            has_slept = self._sleep.has_slept(pid, seconds, is_gpu_work_seen=self.moved_at is not None)
            self._asleep = self._asleep + seconds if has_slept else 0

    def read(self, step_seconds: float | None) -> m.Stillness:
        """With no optimizer, the usual step is the second longest of the latest pauses. One may be a checkpoint's."""
        usual = step_seconds or min(sorted(self._pauses)[-2:], default=0)
        return m.Stillness(self._seconds, self._blocked, self._asleep, usual)


class _SleepWatch:
    """Tells whether a process and its descendants have lain idle. A loader's workers poll, and are left out."""

    def __init__(self) -> None:
        self._wakeups: dict[int, int | None] = {}  # by pid
        self._cpu_seconds = 0.0
        self._tree = processes.ProcessTree()

    def has_slept(self, pid: int, seconds: float, is_gpu_work_seen: bool) -> bool:
        """Whether they have since the last call, `seconds` ago. One that waits for an unseen GPU may be at work."""
        before, cpu_before = self._wakeups, self._cpu_seconds
        self._look([pid, *(before.keys() - {pid})])
        if self._wakeups != before or self._cpu_seconds - cpu_before > _BUSY * seconds + _CPU_RESOLUTION:
            return False
        if not is_gpu_work_seen and any(map(processes.has_gpu_open, before)):
            return False
        # This lists all of /proc, so it is done only while those that are known sleep.
        self._look([pid, *(child for child in self._tree.descendants(pid) if not processes.is_loader_worker(child))])
        return self._wakeups.keys() == before.keys()

    def _look(self, pids: list[int]) -> None:
        stats = processes.stats(pids)
        self._wakeups = {pid: processes.wakeups(pid) for pid in stats}
        self._cpu_seconds = sum(facts.cpu_seconds for facts in stats.values())
