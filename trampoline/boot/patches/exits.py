"""`os._exit` and `os.exec*`, once MPI is up: both skip MPI_Finalize, and mpirun fails a job for that."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

real_exit = os._exit


def install(before_exit: Callable[[int], None], before_exec: Callable[[], dict[str, str]]) -> None:
    """Has these called first, in this process alone. `before_exec` returns variables for the next program."""
    pid, real_execv, real_execve = os.getpid(), os.execv, os.execve

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            before_exit(status)
        real_exit(status)

    def prepare(path: Any) -> dict[str, str]:
        return before_exec() if os.getpid() == pid and _is_runnable(path) else {}

    def execv(path: Any, argv: Any, /) -> NoReturn:
        os.environ.update(prepare(path))
        real_execv(path, argv)

    def execve(path: Any, argv: Any, env: Any) -> NoReturn:
        real_execve(path, argv, {**env, **prepare(path)})

    os._exit, os.execv, os.execve = _exit, execv, execve


def _is_runnable(path: Any) -> bool:
    """Whether an exec of this file will work. MPI_Finalize must not come before one that fails."""
    if isinstance(path, int):
        return True
    with suppress(OSError), open(path, "rb") as file:
        head = file.readline(256)
        if head.startswith(b"#!"):
            return os.access(path, os.X_OK) and os.path.exists((head[2:].split() or [b""])[0])
        return os.access(path, os.X_OK) and head.startswith(b"\x7fELF")
    return False
