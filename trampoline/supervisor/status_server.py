"""The coordinator's side of `trampoline status`. A file that only the job's owner can read has the port and the key."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from ..errors import LaunchError
from ..files import write_atomically
from ..ipc import messages as m
from ..ipc.channel import Channel
from ..ipc.loop import Loop
from ..rendezvous import network
from ..rendezvous.acceptor import Acceptor
from ..rendezvous.endpoint import Location
from .report import Report
from .survey import Survey

_WAIT = 1.1  # seconds for the ranks' answers
_MOST_UNAUTHENTICATED = 64
_JOB_IDS = ("SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def jobs_directory() -> str:
    """Not under XDG_STATE_HOME, which a job and a login shell need not share."""
    return os.path.expanduser("~/.local/state/trampoline")


def serve(loop: Loop, survey: Survey, report: Report, home: m.TaskAssignment) -> Callable[[], None]:
    """Returns the function that withdraws the file. A job whose home cannot be written runs all the same."""
    names, path = _names(report), f"{jobs_directory()}/{report.run}.json"

    def answer(channel: Channel, request: m.Message) -> None:
        def reply(snapshots: dict[int, m.Snapshot]) -> None:
            from .status_view import render

            assert isinstance(request, m.StatusWanted)
            loop.send(channel, m.StatusText(render(names[0], report, snapshots, request)))

        loop.listen(channel, lambda _: None, lambda _: None)
        survey.take(report.ranks, _WAIT, reply)

    def withdraw() -> None:
        with suppress(OSError):
            os.unlink(path)

    with suppress(OSError, LaunchError):
        private = home.job.nodes == 1 and len(names) == 1  # with no scheduler, there is no login node either
        listener = network.listen(0, private)
        own = [network.LOOPBACK] if private else [home.address, *network.own_hosts("")]
        hosts = [host for host in dict.fromkeys(own) if private or not network.is_loopback(host)]
        endpoint = m.Endpoint(hosts, network.port_of(listener), os.urandom(16).hex())
        Acceptor(loop, listener, Location(endpoint.key, True, ()), answer, _MOST_UNAUTHENTICATED)
        job = m.RunningJob(names, report.program, report.size, report.started, socket.gethostname(), endpoint)
        os.makedirs(jobs_directory(), 0o700, exist_ok=True)
        write_atomically(path, m.encode(job).decode(), mode=0o600)
    return withdraw


def _names(report: Report) -> list[str]:
    """What a user may call this job, the most exact first."""
    env = os.environ
    array = f"{env['SLURM_ARRAY_JOB_ID']}_{env.get('SLURM_ARRAY_TASK_ID')}" if "SLURM_ARRAY_JOB_ID" in env else None
    return [name for name in (report.step, *map(env.get, _JOB_IDS), array, report.run) if name]
