"""Saying where the ranks were, if a job had long been still when it was ended from outside."""

import signal
from functools import partial

from ..diagnosis import stalls, summary
from ..diagnosis.records import latest_snapshots
from ..protocol import messages as m
from ..system.loop import Loop
from ..system.signals import ENDING_SIGNALS
from . import console
from .attempt import Attempt
from .report import Report
from .survey import Snapshots

_SIGNAL_WAIT = 2.0  # seconds for the other tasks' word of a signal; one on a lost node sends none


class HangCheck:
    """For one attempt. A signal can kill the ranks at once, so each task sends their last snapshots ahead of it."""

    def __init__(self, loop: Loop, report: Report, attempt: Attempt) -> None:
        self._loop = loop
        self._report = report
        self._attempt = attempt
        self._at_signal: Snapshots = {}
        self._is_waiting = False
        self._is_over = False

    def signalled(self, member: int, name: str, is_last: bool) -> None:
        """Does not wait for the ranks' exit: one in a collective runs no handler, and is killed with its task."""
        number, task = signal.Signals[name], self._attempt.assignments.get(member)
        if number not in ENDING_SIGNALS or not task:
            return
        for place in task.ranks:
            record = self._attempt.ranks[place.rank]
            if record.snapshot and record.end != m.End("exit"):
                self._at_signal[place.rank] = record.snapshot
        if is_last:
            self._check(f"{name} came", 128 + number)
        elif not self._is_waiting:
            self._is_waiting = True
            self._loop.after(_SIGNAL_WAIT, partial(self._stop_waiting, f"{name} came", 128 + number))

    def attempt_ended(self, reason: str, status: int) -> None:
        """A job that has made progress after the signal, and has ended well, was only slow."""
        report, latest = self._report, latest_snapshots(self._attempt.ranks)
        if not status and any(latest[rank].moves > then.moves for rank, then in self._at_signal.items()):
            report.hang = None
        elif reason == "time-limit":
            self._check("its time ran out", status)
        elif reason == "signalled" and report.signals:
            self._check(f"{report.signals[-1]} came", status)
        self._is_over = True

    def _stop_waiting(self, ending: str, status: int) -> None:
        self._is_waiting = False
        self._check(ending, status)

    def _check(self, ending: str, status: int) -> None:
        report, ranks = self._report, self._attempt.ranks
        if self._is_over or report.hang or report.failure:
            return
        snapshots = latest_snapshots(record for record in ranks if record.end != m.End("exit")) | self._at_signal
        if stalls.is_hung(snapshots.values()):
            report.hang = summary.hung(ranks, snapshots, ending, status)
            report.save("signalled")
            report.save_record("signalled", status)
            console.log_at_the_end(report.hang.summary, report.signals)
