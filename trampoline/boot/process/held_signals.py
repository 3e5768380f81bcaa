"""SIGUSR1 and SIGUSR2 stay blocked through start-up and the import of torch, when the program has no handlers yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...system.signals import HELD_SIGNALS
from ..stdlib import os, signal, time
from .threads import start_thread

_HANDLER_WAIT = 5.0

_hold_ended = 0.0  # the end of the last hold; infinite during one


def release() -> None:
    """Ends the hold. A signal that has come is delivered once the program has a handler, or has had time for one."""
    global _hold_ended
    _hold_ended = time.monotonic()
    for number in HELD_SIGNALS:
        if signal.sigtimedwait([number], 0) and not start_thread(partial(_redeliver, number)):
            os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)


@contextmanager
def holding() -> Iterator[None]:
    """Hold them again, unless the program has already taken charge of either, or start-up still holds them."""
    global _hold_ended
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    if any(number in blocked or signal.getsignal(number) != signal.SIG_DFL for number in HELD_SIGNALS):
        yield
        return
    _hold_ended = float("inf")
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    try:
        yield
    finally:
        release()


def _redeliver(number: int) -> None:
    while signal.getsignal(number) == signal.SIG_DFL and time.monotonic() < _hold_ended + _HANDLER_WAIT:
        time.sleep(0.05)
    os.kill(os.getpid(), number)
