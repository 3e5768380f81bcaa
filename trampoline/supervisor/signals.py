"""Passing each signal on to the ranks exactly once.

Slurm's cgroup tracker signals the task's own process alone. Its other tracker signals every descendant, and
mpirun, torchrun and terminals signal the process group. A witness process beside the ranks tells these
apart: a signal is forwarded only if the witness did not get it too.
"""

import os
import signal
from collections import Counter
from collections.abc import Callable
from functools import partial

from .. import linux
from ..ipc.loop import Loop
from .witness import Witness

SCHEDULER_SIGNALS = {signal.Signals[f"SIG{name}"] for name in ("TERM", "USR1", "USR2", "INT", "HUP", "QUIT", "XCPU")}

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
        self.witness = Witness()

    def catch(self) -> set[int]:
        """Block and follow all signals. Returns the mask that the ranks start with."""
        has_terminal = linux.stat(os.getpid())[4:5] != ["0"]  # then Ctrl-Z must stop this process too
        self._caught = {*map(int, signal.valid_signals())} - {signal.SIGKILL, signal.SIGSTOP}
        self._caught -= _JOB_CONTROL if has_terminal else set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._caught)
        self._loop.on_readable(linux.signalfd(self._caught), self.poll)
        if len(os.listdir("/proc/self/task")) > 1:
            self._catch_in_other_threads()
        return set(mask)

    def _catch_in_other_threads(self) -> None:
        """A thread that `sitecustomize` has started blocks nothing, so the kernel would hand it every signal."""

        def read() -> None:
            for number in os.read(reader, 256):
                self._note(number, sender=0)

        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        self._loop.on_readable(reader, read)
        for number in self._caught:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def poll(self) -> None:
        while info := signal.sigtimedwait(self._caught, 0):
            self._note(info.si_signo, info.si_pid)

    def _note(self, number: int, sender: int) -> None:
        if number not in self._undecided:
            self._loop.after(_SPREAD, partial(self._decide, number))
        self._undecided[number] += self._received(number, sender)

    def _decide(self, number: int) -> None:
        witnessed = self.witness.take(number)
        self.poll()  # the witness's one pending bit also stands for those that have come since
        for _ in range(self._undecided.pop(number)):
            self._forward(number, witnessed)
