"""The kinds of signal that the wrapper tells apart."""

import os
import signal
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, Signals

SCHEDULER_SIGNALS = frozenset({SIGTERM, SIGUSR1, SIGUSR2, SIGINT, SIGHUP, SIGQUIT, SIGXCPU})
HELD_SIGNALS = (SIGUSR1, SIGUSR2)  # blocked from the wrapper's start until the program runs
ENDING_SIGNALS = frozenset({SIGTERM, SIGINT, SIGHUP, SIGQUIT})  # these would end a rank that is still starting


def end_on_signals_as_pid_1() -> None:
    """Has a signal end a container's first process as it would any other. The kernel ignores one with no handler."""
    if os.getpid() == 1:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: os._exit(128 + number))


def signal_name(number: int) -> str:
    """Gives "SIGTERM", or "signal 40" for one that has no name."""
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"
