"""Which processes are the ranks' own, and so the supervisor's to stop.

A task may have had children before it became the wrapper: the `gzip` of `> >(gzip >log.gz)`, or the sidecar of
`sidecar & exec trampoline ...`. They and their descendants are left alone. Since every orphan passes to the supervisor,
parentage cannot tell theirs from the ranks'. So in such a task the ranks get a variable, which their orphans inherit.
"""

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress

from ..system import processes

_MARK = "_TRAMPOLINE_TASK"


class Descendants:
    """Finds and signals the processes below the supervisor that stem from a rank."""

    def __init__(self) -> None:
        self._mark: str | None = None  # None where every child stems from a rank
        self._terminated: set[int] = set()

    def mark_from_here(self) -> None:
        """Call it before the first rank or helper is started."""
        if _has_children() or os.getpid() == 1:  # PID 1 inherits a whole container's orphans
            self._mark = os.environ[_MARK] = os.urandom(8).hex()

    @property
    def may_have_others(self) -> bool:
        """Whether a process below the supervisor may stem from no rank."""
        return self._mark is not None

    def contains(self, pid: int, ranks: Collection[int]) -> bool:
        """Whether a process is one of these ranks, or stems from one."""
        lineage = processes.lineage(pid)
        if os.getpid() not in lineage[1:]:
            return pid in ranks
        return self._stems_from_a_rank(lineage[lineage.index(os.getpid()) - 1], ranks)

    def find(self, ranks: Collection[int], helpers: Collection[int | None], with_daemons: bool) -> list[int]:
        """The ranks and their descendants. A daemon is one that has left the task's process group."""
        found: dict[int, processes.Stat] = {}
        for pid, facts in processes.descendants(os.getpid()).items():
            if facts.parent == os.getpid():
                is_ours = pid not in helpers and self._stems_from_a_rank(pid, ranks)
            else:
                is_ours = facts.parent in found
            if is_ours:
                found[pid] = facts
        self._terminated &= found.keys()
        return [pid for pid, facts in found.items() if with_daemons or facts.group == os.getpgrp()]

    def note_terminated(self, pids: Iterable[int | None]) -> None:
        """These have had their SIGTERM."""
        self._terminated.update(pid for pid in pids if pid)

    def terminate(self, pids: Iterable[int]) -> None:
        """Sends SIGTERM to each that has not had it."""
        fresh = set(pids) - self._terminated
        self._terminated |= fresh
        self.send(fresh, signal.SIGTERM)

    def send(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, number)

    def _stems_from_a_rank(self, child: int, ranks: Collection[int]) -> bool:
        return self._mark is None or child in ranks or processes.environment(child).get(_MARK) == self._mark


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
