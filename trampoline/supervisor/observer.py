"""What a supervisor knows of where one rank is, and of its progress.

It always has a recent snapshot, since a scheduler's SIGTERM kills the rank before anyone could ask.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..protocol import messages as m
from ..system import processes
from ..system.commands import Commands
from ..system.loop import Loop
from .run_queue import RunQueueMeter
from .stillness import StillnessClock

if TYPE_CHECKING:  # only a job that is asked pays for this import
    from .probe import Finding, Probe

_CLOSER_LOOK_AFTER = 10.0  # seconds of stillness after which the rank's loader workers and children are read too
_CLOSER_LOOK_TIME = 5.0


class Observer:
    """Follows one rank. `pid` gives its Python's pid, and `tell` sends boot a message."""

    def __init__(
        self, loop: Loop, commands: Commands, rank: int, pid: Callable[[], int], tell: Callable[[m.Message], None]
    ) -> None:
        self.waits: m.Waits | None = None
        self.can_answer = False  # boot's thread is there
        self._loop = loop
        self._commands = commands
        self._pid = pid
        self._tell = tell
        self._latest = m.Snapshot(m.UNASKED, rank, "running", "", 0, 0, has_counts=False)
        self._counted_at = loop.now  # when boot has given its counts
        self._clock = StillnessClock(loop.now)
        self._run_queue = RunQueueMeter()
        self._probes: dict[int, Probe] = {}  # by round
        self._own_rounds = itertools.count(m.UNASKED - 1, -1)
        self._has_looked_closer = False
        self._is_script = False
        self._is_over = False

    def start(self, interval: float, is_script: bool) -> None:
        """Call it when the rank has reached the program."""
        self._is_script = is_script
        self._clock.excuse(self._loop.now, 0)
        self._tick(interval)

    def stop(self) -> None:
        self._is_over = True

    def excuse(self, seconds: float) -> None:
        """Stillness starts anew, but only after this long."""
        self._clock.excuse(self._loop.now, seconds)

    def note_waits(self, waits: m.Waits) -> None:
        self.waits = replace(waits, starved=self._run_queue.share(self._pid()))

    def note_snapshot(self, snapshot: m.Snapshot) -> None:
        """Takes one of boot's. While the rank stays where it was, what has been found below it is kept."""
        before = self._latest
        if snapshot.moves != before.moves:
            self._clock.moved(self._loop.now)
        if not snapshot.is_blocked:
            self._clock.unblock()
        has_stayed = snapshot.moves == before.moves and before.stack.startswith(f"{snapshot.stack}\n[")
        stack = before.stack if has_stayed or not snapshot.stack else snapshot.stack
        self._latest = replace(snapshot, stack=stack, groups=(), peak_memory_bytes=before.peak_memory_bytes)
        self._counted_at = self._loop.now
        if probe := self._probes.get(snapshot.round):
            probe.answered(snapshot)

    def has_moved_since(self, moment: float) -> bool:
        return self._clock.moved_at is not None and self._clock.moved_at > moment

    def latest(self, number: int = m.UNASKED) -> m.Snapshot:
        """The last that is known, with its times brought up to date."""
        work = self._latest.work
        if work.seconds_since_step is not None:
            work = replace(work, seconds_since_step=work.seconds_since_step + self._loop.now - self._counted_at)
        stillness = self._clock.read(work.step_seconds)
        return replace(self._latest, round=number, work=work, waits=self.waits, stillness=stillness)

    def look(self, request: m.SnapshotWanted, done: Callable[[m.Snapshot], object]) -> None:
        """Finds out where the rank is just now."""
        from .probe import Probe

        def found(finding: "Finding") -> None:
            del self._probes[request.round]
            self._note_finding(finding, pid)
            snapshot = replace(self.latest(request.round), cpu=finding.cpu, memory_bytes=finding.memory_bytes)
            done(replace(snapshot, groups=finding.answer.groups) if finding.answer else snapshot)

        pid = self._pid()
        probe = Probe(self._loop, self._commands, pid, self._is_script, request.seconds, lambda: self.can_answer, found)
        self._probes[request.round] = probe
        probe.start()
        if self.can_answer:
            self._tell(request)

    def _note_finding(self, finding: "Finding", pid: int) -> None:
        """A look that py-spy has had too little time for does not replace a fuller one. Nor does one at a dead rank."""
        if not processes.is_running(pid):
            return
        before = self._latest
        is_fuller = bool(finding.stack) and before.stack.startswith(f"{finding.stack}\n[")
        peak = max(before.peak_memory_bytes, finding.peak_memory_bytes)
        stack = before.stack if is_fuller else finding.stack
        self._latest = replace(before, state=finding.state, stack=stack, peak_memory_bytes=peak)
        if finding.state == "holds the GIL":  # boot's last word may be from before that call
            self._latest = replace(self._latest, is_blocked=False)
            self._clock.unblock()

    def _tick(self, interval: float) -> None:
        if self._is_over:
            return
        self._clock.tick(self._loop.now, self._pid(), self._latest.is_blocked and self.can_answer)
        stillness = self._clock.read(None)
        seconds = max(stillness.blocked, stillness.seconds if self._clock.moved_at else stillness.asleep)
        if seconds < _CLOSER_LOOK_AFTER:
            self._has_looked_closer = False
        elif not self._has_looked_closer:
            self._has_looked_closer = True
            self.look(m.SnapshotWanted(next(self._own_rounds), _CLOSER_LOOK_TIME), lambda _: None)
        self._loop.after(interval, lambda: self._tick(interval))
