"""Starting helper processes that stay out of the program's way."""

import ctypes
import os
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from ..errors import say

PARENT_DIED = signal.SIGRTMAX - 1

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_WALL = 0x40000000
_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "ppc64le": 120}
_IGNORED = "HUP INT QUIT TERM USR1 USR2 ALRM XCPU TTOU"

_libc = ctypes.PyDLL(None)


def spawn(name: str, job: Callable[[], object], keep: Collection[int]) -> int:
    """Run `job` in a child that holds only standard error and the descriptors in `keep`.

    The child starts with its signals blocked, so `job` may set handlers before it calls `unblock`.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := _fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    try:
        signal.set_wakeup_fd(-1)
        _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
        null = os.open(os.devnull, os.O_RDWR)
        for fd in {0, 1} - set(keep):
            os.dup2(null, fd)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep}:
            with suppress(OSError):
                os.close(fd)
        job()
    except Exception:
        import traceback

        say(f"internal error in {name}; the job goes on without it.\n{traceback.format_exc()}")
    finally:
        os._exit(0)


def unblock(handlers: dict[int, Callable[..., object]]) -> None:
    """Take signals again. Those meant for the job end no helper."""
    for name in _IGNORED.split():
        number = signal.Signals[f"SIG{name}"]
        if number not in handlers:
            signal.signal(number, signal.SIG_IGN)
    for caught, handler in handlers.items():
        signal.signal(caught, handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def signal_on_parent_death(number: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, _WALL)


def _fork() -> int:
    """A child that the program's own `wait()` does not see, since it has no exit signal.

    It must be a child all the same: Slurm may find a job's processes by their parents, and only
    then does the watcher get the signals that the job gets.
    """
    number = _SYS_CLONE.get(os.uname().machine)
    zero = ctypes.c_long(0)
    pid = _libc.syscall(ctypes.c_long(number), zero, zero, zero, zero, zero) if number else -1
    return int(pid) if pid >= 0 else os.fork()
