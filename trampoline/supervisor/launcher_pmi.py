"""The launcher's PMI socket, on which a task's one rank starts MPI."""

import os
import socket
from contextlib import suppress

from ..ipc.loop import Loop
from ..launchers.identity import Identity

# Slurm allows PMI-1 values of 1,024 bytes, but reads only that many of a whole request. The rest of a longer one
# swallows the next request, and MPI_Init hangs. So a relay lowers the limit, to leave room for the longest key.
_MOST_VALUE = 900  # with its final NUL


class LauncherPmi:
    def __init__(self, loop: Loop, identity: Identity) -> None:
        self._loop, self._fd = loop, identity.pmi_fd
        self._needs_relay = (identity.launcher, identity.pmi) == ("slurm", "pmi")
        self._slurm: socket.socket | None = None  # while the relay has its number

    def offer(self) -> None:
        """Call it before the rank is forked."""
        if self._needs_relay and self._fd is not None:
            slurm = self._slurm = socket.socket(fileno=os.dup(self._fd))
            rank, ranks_end = socket.socketpair()
            with ranks_end:
                os.dup2(ranks_end.fileno(), self._fd)
            self._loop.on_readable(rank, lambda: self._forward(rank, slurm))
            self._loop.on_readable(slurm, lambda: self._forward(slurm, rank))

    def withdraw(self) -> None:
        """Give Slurm's socket its number back, for when no loop runs the relay."""
        if self._slurm and self._fd is not None:
            os.dup2(self._slurm.fileno(), self._fd)

    def finalize(self) -> None:
        """Hydra kills the job if a task exits without it. MPICH sends it from C's atexit, which `os._exit` skips."""
        self.withdraw()
        if self._fd is not None:
            with suppress(OSError), socket.socket(fileno=self._fd) as launcher:  # closed, if the rank has sent it
                launcher.settimeout(1)
                launcher.send(b"cmd=finalize\n", socket.MSG_NOSIGNAL)
                launcher.recv(256)

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            if data := source.recv(1 << 16):
                return target.sendall(_within_limit(data), socket.MSG_NOSIGNAL)
        self._loop.forget(source)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def _within_limit(message: bytes) -> bytes:
    if message.startswith(b"cmd=maxes "):
        return message.replace(b" vallen_max=1024\n", b" vallen_max=%d\n" % _MOST_VALUE)
    value = message.removeprefix(b"cmd=get_result rc=0 value=")
    if value.startswith(b"(vector") and len(value) > _MOST_VALUE:
        return b"cmd=get_result rc=1\n"  # MPICH aborts on a cut process mapping, but without one compares host names
    return message
