"""Finding the user's running jobs by the files that their coordinators leave, and asking one."""

import glob
import os
import re
import socket
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from ..errors import LaunchError
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..rendezvous import client
from ..rendezvous.dialer import Dialer
from ..rendezvous.endpoint import Location
from ..rendezvous.secret import SecretSource
from ..system import files, linux, network

_CONNECT_WAIT = 0.7
_ANSWER_WAIT = 10.0
_SLURM_WAIT = 1.0
_MAX_AGE = 90 * 86400  # seconds, after which a job whose port is refused is taken to have ended


@dataclass(frozen=True)
class Answering:
    """A job whose coordinator has picked up."""

    job: m.RunningJob
    channel: Channel
    greeting: handshake.Greeting


def is_named(names: Sequence[str], name: str | None) -> bool:
    """True for any job if there is no name."""
    return not name or name.lower() in (str(one).lower() for one in names)


def call() -> tuple[list[Answering], list[m.RunningJob]]:
    """The jobs that answer, and those that may be running although they do not.

    A job that was killed whole has left its file, which is removed here.
    """
    jobs = _recorded()
    answering, refusing = _call_all(jobs)
    gone = _proven_gone({path: jobs[path] for path in refusing})
    files.remove(*gone)
    silent = [job for path, job in jobs.items() if path not in answering and path not in gone]
    return list(answering.values()), silent


def _recorded() -> dict[str, m.RunningJob]:
    """The user's jobs by the path of their file, the oldest first."""
    jobs = {}
    for path in sorted(glob.glob(f"{glob.escape(files.state_directory())}/*.json")):
        with suppress(ValueError):
            jobs[path] = m.decode(files.read_shared(path, must_be_private=True), m.RunningJob)
    return jobs


def _call_all(jobs: dict[str, m.RunningJob]) -> tuple[dict[str, Answering], list[str]]:
    """Dials all jobs at once, in threads, since even the look-up of a name can hang. Also gives those that refuse."""
    found: dict[str, Answering | None] = {}
    refusing: list[str] = []

    def dial(path: str, job: m.RunningJob) -> None:
        if _refuses(job):
            refusing.append(path)
        else:
            found[path] = _call(job)

    deadline = time.monotonic() + _CONNECT_WAIT + 0.1
    threads = [threading.Thread(target=dial, args=item, daemon=True) for item in jobs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {path: answering for path in jobs if (answering := found.get(path))}, list(refusing)


def _call(job: m.RunningJob) -> Answering | None:
    endpoint = job.endpoint
    if network.is_loopback(endpoint.hosts[0]) and job.host != socket.gethostname():
        return None
    location = Location(endpoint.key, is_coordinator=False, ports=(endpoint.port,), hosts=tuple(endpoint.hosts))
    with closing(Dialer(location, _CONNECT_WAIT)) as dialer:
        for channel, greeting in dialer.greetings():
            return Answering(job, channel, greeting)
    return None


def _refuses(job: m.RunningJob) -> bool:
    is_here = job.machine == linux.machine_id()
    if network.is_loopback(job.endpoint.hosts[0]) and not is_here:
        return False
    host = network.LOOPBACK if is_here else job.endpoint.hosts[0]
    try:
        socket.create_connection((host, job.endpoint.port), _CONNECT_WAIT / 3).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _proven_gone(refusing: dict[str, m.RunningJob]) -> list[str]:
    """A firewall may refuse a port too. So that is proof only on the job's own machine, or if Slurm agrees."""
    is_step = {path: re.fullmatch(r"\d+\.\d+", job.names[0]) for path, job in refusing.items()}
    steps = _slurm_steps() if any(is_step.values()) else None
    return [
        path
        for path, job in refusing.items()
        if job.machine == linux.machine_id()
        or time.time() - job.started > _MAX_AGE
        or (is_step[path] and steps is not None and not _is_listed(job, steps))
    ]


def _is_listed(job: m.RunningJob, steps: Collection[str]) -> bool:
    """squeue gives a step of an array's task as "4711_3.0"."""
    number = job.names[0].partition(".")[2]
    return any(f"{name}.{number}" in steps for name in job.names)


def _slurm_steps() -> Collection[str] | None:
    """The user's running steps. None if Slurm cannot be asked."""
    from ..launchers import scontrol

    with suppress(scontrol.SlurmError):
        command = ["squeue", "--noheader", "--steps", "--all", f"--user={os.getuid()}", "--format=%i"]
        return set(scontrol.run(command, _SLURM_WAIT).split())
    return None


def ask(answering: Answering, request: m.StatusWanted) -> str:
    job, channel, greeting = answering.job, answering.channel, answering.greeting
    if greeting.protocol != handshake.PROTOCOL:
        raise handshake.release_mismatch("this command", f"job {job.names[0]}", greeting.release)
    is_admitted = client.authenticate(channel, greeting, SecretSource(job.endpoint.token), _ANSWER_WAIT)
    if is_admitted is False:
        raise LaunchError(f"job {job.names[0]} does not accept the token in its file.", "leave that file as it is")
    if is_admitted:
        with suppress(OSError):
            channel.socket.settimeout(_ANSWER_WAIT)
            channel.send(request)
            if isinstance(reply := channel.receive_one(), m.StatusText):
                return reply.text
    raise LaunchError(f"job {job.names[0]} did not answer.", "it may just have ended; ask again")
