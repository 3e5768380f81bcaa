"""What the coordinator has heard from the ranks of one attempt. There is no I/O here."""

import time
from collections import Counter
from collections.abc import Mapping

from ..diagnosis import summary
from ..diagnosis.records import RankRecord, records_for
from ..protocol import messages as m
from .group_roll import GroupRoll


class Attempt:
    """Keeps a record of each rank, and matches up the calls in which all ranks must meet."""

    def __init__(self, assignments: Mapping[int, m.TaskAssignment]) -> None:
        self.assignments = {member: task for member, task in assignments.items() if not task.is_standby}
        self.ranks: list[RankRecord] = records_for(assignments.values())
        self.groups = GroupRoll(len(self.ranks))
        self._began = time.monotonic()
        self._blamed: int | None = None
        self._loaded: Counter[str] = Counter()  # how many ranks have each library
        self._inits: dict[int, m.Initializing] = {}  # by rank
        self._barrier: dict[int, m.PmiBarrier] = {}  # by member

    def member_of(self, rank: int) -> int:
        return next(member for member, task in self.assignments.items() if task.ranks[-1].rank >= rank)

    def running_ranks(self, member: int) -> list[int]:
        return [place.rank for place in self.assignments[member].ranks if not self.ranks[place.rank].end]

    def note(self, message: m.Message) -> str:
        """Puts what a message says of a rank into its record. Returns a warning, if that gives cause for one."""
        match message:
            case m.PhaseChanged(rank, name, hint, seconds):
                record = self.ranks[rank]
                record.phase, record.hint, record.seconds = name, hint, seconds
            case m.Loaded(rank, library, version):
                self.ranks[rank].versions[library] = version
                self._loaded[library] += 1
                if self._loaded[library] == len(self.ranks):
                    return summary.version_warning(self.ranks, library)
            case m.Snapshot(_, rank):
                self.ranks[rank].snapshot = message
            case m.Overdue(rank, groups):
                self.ranks[rank].groups = groups
            case m.Initialized(rank):
                self._inits.pop(rank, None)
            case m.Usage(rank, peak_memory_bytes, waits):
                self.ranks[rank].peak_memory_bytes, self.ranks[rank].waits = peak_memory_bytes, waits
            case m.RankEnded():
                self._note_end(message)
        return ""

    def fix_end(self, rank: int, end: m.End) -> None:
        """Keeps the end for which a rank is blamed, whatever it reports later."""
        self._blamed = rank
        self.ranks[rank].end = end

    def enter_init(self, call: m.Initializing) -> list[m.Initializing]:
        """Notes a program's own `init_process_group`. Once all ranks wait in one, returns their calls in order."""
        self._inits[call.rank] = call
        if len(self._inits) < len(self.ranks):
            return []
        return [self._inits[rank] for rank in range(len(self.ranks))]

    def is_still_in(self, calls: list[m.Initializing]) -> bool:
        return all(self._inits.get(call.rank) is call for call in calls)

    def enter_barrier(self, member: int, barrier: m.PmiBarrier) -> m.PmiBarrier | None:
        """Notes a task in PMI's barrier. Once all are there, returns the reply, which has all their keys."""
        self._barrier[member] = barrier
        if len(self._barrier) < len(self.assignments):
            return None
        entered, self._barrier = self._barrier, {}
        return m.PmiBarrier({key: value for one in entered.values() for key, value in one.keys.items()})

    def _note_end(self, ended: m.RankEnded) -> None:
        record = self.ranks[ended.rank]
        record.groups = ended.groups or record.groups
        record.seconds = ended.seconds or record.seconds
        record.stderr, record.log = ended.stderr, ended.log
        record.run_seconds = record.run_seconds or time.monotonic() - self._began
        record.has_finished |= ended.end.kind == "exit" and not ended.end.status
        if ended.rank != self._blamed:
            record.end = ended.end
