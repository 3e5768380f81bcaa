"""Holding back the exit of a failed job's tasks until each has written its output.

`srun -K` and mpirun kill all tasks once one has exited badly. That would take a task's backlog with it.
"""

from collections.abc import Callable


class ExitGate:
    """Knows which tasks have a backlog, and calls back once none has."""

    def __init__(self) -> None:
        self._writing: set[int] = set()
        self._let_exit: Callable[[], None] | None = None

    def note(self, member: int, has_backlog: bool) -> None:
        if has_backlog:
            self._writing.add(member)
        else:
            self._writing.discard(member)
            self._check()

    def when_written(self, let_exit: Callable[[], None]) -> None:
        self._let_exit = let_exit
        self._check()

    def give_up(self) -> None:
        """Ends a wait that is under way. The reader may never come back."""
        if self._let_exit:
            self._writing.clear()
            self._check()

    def _check(self) -> None:
        if self._let_exit and not self._writing:
            let_exit, self._let_exit = self._let_exit, None
            let_exit()
