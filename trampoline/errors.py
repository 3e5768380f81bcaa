"""The wrapper's own messages: on standard error, with a cause and a fix."""

import os
import select
from collections.abc import Callable
from contextlib import suppress

PARTIAL_MPI_INIT_FIX = (
    "if only some ranks import mpi4py, pass --mpi-init; "
    "if the program needs no MPI, pass --no-mpi-init and export MPI4PY_RC_INITIALIZE=0"
)
WINDOWS_LINE_ENDS = (
    "the command line ends with a carriage return, so the job script has Windows line ends.\n"
    "fix: convert the script, as with dos2unix"
)


class LaunchError(RuntimeError):
    """A fault that the user can fix. It is shown without a traceback."""

    def __init__(self, cause: str, fix: str = "", status: int = 1) -> None:
        super().__init__(f"{cause}\nfix: {fix}" if fix else cause)
        self.status = status


class Uncatchable(BaseException):
    """Carries a LaunchError past the program's `except Exception`."""


class NotAdmitted(LaunchError):
    """This task has found a coordinator, but cannot join it. That coordinator takes no notice."""


class Aborted(Exception):
    """The coordinator has ended the launch, and has printed why."""

    def __init__(self, status: int) -> None:
        self.status = status


_READERS_TIME = 2.0  # seconds

_write_stderr: Callable[[bytes], object] | None = None


def log(text: str, fd: int = 2) -> None:
    """Prints the wrapper's own lines. It takes one write, so that the lines of two ranks do not mix."""
    lines = "".join(f"trampoline: {line}\n" for line in text.splitlines())
    data = lines.encode(errors="backslashreplace")
    if fd == 2 and _write_stderr:
        _write_stderr(data)
        return
    with suppress(OSError):
        os.write(fd, data)


def log_without_blocking() -> None:
    """From now on, drops the lines that standard error has no room for. Its reader may be on a lost node."""

    def write(data: bytes) -> None:
        with suppress(OSError):
            if select.select([], [2], [], _READERS_TIME)[1]:
                os.write(2, data[: select.PIPE_BUF])

    send_logs_to(write)


def send_logs_to(write: Callable[[bytes], object] | None) -> None:
    """Has `log` call this function instead of writing to standard error. None undoes that."""
    global _write_stderr
    _write_stderr = write
