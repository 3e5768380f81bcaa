"""A supervisor's connection to the coordinator."""

from collections.abc import Callable
from functools import partial

from ..coordinator.report import Report
from ..diagnosis import summary
from ..diagnosis.records import Failure
from ..errors import log
from ..launchers.identity import Identity
from ..options import Options
from ..protocol import messages as m
from ..protocol.codec import Record
from ..protocol.connection import Connection
from ..system import network
from ..system.loop import Loop
from .join import Joined
from .state import CoordinatorLost

_PMIX_SWEEP = 1.0  # seconds in which Slurm kills all tasks of a step, once one of its PMIx clients has died


class Uplink:
    """`received` gets the coordinator's messages, and CoordinatorLost if the connection breaks."""

    def __init__(
        self, loop: Loop, identity: Identity, options: Options, report: Report, received: Callable[[Record], None]
    ) -> None:
        self._loop = loop
        self._identity = identity
        self._options = options
        self._report = report
        self._received = received
        self._connection: Connection | None = None
        self._backlog: list[m.Message] = []  # what was sent before the task had joined

    def connect(self, joined: Joined) -> None:
        self._assignment = joined.assignment
        joined.channel.keep_alive(self._options.node_timeout)
        self._connection = Connection(self._loop, joined.channel, self._from_coordinator, self._lost)
        for message in self._backlog:
            self._connection.send(message)

    def send(self, message: m.Message) -> None:
        if self._connection:
            self._connection.send(message)
        else:
            self._backlog.append(message)

    def report_loss(self, end: m.End, meaning: str) -> None:
        """Says what the coordinator no longer can. `meaning` is that of state.ReportLoss."""
        job = self._assignment.job
        if meaning == "failure":
            text = summary.describe(job.coordinator_rank, job.coordinator_node, end, "", self._options)
            failure = Failure(end.kind, job.coordinator_rank, job.coordinator_node, end.status, text)
            self._report.fail(failure)
            self._report.amend(failure)
        elif meaning == "also":
            log(summary.node_lost_too(job.coordinator_node, self._options))
        else:
            gone = f"the coordinator on {job.coordinator_node} is gone"
            warning = f"warning: {gone}, so a rank that fails no longer ends the job."
            self._loop.after(1, partial(log, warning))  # a task that exits before that has no need of it

    def _from_coordinator(self, message: m.Message) -> None:
        if isinstance(message, m.TaskAssignment):
            self._assignment = message
        self._received(message)

    def _lost(self, error: OSError) -> None:
        """The connection was closed if the coordinator's task has died, and timed out if a node is silent."""
        own, job = self._assignment, self._assignment.job
        if isinstance(error, ConnectionError):
            # That death may only be the first of the sweep, after the coordinator has named the real cause.
            may_be_sweep = self._identity.step is not None and self._identity.pmi == "pmix"
            self._received(CoordinatorLost(m.End("vanished", 137), report_delay=_PMIX_SWEEP if may_be_sweep else 0))
            return
        is_reporter = job.backup_reporter == own.task
        is_cut_off = is_reporter and network.is_cut_off(own.address, job.third_parties, job.ports.store)
        self._received(CoordinatorLost(m.End("lost", 1), is_cut_off))
