"""The rank's one thread of ours. It answers the supervisor's questions, reports progress and samples waiting."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ... import torch_compat
from ...errors import LaunchError
from ...protocol import messages as m
from ...system import linux
from .. import native
from ..client import SupervisorClient
from ..process.threads import start_thread
from ..stdlib import _thread, signal, time
from . import frames, progress
from .nccl_watch import NcclWatch
from .time_meter import Stage, meter, seen
from .waits import WaitMeter

_SAMPLE = 0.03  # seconds between samples, on average
_DENSE_WINDOWS, _REST = 5, 4  # after those, sampling rests four times as long as each window took
_RESTING_SAMPLES = 100  # a resting thread still wakes this often within the time that the shares cover
_GOLDEN = 0.618034  # spreads the pauses evenly, so that no step time aliases with them
_JOIN_WAIT = 5.0  # seconds, well above the thread's longest pause, in case no supervisor wakes it
_BLIND_READS = 3  # a read can also fail while the program imports torch or changes its groups
_BLIND = "warning: --stall-timeout is off, since the progress of this torch or backend cannot be read."


class Monitor:
    """The thread. It wakes once a second, and about every 30 ms while it samples."""

    def __init__(
        self,
        config: m.BootConfig,
        client: SupervisorClient,
        on_waking: Callable[[], object],
        abort: Callable[[LaunchError], object],
    ) -> None:
        self._config, self._client, self._main = config, client, _thread.get_ident()
        self._on_waking = on_waking
        self._nccl = NcclWatch(config, client, abort)
        self._meter = WaitMeter()
        native.catch_once(signal.SIGURG)  # a handler in Python would not run inside a collective
        self._counts = progress.Counts()
        self._settled_counts: progress.Counts | None = None  # they look as if a collective were open, and none is
        self._mark: object = progress.NO_PROGRESS
        self._moves, self._moved_at = 0, time.monotonic()
        self._failed_reads = 0
        self._window_start = self._resumes_at = 0.0
        self._running = _thread.allocate_lock()

    def start(self) -> None:
        meter.started = time.monotonic()  # a template has made it long before
        self._client.call_before_end(self._send_last_counts)
        self._running.acquire()
        if start_thread(self._run):  # the program may take the GIL for good before the thread has run at all
            self._client.send(m.Monitoring())
        else:
            self._running.release()

    def join(self) -> None:
        """Waits for the thread, which leaves once the program has ended. Python's way to end it can abort the rank."""
        self._running.acquire(timeout=_JOIN_WAIT)

    def _run(self) -> None:
        try:
            self._watch()
        finally:
            self._running.release()

    def _watch(self) -> None:
        linux.name_thread("trampoline")
        period = self._config.options.progress_interval
        is_sampling, pause, phase, report_at, sampled_at = False, 0.0, 0.0, 0.0, time.monotonic()
        while self._client.is_connected:
            start = time.monotonic()
            self._client.wait(pause)
            with self._client.lock:  # the program's end waits for it, so this thread is never in torch at shutdown
                if self._client.has_ended:
                    return
                if native.catch_once(signal.SIGURG):
                    self._client.send(m.StacksWanted())
                self._on_waking()
                now = time.monotonic()
                is_sampling = self._sample(is_sampling, pause, now - sampled_at)
                sampled_at = now
                for request in self._client.take_requests():
                    self._answer(request)
                if start >= report_at:
                    report_at = start + period * 0.9
                    self._look_for_progress()
                    self._client.send(self._snapshot(m.UNASKED))
                    with suppress(Exception):  # the program may be changing its groups
                        self._nccl.check(self._counts, self._main)
            phase = (phase + _GOLDEN) % 1
            pause = min(period, (_SAMPLE if is_sampling else self._resting_pause()) * (0.5 + phase))

    def _resting_pause(self) -> float:
        """It grows with the job's age, so that a short job's share of communication is as exact as a long one's."""
        if self._config.size == 1 or meter.is_blind:
            return math.inf
        return max(_SAMPLE, (time.monotonic() - meter.started) / _RESTING_SAMPLES)

    def _sample(self, was_sampling: bool, pause: float, seconds: float) -> bool:
        """Notes whether the rank waits in a collective. Returns whether the next pause is part of a window."""
        with suppress(Exception):
            if not progress.has_groups():
                return False
            self._counts = counts = progress.counts()
            if counts.completed:
                meter.reach(Stage.COLLECTIVE)
            meter.is_blind |= progress.has_untimed_nccl() and self._config.size > 1
            if meter.is_blind:
                return False
            waited = seconds if progress.is_communicating(counts, frames.innermost(self._main)) else 0
            meter.add_communication(waited)
            now = time.monotonic()
            if not was_sampling:
                self._window_start = now
                return self._config.size > 1 and now >= self._resumes_at
            if not counts.is_timed:  # a rank that was in a collective would have let this thread run on time
                waited = min(waited, pause)
            if self._meter.sample(seen.steps or counts.enqueued, seconds, waited, counts.is_timed):
                self._client.send(waits_now := m.Waits(*self._meter.shares()))
                rest = _REST * (now - self._window_start) if waits_now.whole.windows >= _DENSE_WINDOWS else 0
                self._window_start, self._resumes_at = now, now + rest
            return now >= self._resumes_at
        return False

    def _look_for_progress(self) -> None:
        try:
            mark, self._failed_reads = progress.mark(), 0
        except Exception:
            mark, self._failed_reads = object(), self._failed_reads + 1  # so that it is never taken for a stall
            if self._failed_reads == _BLIND_READS and self._config.options.stall_timeout:
                self._client.log_once(_BLIND)
        if mark != self._mark:
            self._mark, self._moves, self._moved_at = mark, self._moves + 1, time.monotonic()

    def _answer(self, request: m.SnapshotWanted) -> None:
        self._look_for_progress()
        must_verify = self._may_be_stuck_on_cpus()
        groups = progress.group_states() if request.groups or must_verify else []
        if must_verify and not any(group.is_waiting for group in groups):
            self._settled_counts = self._counts
        self._client.send(self._snapshot(request.round, groups if request.groups else ()))

    def _may_be_stuck_on_cpus(self) -> bool:
        """gloo's counters stay behind after two collectives have finished out of order, and its entries do not.

        Reading those takes the rank's time, so it waits until half of a limit on stalls has passed. NCCL needs none.
        """
        options, still = self._config.options, time.monotonic() - self._moved_at
        is_suspect = any(limit and still >= limit / 2 for limit in (options.stall_timeout, options.stall_warning))
        with suppress(Exception):  # the program may be changing its groups
            return is_suspect and self._has_open_collective() and not torch_compat.nccl_backends()
        return False

    def _has_open_collective(self) -> bool:
        counts = self._counts
        return counts.enqueued > counts.completed and counts != self._settled_counts

    def _snapshot(self, number: int, groups: Sequence[m.GroupState] = ()) -> m.Snapshot:
        frame = frames.innermost(self._main)
        is_blocked = self._has_open_collective() or progress.is_in_distributed_call(frame)
        return m.Snapshot(
            round=number,
            rank=self._config.rank,
            state="running",
            stack=frames.of_thread(frame),
            entered=self._counts.entered,
            completed=self._counts.completed,
            groups=groups,
            work=progress.work(),
            moves=self._moves,
            is_blocked=is_blocked or meter.in_loader_since is not None,
        )

    def _send_last_counts(self) -> None:
        with suppress(Exception):  # the program may have run out of memory
            self._client.send(replace(self._snapshot(m.UNASKED), stack="", is_blocked=False))
