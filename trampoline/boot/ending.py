"""Every way in which a Python rank ends: tell the watcher, and tear down only after a clean end."""

import atexit
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NoReturn

from ..errors import Problem
from . import group, program
from .link import Link
from .mpi import Misfit, Mpi

_BOOT = os.path.dirname(os.path.abspath(__file__))
_MOST_DETAIL = 16_000
_ECHO = re.compile(
    "Connection (reset|closed) by (remote )?peer|Connection was likely closed|Broken pipe|Socket closed"
    "|remote process exited|ncclRemoteError|Failed to recv"
)

_real_exit = os._exit


class Ending:
    def __init__(self, link: Link, mpi: Mpi) -> None:
        self._link, self._mpi = link, mpi
        self._pid = os.getpid()
        self._told = False
        self._clean = True
        link.on_stop = self._stop
        atexit.register(self._at_exit)  # the first to be registered is the last to run
        os._exit = self._exit
        os.execv, os.execve = self._before_exec(os.execv), self._before_exec(os.execve)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """The exception goes on to the interpreter, which then shuts down as it always does."""
        try:
            yield
        except SystemExit as stop:
            code = stop.code
            status = code & 0xFF if isinstance(code, int) else int(code is not None)
            if status and os.getpid() == self._pid:
                detail = "" if isinstance(code, int) else str(code)
                self._tell("exit", status, detail, _is_echo(stop))
                if not detail:
                    stop.code = self._status(status)
            raise
        except (Problem, Misfit) as error:
            problem = error if isinstance(error, Problem) else error.args[0]
            self._report(problem)
            raise SystemExit(self._status(problem.status)) from None
        except BaseException as error:
            if os.getpid() == self._pid:
                status = 130 if isinstance(error, KeyboardInterrupt) else 1
                self._tell("exception", status, _format(error), _is_echo(error))
            _hide_boot_frames()
            raise

    def abort(self, problem: Problem) -> NoReturn:
        """End the rank from another thread, where the main one is stuck for good."""
        self._report(problem)
        self._stop(self._status(problem.status))

    def _stop(self, status: int) -> NoReturn:
        self._mpi.take_leave()
        _real_exit(status)

    def _report(self, problem: Problem) -> None:
        if os.getpid() != self._pid or self._tell("problem", problem.status, str(problem)) is None:
            self._link.say(str(problem))

    def _status(self, status: int) -> int:
        """srun returns the highest status, so a later failure must not hide the first."""
        return self._link.failed_status or status if status else 0

    def _tell(self, kind: str, status: int, detail: str = "", echo: bool = False) -> bool | None:
        if self._told:
            return False
        self._told = True
        detail = detail if len(detail) < _MOST_DETAIL else "...\n" + detail[-_MOST_DETAIL:]
        excused = self._link.end({"kind": kind, "status": status, "detail": detail, "echo": echo})
        self._clean = bool(excused)
        return excused

    def _is_clean(self) -> bool:
        return self._clean and self._link.failed_status is None

    def _tear_down(self) -> bool:
        """Whether MPI is still to be finalized. After a failure, both would wait for peers for ever."""
        if self._is_clean():
            group.destroy()
        else:
            group.abandon()
        finalizing = self._is_clean() and self._mpi.prepare_to_finalize()
        if not self._told:
            self._told = True
            self._link.end({"kind": "exit"}, finalizing)
        if not self._is_clean():
            self._mpi.take_leave()
        return finalizing and self._is_clean()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and self._tear_down():
            self._mpi.finalize_last()

    def _exit(self, status: int) -> NoReturn:
        if os.getpid() == self._pid:
            if status := status & 0xFF:
                self._tell("exit", status)
            # Peers would wait in MPI_Finalize for a rank that skips it, and mpirun would kill them.
            if self._tear_down():
                self._mpi.finalize()
            status = self._status(status)
        _real_exit(status)

    def _before_exec(self, real_exec: Callable[..., NoReturn]) -> Any:
        def execute(path: Any, *rest: Any, **named: Any) -> NoReturn:
            runnable = isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
            if os.getpid() == self._pid and runnable and not self._told:
                self._link.leave()
                self._mpi.finalize()
            real_exec(path, *rest, **named)

        return execute


def _programs_part(trace: TracebackType | None) -> TracebackType | None:
    """A traceback from the program's first frame on. All of it, if start-up itself raised."""
    last_of_ours = None
    step = trace
    while step and (_is_ours(step) or step.tb_frame.f_globals.get("__name__") == "contextlib"):
        last_of_ours, step = step, step.tb_next
    in_program = last_of_ours and last_of_ours.tb_frame.f_globals is vars(program)
    return step if in_program else trace


def _is_ours(trace: TracebackType) -> bool:
    return os.path.dirname(trace.tb_frame.f_code.co_filename) == _BOOT


def _format(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(type(error), error, _programs_part(error.__traceback__)))


def _hide_boot_frames() -> None:
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = hook
        sys.last_traceback = error.__traceback__ = _programs_part(trace)
        hook(kind, error, error.__traceback__)

    sys.excepthook = show


def _is_echo(error: BaseException | None) -> bool:
    for _ in range(20):
        if error is None:
            break
        if isinstance(error, RuntimeError) and _ECHO.search(" ".join(a for a in error.args if isinstance(a, str))):
            return True
        error = error.__cause__ or error.__context__
    return False
