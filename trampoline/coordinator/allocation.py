"""Following the job's end time, which an administrator or a preemption may move at any moment."""

import time
from collections.abc import Callable

from ..launchers import scontrol
from ..options import Options
from ..system.commands import Commands, Outcome
from ..system.loop import Loop
from .recovery import Allocation
from .time_limit import TimeLimit

_MIN_INTERVAL, _MAX_INTERVAL = 5.0, 60.0  # seconds between two questions to Slurm's controller


class AllocationWatch:
    """Gives `changed` each of Slurm's answers. If the job has no use for its end time, it asks only once."""

    def __init__(self, loop: Loop, commands: Commands, options: Options, changed: Callable[[Allocation], None]) -> None:
        self._loop = loop
        self._commands = commands
        self._options = options
        self._changed = changed
        self._interval = _MIN_INTERVAL

    def ask(self) -> None:
        self._commands.start(scontrol.show_job_command(), scontrol.environment(), scontrol.TIMEOUT, self._answered)

    def _answered(self, outcome: Outcome) -> None:
        try:
            job = scontrol.parse_job(outcome.output)
        except scontrol.SlurmError:  # the last answer holds
            self._interval = min(2 * self._interval, _MAX_INTERVAL)
        else:
            limit, offset = None, self._loop.now - time.time()
            self._interval = _MAX_INTERVAL
            if job.start and job.end:
                limit = TimeLimit.of(job.start + offset, job.end + offset, self._options.save_time)
                self._interval = max(_MIN_INTERVAL, min((limit.warn_at - self._loop.now) / 4, _MAX_INTERVAL))
            if job.is_running:  # the end time of a cancelled job is that of the scancel
                self._changed(Allocation(limit, job.batch_host if job.is_batch else ""))
        if self._options.follows_time_limit:
            self._loop.after(self._interval, self.ask)
