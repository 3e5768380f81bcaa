"""The kinds of signal that the wrapper tells apart."""

from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, Signals

SCHEDULER_SIGNALS = frozenset({SIGTERM, SIGUSR1, SIGUSR2, SIGINT, SIGHUP, SIGQUIT, SIGXCPU})
HELD_SIGNALS = (SIGUSR1, SIGUSR2)  # blocked from the wrapper's start until the program runs
ENDING_SIGNALS = frozenset({SIGTERM, SIGINT, SIGHUP, SIGQUIT})  # these would end a rank that is still starting


def signal_name(number: int) -> str:
    """Gives "SIGTERM", or "signal 40" for one that has no name."""
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"
