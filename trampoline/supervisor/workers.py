"""One attempt's ranks in one task, and how they are stopped after a failure."""

import os
import signal
from collections.abc import Callable, Container, Sequence
from contextlib import suppress

from .. import linux
from ..ipc import messages as m
from ..ipc.loop import Loop
from .rank import Rank
from .spawn import RankSpec

_SHUTDOWN = 3.0  # seconds for the interpreter's shutdown, which comes between Finalizing and MPI_Finalize


class WorkerGroup:
    """`helpers` gives the pids of the supervisor's children that belong to no attempt."""

    def __init__(
        self, loop: Loop, spec: RankSpec, ranks: Sequence[Rank], helpers: Callable[[], Container[int | None]]
    ) -> None:
        self._loop, self._spec, self._helpers = loop, spec, helpers
        self.ranks = ranks
        self.stop: m.Stop | None = None
        self.is_replaced = False  # by the next attempt, whose processes this one's timers must spare
        self.term_until = 0.0  # the end of the window of a SIGTERM from outside
        self._terminated: set[int] = set()  # processes that have had their SIGTERM
        self._killing = False

    def living(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.is_alive]

    def begin_stop(self, stop: m.Stop) -> None:
        self.stop, config = stop, self._spec.config
        for rank in self.living():
            rank.tell(stop)
        # Before the program there is nothing to save. An unwatched rank exits by itself, with the right status.
        delay = stop.delay if any(rank.phase.name == "program" for rank in self.ranks) else 2 * (not config.watched)
        self._loop.after(delay, self._terminate)
        self._loop.after(delay + config.options.kill_after, self._kill)

    def abandon_finalize(self) -> None:
        for rank in self.living():
            if rank.finalizing:
                self._loop.after(_SHUTDOWN, rank.abandon_finalize)

    def clear_leftovers(self) -> bool:
        """End what the ranks of a failed attempt have left behind. Returns whether any is still there."""
        leftovers = self._descendants() if self.stop else []
        self._kill() if self._killing else self._send_term(leftovers)
        return bool(leftovers)

    def _terminate(self) -> None:
        self.abandon_finalize()
        if self._loop.now >= self.term_until:
            for rank in self.living():
                if not rank.end:  # one that is already on its way out may finish its shutdown
                    rank.signal(signal.SIGTERM)
                    self._terminated.add(rank.pid or 0)
            self._send_term([] if self._spec.boots else self._descendants())

    def _kill(self) -> None:
        self._killing = True
        for rank in self.living():
            rank.signal(signal.SIGKILL)
        for pid in self._descendants():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _send_term(self, pids: list[int]) -> None:
        for pid in set(pids) - self._terminated:
            self._terminated.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _descendants(self) -> list[int]:
        """A daemon that has left the process group would outlive a job with no wrapper too, but not a restart."""
        helpers = self._helpers()
        found = [] if self.is_replaced else [pid for pid in linux.descendants(os.getpid()) if pid not in helpers]
        if self.stop and self.stop.restarts:
            return found
        return [pid for pid in found if linux.stat(pid)[2:3] == [str(os.getpgrp())]]
