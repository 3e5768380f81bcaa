"""The coordinator's side of `trampoline status`.

It has a listener of its own, since a job on one node meets on loopback. A file that only the job's owner can read has
the port, and a token that serves as the handshake's secret. So a login shell needs no TRAMPOLINE_SECRET.
"""

import os
import socket
from contextlib import suppress
from functools import partial

from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.connection import Connection
from ..rendezvous.endpoint import Location
from ..rendezvous.secret import Keyring, SecretSource, new_secret
from ..system import files, linux, network
from ..system.loop import Loop
from .acceptor import Acceptor
from .report import Report
from .survey import Snapshots, Survey

_WAIT = 1.5  # seconds for the ranks' answers
_MAX_STRANGERS = 64


class StatusServer:
    """Answers each question with a fresh look at every rank."""

    def __init__(self, loop: Loop, survey: Survey, report: Report) -> None:
        self._loop = loop
        self._survey = survey
        self._report = report
        self._path: str | None = None

    def open(self, own: m.TaskAssignment) -> None:
        """Listens, and writes the file. A job whose home cannot be written runs all the same."""
        names, report = self._report.names, self._report
        is_private = own.job.nodes == 1 and len(names) == 1  # with no scheduler, there is no login node either
        hosts = [network.LOOPBACK]
        if not is_private:
            everywhere = dict.fromkeys([own.address, *network.own_hosts("")])
            hosts = [host for host in everywhere if not network.is_loopback(host)]
        with suppress(OSError):
            listener = network.listen(0, is_private)
            endpoint = m.Endpoint(hosts, network.port_of(listener), key=own.job.run, token=new_secret())
            location = Location(endpoint.key, is_coordinator=True, ports=(endpoint.port,))
            keyring = Keyring(SecretSource(endpoint.token))
            Acceptor(self._loop, listener, location, keyring, self._admit, _MAX_STRANGERS)
            host, machine = socket.gethostname(), linux.machine_id()
            job = m.RunningJob(names, report.program, report.size, report.started, host, endpoint, machine)
            self._path = f"{files.state_directory()}/{own.job.run}.json"
            os.makedirs(files.state_directory(), 0o700, exist_ok=True)
            files.write_shared(self._path, m.encode(job).decode(), must_be_private=True)

    def close(self) -> None:
        if self._path:
            files.remove(self._path)

    def _admit(self, connection: Connection, _: handshake.Proof) -> None:
        connection.hand_over(partial(self._asked, connection), lambda _: None)

    def _asked(self, connection: Connection, request: m.Message) -> None:
        if isinstance(request, m.StatusWanted):
            self._survey.take(self._report.ranks, _WAIT, partial(self._reply, connection, request), gpus=True)

    def _reply(self, connection: Connection, request: m.StatusWanted, snapshots: Snapshots) -> None:
        from ..diagnosis.status_view import JobView, render

        report = self._report
        job = JobView(report.names[0], report.run, report.program, report.started, report.restarts, report.failure)
        connection.send(m.StatusText(render(job, report.ranks, snapshots, request)))
