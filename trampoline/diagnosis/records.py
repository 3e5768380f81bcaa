"""What is known of a rank, and of a failure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.messages import End, GroupState, Snapshot, TaskAssignment, Waits


@dataclass(slots=True)
class RankRecord:
    """One rank in one attempt. coordinator/attempt.py keeps it up to date."""

    rank: int
    host: str
    local_rank: int
    node_rank: int
    address: str
    phase: str = "python"
    hint: str = ""  # for the summary, if the rank dies in this phase
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase
    versions: dict[str, str] = field(default_factory=dict)  # by library
    end: End | None = None
    has_finished: bool = False  # its program has ended well, though its shutdown may still fail
    stderr: str = ""  # its last lines, if the console did not get them
    log: str = ""  # the path of its file for those
    groups: Sequence[GroupState] = ()
    peak_memory_bytes: int | None = None
    waits: Waits | None = None
    snapshot: Snapshot | None = None  # the latest
    run_seconds: float | None = None  # from the attempt's start to its end

    @property
    def has_process(self) -> bool:
        """Whether its supervisor may still say where it is. One whose program has ended may be shutting down."""
        is_written_off = self.end is not None and self.end.kind in ("lost", "vanished", "unwatched")
        return self.peak_memory_bytes is None and not is_written_off


@dataclass(frozen=True)
class Failure:
    """An attempt's root cause, as the report has it."""

    kind: str  # an End's, or "start-up", "stall" or "timeout"
    rank: int | None
    host: str | None
    status: int
    summary: str


@dataclass
class AttemptRecord:
    """One attempt, as the report has it."""

    started: float
    nodes: Sequence[str]  # in the order of their ranks
    spares: Sequence[str]
    failure: Failure | None = None
    reason: str | None = None
    stopped: float | None = None  # when its work ended, which may be well before its last rank did
    lost_seconds: float | None = None  # from then until the next attempt's ranks were all in the program


def latest_snapshots(ranks: Iterable[RankRecord]) -> dict[int, Snapshot]:
    return {record.rank: record.snapshot for record in ranks if record.snapshot}


def records_for(tasks: Iterable[TaskAssignment], end: End | None = None) -> list[RankRecord]:
    """A new record for each rank that these tasks run."""
    return [
        RankRecord(place.rank, task.node, place.local_rank, task.node_rank, task.address, end=end)
        for task in tasks
        if not task.is_standby
        for place in task.ranks
    ]
