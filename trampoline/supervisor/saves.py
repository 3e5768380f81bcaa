"""Seeing whether a task that is being stopped is still saving."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ..system import files
from .state import Inspected

if TYPE_CHECKING:  # only a job that fails pays for this import
    from ..system.writes import WriteWatch


class SaveWatch:
    """Looks at one attempt's processes.

    The coordinator tells all tasks of a save. Once it is lost, they tell each other through a file in the home
    directory, so that the task which cancels Slurm's step does not cut a save short.
    """

    def __init__(self) -> None:
        self._writes: WriteWatch | None = None
        self._news = ""  # the file's text at the last look
        self._own_file: str | None = None

    def look(self, pids: Sequence[int], ranks: Mapping[int, int], node: str) -> Inspected:
        """`pids` are the processes that are to be stopped, and `ranks` gives the rank of those that are one."""
        from ..system.writes import WriteWatch

        self._writes = self._writes or WriteWatch()
        write = self._writes.look({*pids, *ranks})
        if not (write and write.is_certain):
            return Inspected(has_processes=bool(pids), has_open_file=write is not None)
        who = f"rank {ranks[write.pid]}" if write.pid in ranks else f"process {write.pid}"
        return Inspected(has_processes=bool(pids), saving=f"{who} on {node} is still writing {write.path or 'files'}")

    def tell_other_tasks(self, run: str) -> None:
        self._own_file = _path(run)
        with suppress(OSError):
            files.write_shared(self._own_file, os.urandom(8).hex())

    def have_others_saved(self, run: str) -> bool:
        """Whether any task has called `tell_other_tasks` since the last call of this."""
        before, self._news = self._news, files.read_shared(_path(run))
        return self._news not in ("", before)

    def close(self) -> None:
        if self._own_file:
            files.remove(self._own_file)


def _path(run: str) -> str:
    return f"{files.state_directory()}/{run}.saving"
