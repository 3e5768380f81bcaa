"""Passing each signal on to the ranks exactly once.

Slurm's cgroup tracker signals the task's own process alone. Its other tracker signals every descendant, and
mpirun, torchrun and terminals signal the process group. A witness process beside the ranks tells these
apart: a signal is forwarded only if the witness did not get it too.
"""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial

from ..system import linux, processes
from ..system.loop import Loop
from ..system.signals import ENDING_SIGNALS, end_on_signals_as_pid_1
from .witness import Witness

_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_SPREAD = 0.25  # seconds in which a sender that signals process by process gets to the witness

Forward = Callable[[bool], None]  # gets whether the witness has had the signal too


class Signals:
    """Catches every signal. `received` gets each with its sender's pid, and returns how to forward it, if at all."""

    def __init__(self, loop: Loop, received: Callable[[int, int], Forward | None]) -> None:
        self._loop = loop
        self._received = received
        self._caught: set[int] = set()
        self._undecided: dict[int, list[Forward]] = {}  # by signal
        self._has_forwarded_stop = False
        self._witness = Witness()

    @property
    def witness_pid(self) -> int | None:
        return self._witness.pid

    def catch(self) -> set[int]:
        """Blocks and follows all signals. Returns the mask that the ranks start with."""
        self._caught = {*map(int, signal.valid_signals())} - {signal.SIGKILL, signal.SIGSTOP}
        if processes.has_terminal():  # then Ctrl-Z must stop this process too
            self._caught -= {*_STOPS, signal.SIGCONT}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._caught)
        self._loop.on_readable(linux.signalfd(self._caught), self._poll)
        if len(processes.threads(os.getpid())) > 1:
            self._catch_in_other_threads()
        return set(mask)

    def start_witness(self, command: Sequence[str]) -> None:
        self._witness.start(command)

    def child_exited(self, pid: int, exit_code: int) -> None:
        if pid == self._witness.pid:
            self._witness.died(exit_code)

    def stop(self, status: int) -> None:
        """Stops forwarding, so that a signal can end a supervisor that only waits for its output's reader.

        After a failure it then exits with `status`, since srun would report a signal's higher one for the job.
        """
        handler = (lambda *_: os._exit(status)) if status else signal.SIG_DFL
        self._witness.stop()
        while signal.sigtimedwait(ENDING_SIGNALS, 0):
            pass
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        end_on_signals_as_pid_1()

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

    def _poll(self) -> None:
        while info := signal.sigtimedwait(self._caught, 0):
            self._note(info.si_signo, info.si_pid)

    def _note(self, number: int, sender: int) -> None:
        for undone in _undone_by(number):  # the kernel has discarded it in the witness, too
            if undone in self._undecided:
                self._undecided[undone] = []
        if number not in self._undecided:
            self._undecided[number] = []
            self._loop.after(_SPREAD, partial(self._decide, number))
        if forward := self._received(number, sender):
            self._undecided[number].append(forward)

    def _decide(self, number: int) -> None:
        is_witnessed = self._witness.take(number)
        self._poll()  # the witness's one pending bit also stands for those that have come since
        forwards = self._undecided.pop(number)
        if forwards and number in _STOPS and not is_witnessed:
            self._has_forwarded_stop = True
        if forwards and number == signal.SIGCONT and self._has_forwarded_stop:
            is_witnessed = self._has_forwarded_stop = False  # the ranks may have had it before that stop
        for forward in forwards:
            forward(is_witnessed)


def _undone_by(number: int) -> Sequence[int]:
    """The signals that this one cancels while they are pending: SIGCONT and those that stop, each the other."""
    if number == signal.SIGCONT:
        return _STOPS
    return (signal.SIGCONT,) if number in _STOPS else ()
