"""`os._exit` and `os.exec*`, once MPI is up: both skip MPI_Finalize, and mpirun fails a job for that."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

real_exit = os._exit


def install(finalize: Callable[[], None], disconnect: Callable[[], None]) -> None:
    pid = os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            (disconnect if status & 0xFF else finalize)()
        real_exit(status)

    def finalizing(real_exec: Callable[..., NoReturn]) -> Any:
        def execute(path: Any, *rest: Any, **named: Any) -> NoReturn:
            if os.getpid() == pid and _is_runnable(path):
                finalize()
            real_exec(path, *rest, **named)

        return execute

    os._exit, os.execv, os.execve = _exit, finalizing(os.execv), finalizing(os.execve)


def _is_runnable(path: Any) -> bool:
    """MPI_Finalize waits for all ranks, so it must not come before an exec that fails."""
    if isinstance(path, int):
        return True
    with suppress(OSError), open(path, "rb") as file:
        head = file.readline(256)
        if head.startswith(b"#!"):
            return os.access(path, os.X_OK) and os.path.exists((head[2:].split() or [b""])[0])
        return os.access(path, os.X_OK) and head.startswith(b"\x7fELF")
    return False
