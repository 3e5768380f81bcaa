"""Taking a snapshot of one rank without disturbing it.

Boot's thread gives the stack, and outside_stacks.py adds what that thread cannot. Nothing ever reads another thread's
frames inside the rank without the GIL: that can crash it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..protocol import messages as m
from ..system import processes
from ..system.commands import Commands
from ..system.loop import Loop
from .outside_stacks import StackReader

_CPU_TIME = 0.2  # seconds over which the use of the CPU is measured
_LOOK = 0.1  # seconds between looks for the answer, after that
_ANSWER_SHARE = 0.4  # of the time, for boot's answer; the rest is for py-spy


@dataclass(frozen=True)
class Finding:
    answer: m.Snapshot | None
    state: m.RankState
    stack: str
    cpu: float
    memory_bytes: int
    peak_memory_bytes: int


class Probe:
    """Gives `done` a finding within `seconds`, whatever the rank is doing.

    `can_answer` tells whether boot's answer is still to be expected. A script's CPU use and memory include those of the
    processes below it.
    """

    def __init__(
        self,
        loop: Loop,
        commands: Commands,
        pid: int,
        is_script: bool,
        seconds: float,
        can_answer: Callable[[], bool],
        done: Callable[[Finding], None],
    ) -> None:
        self._loop = loop
        self._commands = commands
        self._pid = pid
        self._answer_by = loop.now + seconds * _ANSWER_SHARE
        self._deadline = loop.now + seconds
        self._can_answer = can_answer
        self._done = done
        self._answer: m.Snapshot | None = None
        self._started = time.monotonic()
        self._first_stats = processes.stats([pid, *(processes.descendants(pid) if is_script else ())])

    def start(self) -> None:
        self._loop.after(_CPU_TIME, self._look)

    def answered(self, snapshot: m.Snapshot) -> None:
        self._answer = snapshot

    def _look(self) -> None:
        facts = processes.stat(self._pid)
        is_late = self._loop.now >= self._answer_by
        if not facts:
            self._finish("running", self._answer.stack if self._answer else "")
        elif self._answer:
            self._read_stacks("running", self._answer.stack)
        elif facts.state == "T" or (is_late and facts.is_stopped):  # under strace, it is "t" only for moments
            self._read_stacks("stopped", None)
        elif not self._can_answer():
            self._read_stacks("running", None)
        elif is_late:
            self._read_stacks("holds the GIL", None)
        else:
            self._loop.after(_LOOK, self._look)

    def _read_stacks(self, state: m.RankState, own: str | None) -> None:
        StackReader(self._loop, self._commands, self._pid, own, self._deadline, partial(self._finish, state)).start()

    def _finish(self, state: m.RankState, stack: str) -> None:
        if self._answer and state != "running":  # it has come after all
            state, stack = "running", self._answer.stack
        stats = processes.stats(self._first_stats)
        cpu_seconds = sum(
            max(0, facts.cpu_seconds - self._first_stats[pid].cpu_seconds) for pid, facts in stats.items()
        )
        cpu = cpu_seconds / (time.monotonic() - self._started)
        memory = sum(facts.resident_bytes for pid, facts in stats.items() if not processes.is_loader_worker(pid))
        self._done(Finding(self._answer, state, stack, cpu, memory, max(map(processes.peak_memory, stats), default=0)))
