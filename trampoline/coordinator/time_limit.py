"""What is due when, before the job's time limit. There is no I/O here."""

from dataclasses import dataclass

_STOP_LEAD = 30.0  # seconds; the job's own --signal has nearly always come by then
_REQUEUE_LEAD = 3.0  # Slurm never ends a job early, and one that it has ended no longer counts as running
_WARNING_LEAD = 3600.0  # a SIGTERM before that is no warning of the limit, but somebody's wish to end the job
_SLURMS_ERROR = 60.0  # it may send the job's own --signal that much early


@dataclass(frozen=True)
class TimeLimit:
    """Times are those of the coordinator's loop."""

    end: float
    lead: float  # how long before the end the ranks get --save-signal

    @staticmethod
    def of(start: float, end: float, save_time: float) -> "TimeLimit":
        """A job that would spend most of its time after the warning gets it for the last quarter instead."""
        length = end - start
        return TimeLimit(end, save_time if save_time <= length / 2 else length / 4)

    @property
    def warn_at(self) -> float:
        return self.end - self.lead

    @property
    def stop_at(self) -> float:
        """When the ranks that still run are stopped. As after a failure, that waits for any save."""
        return self.end - min(_STOP_LEAD, self.lead / 2)

    @property
    def requeue_at(self) -> float:
        """When the job is requeued even if a save is still under way, which the limit would now cut short anyway."""
        return self.end - min(_REQUEUE_LEAD, self.lead / 4)

    def is_near(self, now: float) -> bool:
        return now >= self.end - max(_WARNING_LEAD, self.lead + _SLURMS_ERROR)
