"""Passing each signal on to the ranks exactly once.

Slurm's cgroup tracker signals the task's own process alone. Its other tracker signals every descendant, and
mpirun, torchrun and terminals signal the process group. A witness process beside the ranks tells these
apart: a signal is forwarded only if the witness did not get it too.
"""

import os
import select
import signal
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .. import linux
from ..ipc.loop import Loop

_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_SPREAD = 0.25  # seconds in which a sender that signals process by process gets to the witness


class Signals:
    """`received` gets a signal and its sender's pid, and returns whether it is for the ranks.

    `forward` then gets that signal, and whether the witness got it too.
    """

    def __init__(self, loop: Loop, received: Callable[[int, int], bool], forward: Callable[[int, bool], None]) -> None:
        self._loop, self._received, self._forward = loop, received, forward
        self._caught: set[int] = set()
        self._undecided: Counter[int] = Counter()
        self._witness: socket.socket | None = None
        self.witness_pid: int | None = None

    def catch(self) -> set[int]:
        """Block and follow all signals. Returns the mask that the ranks start with."""
        has_terminal = linux.stat(os.getpid())[4:5] != ["0"]  # then Ctrl-Z must stop this process too
        self._caught = {*map(int, signal.valid_signals())} - {signal.SIGKILL, signal.SIGSTOP}
        self._caught -= _JOB_CONTROL if has_terminal else set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._caught)
        self._loop.on_readable(linux.signalfd(self._caught), self.poll)
        return set(mask)

    def start_witness(self) -> None:
        """A fork, so that `pkill -f` takes it for the wrapper. Without one, every signal is forwarded."""
        ours, theirs = socket.socketpair()
        parent = os.getpid()
        with theirs, suppress(BlockingIOError):
            if pid := os.fork():
                self._witness, self.witness_pid = ours, pid
                return
            try:
                linux.die_with_parent(parent)
                os.dup2(theirs.fileno(), 0)
                os.closerange(1, os.sysconf("SC_OPEN_MAX"))
                while asked := os.read(0, 1):
                    os.write(0, b"y" if signal.sigtimedwait(asked, 0) else b"n")
            finally:
                os._exit(0)

    def stop_witness(self) -> None:
        if self.witness_pid:
            os.kill(self.witness_pid, signal.SIGKILL)
            os.waitpid(self.witness_pid, 0)

    def poll(self) -> None:
        while info := signal.sigtimedwait(self._caught, 0):
            number = info.si_signo
            if number not in self._undecided:
                self._loop.after(_SPREAD, partial(self._decide, number))
            self._undecided[number] += self._received(number, info.si_pid)

    def _decide(self, number: int) -> None:
        witnessed = self._ask_witness(number)
        self.poll()  # the witness's one pending bit also stands for those that have come since
        for _ in range(self._undecided.pop(number)):
            self._forward(number, witnessed)

    def _ask_witness(self, number: int) -> bool:
        if self._witness:
            with suppress(OSError):
                self._witness.send(bytes([number]), socket.MSG_NOSIGNAL)
                poll = select.poll()
                poll.register(self._witness, select.POLLIN)
                return bool(poll.poll(5000)) and self._witness.recv(64).endswith(b"y")
        return False
