"""Routes each rank's standard output and error: to the console, to a file, to both, or nowhere."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...options import Options
from ...plan.apply import log_path, open_log, unwritable
from ...plan.decide import attempt_directory
from ...protocol import messages as m
from ...system.loop import Loop
from ...system.ranges import contains

if TYPE_CHECKING:  # only a task that copies output pays for this import
    from .tee import Tee

_TAIL_BYTES = 4096
_TAIL_LINES = 15
_BACKLOG_INTERVAL = 0.05  # seconds between looks at whether the output is written


@dataclass(frozen=True)
class _Route:
    """Where one stream of one rank goes."""

    to_console: bool
    to_file: bool
    has_prefix: bool
    is_copied: bool  # the supervisor stands between the rank and the console


class Routes:
    """Decides each stream's route, and opens what it needs. `send` gets notices for the coordinator.

    Without --log-dir, the files go to a scratch directory, which is removed if it stays empty.
    """

    def __init__(self, loop: Loop, options: Options, send: Callable[[m.Message], None]) -> None:
        self._loop = loop
        self._options = options
        self._send = send
        self._scratch: str | None = None
        self._attempt = -1
        self._tee: Tee | None = None
        self._error_logs: dict[int, str] = {}  # by rank
        self._hidden: set[int] = set()  # the ranks whose standard error goes to that file alone

    def begin_attempt(self, task: m.TaskAssignment) -> None:
        is_first, self._attempt = self._attempt < 0, task.job.attempt
        self._error_logs, self._hidden = {}, set()
        if self._tee:
            self._tee.end_streams()
        if is_first and self._options.needs_supervisor and not self._options.log_dir:
            stem = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"trampoline-{task.job.run}")
            self._scratch = f"{stem}-{task.task}"
            with suppress(OSError):
                os.mkdir(self._scratch, 0o700)
            if self._options.redirects:
                self._send(m.Notice(f"--redirects writes to {stem}-* (see --log-dir)."))

    def plan(self, place: m.RankAssignment, plan: m.Plan) -> m.Plan:
        """The rank's plan, with its files: those that it writes itself, and the one for torch's `@record`."""
        if self._scratch:
            plan = replace(plan, log_directory=attempt_directory(self._scratch, self._attempt))
        routes = {fd: self._route(place, fd) for fd in (1, 2)}
        plan = replace(plan, logged=[fd for fd, route in routes.items() if route.to_file and not route.to_console])
        if routes[2].to_file:
            self._error_logs[place.rank] = log_path(plan, place.rank, 2)
        if 2 in plan.logged:
            self._hidden.add(place.rank)
        if self._options.is_agent and (path := self._error_file(place.rank, plan)):
            plan = replace(plan, variables={**plan.variables, "TORCHELASTIC_ERROR_FILE": path})
        return plan

    def open(self, place: m.RankAssignment, plan: m.Plan) -> m.Descriptors:
        """The descriptors that take the place of the rank's 1 and 2, where it does not keep or open them itself."""
        return m.Descriptors(new_stdout=self._open(place, plan, 1), new_stderr=self._open(place, plan, 2))

    def error_log(self, rank: int) -> tuple[str, str]:
        """The last lines of a rank's standard error, if the console has not shown them, and the path of its file."""
        path, tail = self._error_logs.get(rank, ""), self._tee.tail(rank) if self._tee else b""
        if rank in self._hidden:
            with suppress(OSError), open(path, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                tail = file.read(_TAIL_BYTES)
        return "\n".join(tail.decode(errors="replace").splitlines()[-_TAIL_LINES:]), path if os.path.isfile(
            path
        ) else ""

    def report_backlog(self) -> None:
        """Tells the coordinator if the output of the ranks, which have exited, is not all out, and again once it is."""
        if not self._tee:
            return
        self._tee.mark()
        if self._tee.has_backlog():
            self._send(m.OutputBacklog(is_pending=True))
            self._report_when_written(self._tee)

    def _report_when_written(self, tee: "Tee") -> None:
        if tee.has_backlog():
            self._loop.after(_BACKLOG_INTERVAL, lambda: self._report_when_written(tee))
        else:
            self._send(m.OutputBacklog(is_pending=False))

    def close(self) -> None:
        """Returns once all that the ranks have written is out."""
        if self._tee:
            self._tee.close()
        if self._scratch:
            with suppress(OSError):
                os.rmdir(self._scratch)

    def _route(self, place: m.RankAssignment, fd: int) -> _Route:
        options = self._options
        filters = [(options.local_ranks_filter, place.local_rank), (options.show_ranks, place.rank)]
        has_filter = any(ranks for ranks, _ in filters)
        is_selected = all(contains(ranks, number) for ranks, number in filters if ranks)
        is_teed = _names(options.tee, place.local_rank, fd)
        is_redirected = _names(options.redirects, place.local_rank, fd)
        to_file = is_redirected or options.log_dir is not None
        stays_on_console = place.rank == 0 and not (options.tee or options.redirects)
        is_file_only = is_redirected or (to_file and not (has_filter or stays_on_console))
        to_console = is_selected and (is_teed or not is_file_only)
        # Under a filter, a reader that goes away must end no rank. A terminal stays, since programs ask for one.
        is_copied = to_console and (is_teed or to_file or (has_filter and not os.isatty(fd)))
        return _Route(to_console, to_file, has_prefix=is_teed, is_copied=is_copied)

    def _open(self, place: m.RankAssignment, plan: m.Plan, fd: int) -> int | None:
        route = self._route(place, fd)
        if route.is_copied:
            prefix = self._prefix(place) if route.has_prefix else ""
            file = self._open_log(plan, place.rank, fd) if route.to_file else None
            return self._started_tee().copy(fd, prefix, file, lambda: self._open_log(plan, place.rank, fd))
        if route.to_console or route.to_file:
            return None
        if fd == 1:
            return os.open(os.devnull, os.O_WRONLY)
        return self._started_tee().keep_tail(place.rank, _TAIL_BYTES)

    def _started_tee(self) -> "Tee":
        from .tee import Tee

        self._tee = self._tee or Tee(self._loop)
        return self._tee

    def _error_file(self, rank: int, plan: m.Plan) -> str | None:
        name = f"rank-{rank}.error.json"
        if self._options.log_dir:
            return f"{plan.log_directory}/{name}"
        if self._scratch and os.path.isdir(self._scratch):
            return f"{self._scratch}/{self._attempt}-{name}"
        return None

    def _prefix(self, place: m.RankAssignment) -> str:
        from string import Template

        text = self._options.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        return Template(text or "[${role_name}${local_rank}]:").safe_substitute(
            role_name=self._options.role, rank=place.rank, local_rank=place.local_rank, hostname=os.uname().nodename
        )

    def _open_log(self, plan: m.Plan, rank: int, fd: int) -> int | None:
        try:
            return open_log(plan, rank, fd)
        except OSError as error:
            self._send(m.Notice(f"warning: {unwritable(plan, error)}"))
            return None


def _names(streams: Mapping[str, int] | None, local_rank: int, fd: int) -> bool:
    """Whether the value of --tee or --redirects names this stream. In it, 1 is output, 2 is error and 3 is both."""
    if not streams:
        return False
    return streams.get(str(local_rank), streams.get("*", 0)) in (fd, 3)
