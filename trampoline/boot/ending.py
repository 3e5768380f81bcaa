"""The end of a Python rank: report it to the supervisor, and tear down only after a clean one."""

import atexit
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NoReturn

from ..errors import LaunchError, Uncatchable
from ..protocol.messages import End
from .client import SupervisorClient
from .groups import workers, wrappers
from .groups.calls import RankGroups
from .monitor import frames, progress
from .mpi.world import Mpi
from .patches import tracebacks
from .patches.exits import real_exit
from .process import collector
from .stdlib import os

_MAX_DETAIL = 16_000
_MAX_CHAIN = 20
_CONNECTION_ERRORS = re.compile(
    "Connection (reset|closed) by (remote )?peer|Connection was likely closed|Broken pipe|Socket closed"
    "|remote process exited|ncclRemoteError|Failed to recv"
)
_TIMEOUTS = re.compile(
    r"Timed out waiting \d+ms for|did not complete within|collective operation timeout"
    r"|wait timeout after|seconds waiting for clients|client socket has timed out"  # the store's, while a group starts
)
_SHARED_GPU = "Duplicate GPU detected"  # NCCL's words
_SHARED_GPU_FIX = "fix: two ranks have the same GPU; start one rank for each GPU, or pass --backend gloo"

_at_exit: list[Callable[[], None]] = []


def register_first() -> None:
    """Takes the first place with atexit, which runs last. Call it before any import of torch."""
    atexit.register(_run_at_exit)


def _run_at_exit() -> None:
    for function in _at_exit:
        function()


def exit_status(stop: SystemExit) -> int:
    """The status with which Python would exit."""
    return stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)


class Ending:
    """Sees how the program ends. Every rank that exits by itself then goes through Python's whole shutdown."""

    def __init__(self, client: SupervisorClient, mpi: Mpi) -> None:
        self._client = client
        self._mpi = mpi
        self._pid = os.getpid()
        self._groups: RankGroups | None = None
        self._failure: End | None = None
        self._join: Callable[[], None] | None = None

    def tear_down_at_exit(self, groups: RankGroups) -> None:
        self._groups = groups

    def join_at_exit(self, join: Callable[[], None]) -> None:
        """Has the exit wait for the monitor's thread, after the end is reported and before Python shuts down."""
        self._join = join

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Reports any exception, and then lets it go on to the interpreter."""
        _at_exit.append(self._at_exit)
        try:
            yield
        except SystemExit as stop:
            if status := exit_status(stop):
                self._fail(_end_by(stop, "exit", status, "" if isinstance(stop.code, int) else str(stop.code)))
            raise
        except (LaunchError, Uncatchable) as error:
            cause = error if isinstance(error, LaunchError) else error.args[0]
            self._report(cause)
            raise SystemExit(cause.status) from None
        except BaseException as error:
            detail = type(error).__name__
            with suppress(Exception):  # out of memory, or of descriptors
                detail = tracebacks.format_error(error)
            detail = detail if len(detail) < _MAX_DETAIL else "...\n" + detail[-_MAX_DETAIL:]
            if _SHARED_GPU in detail:
                detail += _SHARED_GPU_FIX
            self._fail(_end_by(error, "exception", 130 if isinstance(error, KeyboardInterrupt) else 1, detail))
            tracebacks.hide_boot_frames()
            raise

    def abort(self, error: LaunchError) -> NoReturn:
        """End the rank from another thread, where the main one is stuck for good."""
        self._report(error)
        self.exit_now(error.status)

    def exit_now(self, status: int) -> NoReturn:
        self._mpi.disconnect()
        real_exit(status)

    def _report(self, error: LaunchError) -> None:
        if not self._fail(_end_by(error, "problem", error.status, str(error))):
            self._client.log(str(error))

    def _fail(self, end: End) -> bool:
        """Returns whether a supervisor has heard it."""
        self._failure = end
        needs_groups = end.secondary or end.timed_out
        return os.getpid() == self._pid and self._client.end(end, progress.group_states() if needs_groups else ())

    def _at_exit(self) -> None:
        try:
            if os.getpid() == self._pid:
                has_failed = bool(self._failure) or self._client.job_failed()
                self._end_communication(has_failed)
                if self._join:
                    self._join()
        finally:
            collector.thaw_for_shutdown()

    def _end_communication(self, has_failed: bool) -> None:
        """Tears down the groups and MPI after a clean end. After a failure, both would wait for peers for ever."""
        if has_failed:
            wrappers.leak_all()
            self._mpi.disconnect()
        else:
            if self._groups:
                self._groups.tear_down()
            self._mpi.finalize_last()
        if not self._failure:
            self._client.end(End("exit"))
        workers.wait_until_idle()


def _end_by(error: BaseException, kind: Literal["exit", "exception", "problem"], status: int, detail: str) -> End:
    """The end for an exception. Its chain tells whether a timeout or a broken connection lies behind it."""
    text = ""
    link: BaseException | None = error
    for _ in range(_MAX_CHAIN):
        if link is None:
            break
        if isinstance(link, RuntimeError):
            text += " ".join(argument for argument in link.args if isinstance(argument, str))
        link = link.__cause__ or link.__context__
    timed_out = bool(_TIMEOUTS.search(text))
    secondary = bool(_CONNECTION_ERRORS.search(text)) and not timed_out
    return End(kind, status, detail, secondary, timed_out, stack=frames.of_traceback(error.__traceback__))
