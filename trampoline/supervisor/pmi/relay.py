"""The launcher's PMI socket, on which a task's one rank starts MPI."""

import os
import re
import socket
from collections.abc import Callable, Collection
from contextlib import suppress

from ...launchers.identity import Identity
from ...system.loop import Loop

_VARIABLES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_MCA_pmix", "MPI_LOCAL")

# Slurm allows PMI-1 values of 1,024 bytes, but reads only that many of a whole request. The rest of a longer one
# swallows the next request, and MPI_Init hangs. So the relay lowers the limit, to leave room for the longest key.
_MAX_VALUE = 900  # with its final NUL


def abort_status(request: bytes) -> int | None:
    """The status in a request such as "cmd=abort exitcode=5". None for any other request."""
    if not re.match(rb"cmd=abort\b", request):
        return None
    found = re.search(rb"exitcode=(-?\d{1,10})", request)
    return int(found[1]) if found else 1


class LauncherPmi:
    """Under Slurm, the supervisor stands between the rank and this socket.

    `aborted` then gets the status of an MPI_Abort. Slurm does not hear of it, since it would end the step at once.
    """

    def __init__(self, loop: Loop, identity: Identity, aborted: Callable[[int], None]) -> None:
        self._loop = loop
        self._fd = identity.pmi_fd
        self._aborted = aborted
        self._needs_relay = (identity.launcher, identity.pmi) == ("slurm", "pmi")
        self._slurm: socket.socket | None = None  # while the relay has its number

    def offer(self) -> None:
        """Leaves the socket to the rank. Call it before that is forked."""
        if self._needs_relay and self._fd is not None:
            slurm = self._slurm = socket.socket(fileno=os.dup(self._fd))
            rank, ranks_end = socket.socketpair()
            with ranks_end:
                os.dup2(ranks_end.fileno(), self._fd)
            self._loop.on_readable(rank, lambda: self._forward(rank, slurm))
            self._loop.on_readable(slurm, lambda: self._forward(slurm, rank))

    def hide(self, but: Collection[str] = ()) -> None:
        """Keeps the socket and its variables from the ranks. They describe the task, and would mislead MPI."""
        for name in [name for name in os.environ if name.startswith(_VARIABLES) and name not in but]:
            del os.environ[name]
        if self._fd is not None:
            os.set_inheritable(self._fd, False)

    def withdraw(self) -> None:
        """Gives Slurm's socket its number back, for when no loop runs the relay."""
        if self._slurm and self._fd is not None:
            os.dup2(self._slurm.fileno(), self._fd)

    def finalize(self) -> None:
        """Sends PMI's goodbye for a rank that has not. Hydra kills the job if a task exits without it."""
        self.withdraw()
        if self._fd is not None:
            with suppress(OSError), socket.socket(fileno=self._fd) as launcher:  # closed, if the rank has sent it
                launcher.settimeout(1)
                launcher.send(b"cmd=finalize\n", socket.MSG_NOSIGNAL)
                launcher.recv(256)

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            data = source.recv(1 << 16)
            if (status := abort_status(data)) is not None:
                self._aborted(status)
                return
            if data:
                target.sendall(_within_limit(data), socket.MSG_NOSIGNAL)
                return
        self._loop.forget(source)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def _within_limit(message: bytes) -> bytes:
    """Slurm's answer, as it must be under the lower limit on a value."""
    if message.startswith(b"cmd=maxes "):
        return message.replace(b" vallen_max=1024\n", b" vallen_max=%d\n" % _MAX_VALUE)
    value = message.removeprefix(b"cmd=get_result rc=0 value=")
    if value.startswith(b"(vector") and len(value) > _MAX_VALUE:
        return b"cmd=get_result rc=1\n"  # MPICH aborts on a cut process mapping, but without one compares host names
    return message
