"""Taking a snapshot of one rank without disturbing it.

Boot's thread gives the stack. If it cannot get the GIL, py-spy reads the rank's memory from outside, and neither stops
nor signals it. Nothing ever reads another thread's frames inside the rank without the GIL: that can crash it.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from io import FileIO

from ..diagnosis import stacks
from ..protocol import messages as m
from ..system import processes
from ..system.loop import Loop

_CPU_TIME = 0.2  # seconds over which the use of the CPU is measured
_LOOK = 0.1  # seconds between looks for the answer, after that
_ANSWER_WAIT = 0.5
_FAILURE_ANSWER_WAIT = 1.5  # the flight recorder takes longer to read than a stack
_PY_SPY_WAIT = 0.8


class Probe:
    """Gives `done` a snapshot, whatever the rank is doing.

    `blank` is the one for a rank that says nothing. `can_answer` tells whether boot's answer is still to be expected.
    `note_helper` gets py-spy's pid, with True at its start and False at its end.
    """

    def __init__(
        self,
        loop: Loop,
        pid: int | None,
        blank: m.Snapshot,
        can_answer: Callable[[], bool],
        note_helper: Callable[[int, bool], None],
        done: Callable[[m.Snapshot], None],
    ) -> None:
        self._loop = loop
        self._pid = pid
        self._blank = blank
        self._can_answer = can_answer
        self._note_helper = note_helper
        self._done = done
        self._answer: m.Snapshot | None = None
        self._started = time.monotonic()
        self._first_stat = self._stat()

    def start(self, is_for_failure: bool) -> None:
        self._deadline = self._loop.now + (_FAILURE_ANSWER_WAIT if is_for_failure else _ANSWER_WAIT)
        self._loop.after(_CPU_TIME, self._look)

    def answered(self, snapshot: m.Snapshot) -> None:
        self._answer = snapshot

    def _look(self) -> None:
        facts = self._stat()
        is_late = self._loop.now >= self._deadline
        if self._answer or not (facts and self._pid and self._can_answer()):
            self._finish("running")
        elif facts.state == "T" or (is_late and facts.is_stopped):  # under strace, it is "t" only for moments
            self._finish("stopped")
        elif is_late:
            PySpy(self._loop, self._pid, self._note_helper, lambda stack: self._finish("holds the GIL", stack)).start()
        else:
            self._loop.after(_LOOK, self._look)

    def _finish(self, state: m.RankState, stack: str = "") -> None:
        snapshot = self._answer or replace(self._blank, state=state, stack=stack)
        if self._first_stat and (facts := self._stat()):
            cpu = max(0.0, facts.cpu_seconds - self._first_stat.cpu_seconds) / (time.monotonic() - self._started)
            snapshot = replace(snapshot, cpu=cpu, memory_bytes=facts.resident_bytes)
        self._done(snapshot)

    def _stat(self) -> processes.Stat | None:
        return processes.stat(self._pid) if self._pid else None


class PySpy:
    """One run of `py-spy dump`. `done` gets the main thread's stack, or "" if py-spy is absent, refused or slow."""

    def __init__(
        self, loop: Loop, target: int, note_helper: Callable[[int, bool], None], done: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._target = target
        self._note_helper = note_helper
        self._done = done
        self._output = b""

    def start(self) -> None:
        try:
            self._spawn()
        except OSError:
            self._done("")
            return
        self._note_helper(self._pid, True)
        self._loop.on_readable(self._pipe, self._read)
        self._loop.after(_PY_SPY_WAIT, self._give_up)

    def _spawn(self) -> None:
        beside_the_wrapper = shutil.which("py-spy", path=os.path.dirname(sys.executable))
        argv = ["py-spy", "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(self._target)]
        reader, writer = os.pipe()
        self._pipe = FileIO(reader)
        with FileIO(writer, "w"):
            streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
            self._pid = os.posix_spawnp(beside_the_wrapper or "py-spy", argv, os.environ, file_actions=streams)

    def _read(self) -> None:
        if data := self._pipe.read(1 << 16):
            self._output += data
        else:
            self._finish()

    def _give_up(self) -> None:
        if not self._pipe.closed:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            self._finish()

    def _finish(self) -> None:
        self._loop.drop(self._pipe)
        self._note_helper(self._pid, False)
        self._done(stacks.from_py_spy(self._output, self._target))
