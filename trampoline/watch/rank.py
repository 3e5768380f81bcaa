"""A rank's process, as its watcher sees it. The watcher is its child, so `wait` is of no use."""

import fcntl
import os
import re
import signal
import struct
from contextlib import suppress

from ..files import read_text
from ..launchers.process import stat
from .record import End

_PF_EXITING = 0x4
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8


class Rank:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pidfd = -1
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    def is_gone(self) -> bool:
        return os.getppid() != self._pid

    def is_dying(self) -> bool:
        fields = stat(self._pid)
        return not fields or bool(int(fields[6]) & _PF_EXITING) or self.is_gone()

    def is_suspended(self) -> bool:
        return stat(self._pid)[:1] in (["T"], ["t"])

    def handles(self, number: int) -> bool:
        """Whether the program, or a library in it, catches or ignores a signal."""
        masks = re.findall(r"Sig(?:Cgt|Ign):\s*(\w+)", read_text(f"/proc/{self._pid}/status"))
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)

    def send(self, number: int) -> None:
        if not self.is_gone():
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def end(self) -> End:
        """How a dying rank ends. /proc tells until the launcher reaps it, and after that only Linux 6.15 on."""
        fields = stat(self._pid)
        status = int(fields[49]) if len(fields) > 49 else self._reaped_status()
        if status is None:
            return End("vanished", 128 + signal.SIGKILL)
        if os.WIFSIGNALED(status):
            return End("signal", 128 + os.WTERMSIG(status))
        return End("exit", os.WEXITSTATUS(status))

    def _reaped_status(self) -> int | None:
        with suppress(OSError, ValueError):
            info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None
