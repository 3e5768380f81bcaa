"""Whether a signal is for the job, warns of its time limit, or concerns one node. There is no I/O here."""

import math

from ..options import Options
from .state import SIGNAL_SPREAD
from .time_limit import TimeLimit

_ALWAYS_WARNINGS = ("SIGUSR1", "SIGUSR2", "SIGXCPU")  # other signals warn of the time limit only when that is near
_OF_A_SHUTDOWN = ("SIGTERM", "SIGHUP")
_TERM_SPREAD = 2.0  # seconds in which a SIGTERM that is meant for the whole job reaches all of its pods


def is_warning(name: str, limit: TimeLimit | None, now: float) -> bool:
    return name in _ALWAYS_WARNINGS or (limit is not None and limit.is_near(now))


class OutsideSignals:
    """Sorts each signal by whom it has reached. The scheduler's reaches all tasks at once."""

    def __init__(self, options: Options) -> None:
        self.signalled_until = -math.inf  # the end of the window of the latest signal to the whole job
        self.warned_until = -math.inf  # likewise, of the latest that counts as a warning
        self.shutting_down: set[int] = set()  # tasks that have had SIGTERM or SIGHUP, but too few to mean the job
        self.leavers: set[int] = set()  # tasks that can be started again, and have had SIGTERM, as a deleted pod has
        self.leave_at = math.inf  # from when on it is clear that the other tasks will not have it too
        self._options = options
        self._shutdown_since = -math.inf
        self._tasks_then = 0  # how many the job had at that time; those that shut down are soon gone

    def is_for_the_job(self, member: int, name: str, tasks: int, now: float) -> bool:
        """Notes one task's signal. `tasks` is how many the job has."""
        options = self._options
        if options.rejoins and name == "SIGTERM" and not options.follows_time_limit:
            if not self.leavers:
                self.leave_at = now + _TERM_SPREAD
            self.leavers.add(member)
            if len(self.leavers) == tasks:
                self.leavers.clear()
            return not self.leavers
        if options.can_recover and name in _OF_A_SHUTDOWN:
            if now > self._shutdown_since + SIGNAL_SPREAD:
                self._shutdown_since, self._tasks_then, self.shutting_down = now, tasks, set()
            self.shutting_down.add(member)
            return len(self.shutting_down) > self._tasks_then / 2
        return True

    def open_window(self, name: str, limit: TimeLimit | None, now: float) -> None:
        self.signalled_until = now + self._options.signal_window
        if limit and now >= limit.warn_at:
            self.warned_until = max(self.signalled_until, limit.end)
        elif is_warning(name, limit, now):
            self.warned_until = self.signalled_until
