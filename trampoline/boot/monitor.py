"""The rank's one thread of ours. It answers the supervisor's questions, reports progress and samples waiting."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import LaunchError
from ..protocol import messages as m
from ..system import linux
from . import progress
from .client import SupervisorClient, start_thread
from .nccl_watch import NcclWatch
from .patches import counters
from .patches.import_hooks import after_import
from .stack_requests import StackRequests
from .stdlib import _thread, os, time
from .store_keeper import StoreKeeper
from .waits import WaitMeter

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_SAMPLE = 0.03  # seconds between samples, on average
_DENSE_WINDOWS, _REST = 5, 4  # after those, sampling rests four times as long as each window took
_GOLDEN = 0.618034  # spreads the pauses evenly, so that no step time aliases with them
_MAX_FRAMES = 100
_BLIND_READS = 3  # a read can also fail while the program imports torch or changes its groups
_BLIND = "warning: --stall-timeout is off, since the progress of this torch or backend cannot be read."


def prepare(config: m.BootConfig) -> None:
    """Installs the counters that the monitor reads. Call it before any group exists."""
    after_import("torch.distributed", counters.enable_flight_recorder)
    if config.size > 1:
        after_import("torch.optim.optimizer", counters.count_steps)
    if config.options.stall_timeout:
        after_import("torch.cuda.graphs", counters.count_graph_replays)


class Monitor:
    """The thread. It wakes once a second, and about every 30 ms while it samples."""

    def __init__(
        self,
        config: m.BootConfig,
        client: SupervisorClient,
        store_keeper: StoreKeeper,
        abort: Callable[[LaunchError], object],
    ) -> None:
        self._config, self._client, self._main = config, client, _thread.get_ident()
        self._store_keeper = store_keeper
        self._nccl = NcclWatch(config, client, abort)
        self._meter = WaitMeter()
        self._stack_requests = StackRequests()
        self._counts = progress.Counts()
        self._reported = (0, 0)  # the counts that the supervisor has
        self._mark = object()  # the last value of progress.mark
        self._failed_reads = 0
        self._window_start = self._resumes_at = 0.0

    def start(self) -> None:
        start_thread(self._run)

    def _run(self) -> None:
        linux.name_thread("trampoline")
        self._client.send(m.Monitoring())
        period = min(1.0, (self._config.options.stall_timeout or 4) / 4)
        is_sampling, pause, phase, report_at = False, 0.0, 0.0, 0.0
        while self._client.is_connected:
            start = time.monotonic()
            self._client.wait(pause)
            with self._client.lock:  # the program's end waits for it, so this thread is never in torch at shutdown
                if self._stack_requests.take():
                    self._client.send(m.StacksWanted())
                for request in self._client.take_requests():
                    self._answer(request)
                if not self._client.has_ended:
                    self._store_keeper.release_if_unused()
                is_sampling = not self._client.has_ended and self._sample(is_sampling, pause, time.monotonic() - start)
                if start >= report_at and not self._client.has_ended:
                    report_at = start + period * 0.9
                    self._report()
                    with suppress(Exception):  # the program may be changing its groups
                        self._nccl.check(self._counts, self._main)
            phase = (phase + _GOLDEN) % 1
            pause = _SAMPLE * (0.5 + phase) if is_sampling else period

    def _sample(self, was_sampling: bool, pause: float, seconds: float) -> bool:
        """Notes whether the rank waits in a collective. Returns whether the next pause is a sample too."""
        with suppress(Exception):
            if not progress.has_groups():
                return False
            self._counts = counts = progress.counts()
            now = time.monotonic()
            if not was_sampling:
                self._window_start = now
                return self._config.size > 1 and now >= self._resumes_at
            waited = self._seconds_waited(pause, seconds)
            if self._meter.sample(counters.seen.steps or counts.enqueued, seconds, waited, counts.is_timed):
                self._client.send(waits_now := m.Waits(*self._meter.shares()))
                rest = _REST * (now - self._window_start) if waits_now.whole.windows >= _DENSE_WINDOWS else 0
                self._window_start, self._resumes_at = now, now + rest
            return now >= self._resumes_at
        return False

    def _seconds_waited(self, pause: float, seconds: float) -> float:
        """How much of the time since the last sample counts as spent in a collective."""
        counts = self._counts
        if counts.gpu_waits:  # wherever the host is
            return seconds
        # gloo's counter stays behind after two collectives have finished out of order, so it is not enough.
        if counts.entered > counts.completed and progress.is_in_torch(progress.main_frame(self._main)):
            return min(pause, seconds)  # a rank that was in a collective would have let this thread run on time
        return 0

    def _report(self) -> None:
        """Sends the count of collectives, and whether the rank has moved, if either has changed."""
        mark = self._mark
        if self._config.options.stall_timeout:
            try:
                mark, self._failed_reads = progress.mark(), 0
            except Exception:
                mark, self._failed_reads = object(), self._failed_reads + 1  # so that it is never taken for a stall
                if self._failed_reads == _BLIND_READS:
                    self._client.log_once(_BLIND)
        counts = self._counts.entered, self._counts.completed
        if (counts, mark) != (self._reported, self._mark):
            self._client.send(m.Progress(*counts, has_moved=mark != self._mark))
            self._reported, self._mark = counts, mark

    def _answer(self, request: m.SnapshotWanted) -> None:
        with suppress(Exception):  # the last sample can be a second old
            if progress.has_groups() and not self._client.has_ended:
                self._counts = progress.counts()
        groups = progress.group_states() if request.groups and not self._client.has_ended else []
        stack = _format(progress.main_frame(self._main))
        counts = self._counts.entered, self._counts.completed
        self._client.send(m.Snapshot(request.round, self._config.rank, "running", stack, *counts, groups=groups))


def _format(frame: Any) -> str:
    """A stack as diagnosis/stacks.py writes it: the innermost call last, and without our own frames."""
    lines: list[str] = []
    while frame and len(lines) < _MAX_FRAMES:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            lines.append(f'File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}')
        frame = frame.f_back
    return "\n".join(reversed(lines))
