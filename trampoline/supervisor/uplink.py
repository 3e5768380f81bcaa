"""A supervisor's connection to the coordinator, and what follows when it breaks."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..errors import log
from ..ipc import messages as m
from ..ipc.loop import Loop
from ..launchers.identity import Identity
from ..options import Options
from ..rendezvous import network
from ..rendezvous.join import Joined
from . import summary
from .report import Failure, Report


class Uplink:
    """`received` gets the coordinator's messages. The last one is always a Release, also when the connection breaks."""

    def __init__(
        self, loop: Loop, identity: Identity, options: Options, report: Report, received: Callable[[m.Message], None]
    ) -> None:
        self._loop, self._identity, self._options, self._report = loop, identity, options, report
        self._received = received
        self._joined: Joined | None = None
        self._backlog: list[m.Message] = []
        self._settled = False  # the coordinator's loss would change nothing
        self._coordinator_done = False
        self._cancels = False
        self.window_end = 0.0  # of this task's latest signal

    @property
    def is_connected(self) -> bool:
        return self._joined is not None

    @property
    def is_deputy(self) -> bool:
        return bool(self._joined and self._joined.assignment.job.deputy == self._identity.rank)

    def connect(self, joined: Joined) -> None:
        self._joined = joined
        joined.channel.keep_alive(self._options.node_timeout)
        self._loop.listen(joined.channel, self._from_coordinator, self._lost)
        for message in self._backlog:
            self.send(message)

    def send(self, message: m.Message) -> None:
        if self._joined:
            self._loop.send(self._joined.channel, message)
        else:
            self._backlog.append(message)

    def cancel_at_exit(self) -> None:
        self._cancels = True

    def close(self) -> None:
        """srun would wait for the tasks of a lost node, so one supervisor cancels the step."""
        if self._cancels and self._identity.step:
            with suppress(OSError):
                os.waitpid(os.posix_spawnp("scancel", ["scancel", "--quiet", self._identity.step], os.environ), 0)

    def _from_coordinator(self, message: m.Message) -> None:
        match message:
            case m.Stop() | m.Release():
                self._settled = True
            case m.CoordinatorDone():
                self._coordinator_done = True
            case m.Restart():
                self._settled = self._coordinator_done = False
        self._received(message)

    def _lost(self, error: OSError) -> None:
        assert self._joined
        if self._coordinator_done and not self._settled and self.is_deputy and self._options.watch is not False:
            node = self._joined.assignment.job.coordinator_node
            warning = f"warning: the coordinator on {node} is gone, so a rank that fails no longer ends the job."
            self._loop.after(1, partial(log, warning))
        if self._settled or self._coordinator_done:
            self._received(m.Release())
        elif self._loop.now < self.window_end:  # the scheduler may have ended that task, while others still save
            self._received(m.Release())
            self._loop.at(self.window_end, partial(self._fail, error))
        else:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        assert self._joined
        place, options = self._joined.assignment, self._options
        end = m.End("vanished", 137) if isinstance(error, ConnectionError) else m.End("lost", 1)
        lost, job = end.kind == "lost", place.job
        if self.is_deputy and not (lost and network.is_cut_off(place.address, job.third_parties, job.store_port)):
            text = summary.describe(job.coordinator_rank, job.coordinator_node, end, "", options)
            failure = Failure(end.kind, job.coordinator_rank, job.coordinator_node, end.status, text)
            self._report.announce(failure)
            self._report.amend(failure)
            self._cancels = lost
        self._received(m.Stop(end.status, options.grace))
        # Only the coordinator knew when the others have exited, so the step is not cancelled before they must have.
        wait = options.grace + options.kill_after if self._cancels else 0.5
        self._loop.after(wait, partial(self._received, m.Release(end.status)))
