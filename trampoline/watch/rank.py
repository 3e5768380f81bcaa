"""A rank's process, as its watcher sees it. The watcher is its child, so `wait` is of no use."""

import ctypes
import fcntl
import os
import re
import signal
import struct
from contextlib import suppress

from ..files import read_text
from ..launchers.process import stat
from . import exit_note
from .record import End

_PF_EXITING = 0x4
_SYS_PIDFD_OPEN = 434  # conda's Python has no os.pidfd_open
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8


class Rank:
    def __init__(self, pid: int, note: int | None) -> None:
        self._pid, self._note = pid, note
        self._pidfd = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))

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
        """How a dying rank ends. /proc tells until the launcher reaps it, and Linux 6.15 on also after that."""
        fields = stat(self._pid)
        status = int(fields[49]) if len(fields) > 49 else self._reaped_status()
        if status is None:
            noted = None if self._note is None else exit_note.read(self._note)
            return End("vanished", 128 + signal.SIGKILL) if noted is None else End("exit", noted)
        if os.WIFSIGNALED(status):
            return End("signal", 128 + os.WTERMSIG(status))
        return End("exit", os.WEXITSTATUS(status))

    def _reaped_status(self) -> int | None:
        with suppress(OSError, ValueError):
            info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None
