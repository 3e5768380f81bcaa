"""Our own threads in the program's process."""

from collections.abc import Callable

from ..stdlib import _thread, signal


def start_thread(function: Callable[[], object]) -> bool:
    """Start a thread that `threading` does not list and that takes no signals. False if there is no room for one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True
