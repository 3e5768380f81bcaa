"""A supervisor's connection to the coordinator, and what the task does about its loss."""

import os
import socket
from collections.abc import Callable
from functools import partial

from ..coordinator.report import Report
from ..diagnosis import summary
from ..diagnosis.records import Failure
from ..errors import Aborted, LaunchError, log, log_without_blocking
from ..launchers import slurm
from ..options import Options
from ..protocol import messages as m
from ..protocol import silence
from ..protocol.codec import Record
from ..protocol.connection import Connection
from ..rendezvous import signpost
from ..system import network
from ..system.loop import Loop
from .join import Joined, Rendezvous
from .state import CoordinatorLost

_PMIX_SWEEP = 1.0  # seconds in which Slurm kills all tasks of a step, once one of its PMIx clients has died


class Uplink:
    """`received` gets the coordinator's messages, and CoordinatorLost if the connection breaks."""

    def __init__(
        self, loop: Loop, rendezvous: Rendezvous, options: Options, report: Report, received: Callable[[Record], None]
    ) -> None:
        self._loop = loop
        self._rendezvous = rendezvous
        self._identity = rendezvous.identity
        self._options = options
        self._report = report
        self._received = received
        self._connection: Connection | None = None
        self._backlog: list[m.Message] = []  # what was sent before the task had joined
        self._is_written_off = False  # the coordinator has said that it takes this node for lost
        self._is_silent = False
        self._signpost: socket.socket | None = None

    @property
    def _is_reporter(self) -> bool:
        return self._assignment.job.backup_reporter == self._assignment.task

    def connect(self, joined: Joined) -> None:
        self._assignment, self._is_written_off, self._is_silent = joined.assignment, False, False
        self._connection = Connection(self._loop, joined.channel, self._from_coordinator, self._broken)
        timeout = self._options.node_timeout
        watch = silence.SilenceWatch(
            self._loop, joined.channel, silence.tasks_limit(timeout), self._quiet, self._silent
        )
        watch.start(silence.probe_interval(timeout))
        if not (joined.server or self._identity.is_hpc):
            self._signpost = signpost.put_up(joined.assignment.job.coordinator_node) or self._signpost
        while self._backlog:
            self._connection.send(self._backlog.pop(0))

    def send(self, message: m.Message) -> None:
        if self._connection:
            self._connection.send(message)
        else:
            self._backlog.append(message)

    def rejoin(self, last_attempt: m.LastAttempt) -> None:
        """Joins on a thread, since this loop still has ranks to stop and signals to take."""
        import threading

        results: list[Joined | LaunchError | Aborted] = []
        wakeup = os.eventfd(0)

        def join() -> None:
            try:
                results.append(self._rendezvous.join_again(last_attempt))
            except (LaunchError, Aborted) as error:
                results.append(error)
            os.eventfd_write(wakeup, 1)

        def joined() -> None:
            thread.join()
            self._loop.forget(wakeup)
            os.close(wakeup)
            self._rejoined(results[0])

        self._loop.on_readable(wakeup, joined)
        thread = threading.Thread(target=join, daemon=True)
        thread.start()

    def report_loss(self, end: m.End, meaning: str) -> None:
        """Says what the coordinator no longer can. `meaning` is that of state.ReportLoss."""
        job = self._assignment.job
        gone = f"the coordinator on {job.coordinator_node} is gone"
        if meaning == "failure":
            text = summary.coordinator_lost(job, end, self._options)
            failure = Failure(end.kind, job.coordinator_rank, job.coordinator_node, end.status, text)
            self._report.fail(failure)
            self._report.amend(failure)
        elif meaning == "copy":
            if self._identity.has_own_log:
                log(summary.coordinator_lost(job, end, self._options))
        elif meaning == "also":
            log(summary.node_lost_too(job.coordinator_node, self._options))
        elif meaning == "rejoin":
            log(f"{gone}; waiting up to {self._options.init_timeout:g} s (--init-timeout) for it to come back.")
        else:
            effect = (
                "no table of results follows"
                if self._options.independent
                else "a rank that fails no longer ends the job"
            )
            warning = f"warning: {gone}, so {effect}."
            self._loop.after(1, partial(log, warning))  # a task that exits before that has no need of it

    def is_coordinator_back(self) -> bool:
        """Whether it answers again. Then it was this node that had left the network, and the job is not ours to end."""
        return self._is_silent and self._rendezvous.has_coordinator()

    def tell_slurm(self) -> None:
        """Does what the lost coordinator would have done: has the job requeued, or its step cancelled."""
        from ..coordinator import requeue

        job, options, step = self._assignment.job, self._options, self._identity.step
        if job.requeues < options.max_requeues:
            cause = f"{job.coordinator_node} is lost"
            order = requeue.Order(job.requeues, options.max_requeues, cause, [job.coordinator_node])
            if requeue.requeue(order, self._report.amend_requeued, lambda: not self.is_coordinator_back()):
                return
        silent_nodes = {job.coordinator_node: job.coordinator_address}
        if step and self._is_silent and not requeue.leave_to_slurm(silent_nodes, options):
            slurm.cancel_step(step)

    def _rejoined(self, result: Joined | LaunchError | Aborted) -> None:
        if isinstance(result, Joined):
            self.connect(result)
            self._received(result.assignment)
            return
        if isinstance(result, LaunchError):
            log(str(result))
        self._received(m.Release())

    def _from_coordinator(self, message: m.Message) -> None:
        if isinstance(message, m.TaskAssignment):
            self._assignment = message
        elif isinstance(message, m.Fence):
            self._is_written_off = True
        self._received(message)

    def _quiet(self) -> None:
        if self._is_reporter and not self._is_cut_off():
            from ..coordinator import requeue

            node = self._assignment.job.coordinator_node
            requeue.log_past_srun(summary.node_is_quiet(node, self._options), [node])

    def _broken(self, error: OSError) -> None:
        """The connection was closed if the coordinator's task has died, and timed out if a node is silent."""
        if self._is_written_off:
            self._received(CoordinatorLost(m.End("lost", 1), is_cut_off=True))
        elif isinstance(error, ConnectionError):
            if self._options.max_requeues:
                log_without_blocking()
            # That death may only be the first of the sweep, after the coordinator has named the real cause.
            may_be_sweep = self._identity.step is not None and self._identity.pmi == "pmix"
            self._received(CoordinatorLost(m.End("vanished", 137), report_delay=_PMIX_SWEEP if may_be_sweep else 0))
        else:
            self._silent()

    def _silent(self) -> None:
        """Where a spare may be about to start, the ranks are killed before anything else, such as asking why."""
        assert self._connection
        options = self._options
        if options.replaces_nodes:
            self._received(m.Fence())
        self._connection.close()
        self._is_silent = True
        is_cut_off = (self._is_reporter or options.can_recover) and self._is_cut_off()
        if is_cut_off and options.can_recover:
            self._received(m.Fence())
        if self._identity.step:
            log_without_blocking()
        self._received(CoordinatorLost(m.End("lost", 1), is_cut_off))

    def _is_cut_off(self) -> bool:
        own = self._assignment
        return network.is_cut_off(own.address, own.job.third_parties, own.job.ports.store)
