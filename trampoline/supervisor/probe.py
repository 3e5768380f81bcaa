"""Taking a snapshot of one rank without disturbing it.

Boot's thread gives the stack. If it cannot get the GIL, faulthandler does, on a signal that goes to that thread:
sent to the main one, it would cut a sleep in C short.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from .. import linux
from ..ipc import messages as m
from ..ipc.loop import Loop

if TYPE_CHECKING:
    from .rank import Rank

_LOOK = 0.1  # seconds between looks for the answer
_CPU_LOOKS, _GIL_LOOKS, _DUMP_LOOKS = 2, 5, 2
_FAILURE_LOOKS = 15  # the flight recorder takes longer to read than a stack


class Probe:
    def __init__(self, loop: Loop, rank: "Rank", request: m.SnapshotWanted, send: Callable[[m.Message], None]) -> None:
        self._loop, self._rank, self._request, self._send = loop, rank, request, send
        self.answer: m.Snapshot | None = None

    def start(self) -> None:
        self._since = time.monotonic(), self._usage()[0]
        if self._rank.monitor_thread:
            self._rank.tell(self._request)
        self._loop.after(_LOOK * _CPU_LOOKS, partial(self._look, _CPU_LOOKS))

    def _look(self, looks: int) -> None:
        rank = self._rank
        if self.answer or not (rank.monitor_thread and rank.is_alive) or rank.end:
            return self._finish("running")
        if linux.stat(rank.python_pid)[:1] == ["T"]:
            return self._finish("stopped")
        if looks < (_FAILURE_LOOKS if self._request.groups else _GIL_LOOKS):
            return self._loop.after(_LOOK, partial(self._look, looks + 1))
        if linux.stat(rank.python_pid)[:1] == ["t"]:
            return self._finish("stopped")
        rank.expect_dump()
        if os.path.exists(f"/proc/{rank.python_pid}/task/{rank.monitor_thread}"):
            with suppress(OSError):
                os.kill(rank.monitor_thread, signal.SIGURG)  # Linux prefers the thread whose id this is
        self._loop.after(_LOOK * _DUMP_LOOKS, lambda: self._finish("holds the GIL", rank.take_dump()))

    def _finish(self, state: m.RankState, stack: str = "") -> None:
        rank, (cpu_seconds, memory) = self._rank, self._usage()
        counts = rank.progress.entered, rank.progress.completed
        found = self.answer or m.Snapshot(self._request.round, rank.number, state, stack, *counts)
        cpu = max(0.0, cpu_seconds - self._since[1]) / (time.monotonic() - self._since[0])
        self._send(replace(found, cpu=cpu, memory_bytes=memory, waits=rank.waits))

    def _usage(self) -> tuple[float, int]:
        """CPU seconds, and resident bytes."""
        fields = linux.stat(self._rank.python_pid) if self._rank.pid and self._rank.is_alive else []
        if not fields:
            return 0.0, 0
        ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")
