"""Descriptors of ours in the program's process, where the program may close them and reuse their numbers."""

import fcntl
import resource
from contextlib import suppress

from ..stdlib import os

_HIGHEST = 4096  # a higher number would enlarge the table that every fork copies
_ROOM = 16


class PrivateFd:
    """Moves a descriptor above the numbers that the program's files get, since faulthandler writes without a check."""

    def __init__(self, fd: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = min(hard, min(soft, _HIGHEST) + _ROOM)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
        self._fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, limit - _ROOM)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        self._file = os.fstat(fd)
        os.close(fd)

    def get(self) -> int | None:
        """The number, if it still stands for the same file."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._file):
                return self._fd
        return None

    def close(self) -> None:
        if fd := self.get():
            os.close(fd)
