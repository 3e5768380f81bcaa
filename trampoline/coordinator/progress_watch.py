"""The coordinator's regular look at all ranks: for the job's record, --stall-warning and --stall-timeout."""

import math
from collections.abc import Callable, Sequence

from ..diagnosis import stacks, stalls, summary
from ..diagnosis.records import RankRecord
from ..errors import log
from ..options import Options
from ..system.loop import Loop
from .survey import Snapshots, Survey

_RECORD_INTERVAL = 60.0  # seconds
_RANKS_A_SECOND = 200  # a very large job is asked less often, since each answer costs the coordinator time
_WAIT = 3.0  # seconds for the answers


class ProgressWatch:
    """Asks again as soon as a limit could have been reached.

    `running` gives the ranks, or none while the job starts or is being stopped. `stalled` gets the snapshots of a job
    that has reached --stall-timeout. `save_record` is called at most once a minute.
    """

    def __init__(
        self,
        loop: Loop,
        options: Options,
        survey: Survey,
        running: Callable[[], Sequence[RankRecord]],
        stalled: Callable[[Snapshots], None],
        save_record: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._options = options
        self._survey = survey
        self._running = running
        self._stalled = stalled
        self._save_record = save_record
        self._saved_at = loop.now
        self._has_warned = False  # of the present stillness
        self._warned_at: set[frozenset[str]] = set()

    def start(self) -> None:
        self._look_again(still=0, stalled=0)

    def _look(self) -> None:
        if ranks := self._running():
            self._survey.take(ranks, _WAIT, lambda snapshots: self._judge(ranks, snapshots))
        else:
            self._look_again(still=0, stalled=0)

    def _judge(self, ranks: Sequence[RankRecord], snapshots: Snapshots) -> None:
        if ranks is not self._running():
            self._look_again(still=0, stalled=0)
            return
        options = self._options
        still, stalled = stalls.still_for(snapshots.values()), stalls.stalled_for(snapshots.values())
        has_all_answers = all(record.rank in snapshots or not record.has_process for record in ranks)
        is_overdue = 0 < options.stall_warning <= still
        if options.stall_timeout and stalled >= options.stall_timeout and has_all_answers:
            self._stalled(snapshots)
        elif is_overdue and not self._has_warned:
            self._warn(ranks, snapshots)
        self._has_warned = is_overdue
        self._look_again(still, stalled)

    def _warn(self, ranks: Sequence[RankRecord], snapshots: Snapshots) -> None:
        """A pause that comes again at the same lines, such as a long evaluation, gets no second warning."""
        lines = frozenset(stacks.where(snapshot.stack).partition(" > ")[0] for snapshot in snapshots.values())
        if lines not in self._warned_at:
            self._warned_at.add(lines)
            log(summary.stall_warning(ranks, snapshots))

    def _look_again(self, still: float, stalled: float) -> None:
        now, options = self._loop.now, self._options
        interval = max(_RECORD_INTERVAL, len(self._running()) / _RANKS_A_SECOND)
        if now >= self._saved_at + interval:
            self._saved_at = now
            self._save_record()
        pause = min(
            self._saved_at + interval - now,
            _time_left(options.stall_warning, still),
            _time_left(options.stall_timeout, stalled),
        )
        self._loop.after(max(pause, options.progress_interval), self._look)


def _time_left(limit: float | None, seconds: float) -> float:
    """The least time in which a limit can be reached. One that is behind takes new progress first."""
    if not limit:
        return math.inf
    return limit - seconds if seconds < limit else limit
