"""`trampoline status`: find the user's running job, and print what its coordinator says of it."""

import glob
import json
import os
import socket
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta

from ..errors import LaunchError
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..rendezvous import client
from ..rendezvous.dialer import Dialer
from ..rendezvous.endpoint import Location
from ..rendezvous.secret import SecretSource
from ..system import files, linux, network
from ..system.tables import align

_CONNECT_WAIT = 0.7
_ANSWER_WAIT = 10.0
_MAX_AGE = timedelta(days=90)  # after this, a job whose port is refused is taken to have ended


@dataclass(frozen=True)
class _Answering:
    """A job whose coordinator has picked up."""

    job: m.RunningJob
    channel: Channel
    greeting: handshake.Greeting


def status(name: str | None, as_json: bool, stacks: bool) -> str:
    """The text about the job of that name, or about the only one. With several, it is a list of them."""
    jobs = {path: job for path, job in _recorded().items() if not name or name.lower() in map(str.lower, job.names)}
    found = _call_all(jobs)
    if len(found) > 1:
        return _listing([one.job for one in found], as_json)
    if found:
        return _ask(found[0], m.StatusWanted(as_json, stacks))
    if unreachable := [job for path, job in jobs.items() if os.path.exists(path)]:
        job = unreachable[-1]
        cause = f"cannot reach job {job.names[0]}: it was killed, or a firewall is in the way"
        fix = f"if that job still runs, ask from {job.host} or from another of its nodes"
        raise LaunchError(f"{cause}, or its coordinator's node {job.host} is lost or silent.", fix)
    cause = f"you have no running job {name[:80]!r}." if name else "you have no running job."
    raise LaunchError(cause, "a job shows here once its ranks have met, if it is watched and shares this home")


def _recorded() -> dict[str, m.RunningJob]:
    """The user's jobs by the path of their file, the oldest first."""
    jobs = {}
    for path in sorted(glob.glob(f"{glob.escape(files.state_directory())}/*.json")):
        with suppress(ValueError):
            jobs[path] = m.decode(files.read_shared(path, must_be_private=True), m.RunningJob)
    return jobs


def _call_all(jobs: dict[str, m.RunningJob]) -> list[_Answering]:
    """Dials all jobs at once, in threads, since even the look-up of a name can hang. Removes those that are gone."""
    found: dict[str, _Answering | None] = {}

    def call(path: str, job: m.RunningJob) -> None:
        if _is_gone(job):
            files.remove(path)
        else:
            found[path] = _call(job)

    deadline = time.monotonic() + _CONNECT_WAIT + 0.1
    threads = [threading.Thread(target=call, args=item, daemon=True) for item in jobs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return [answering for path in jobs if (answering := found.get(path))]


def _call(job: m.RunningJob) -> _Answering | None:
    endpoint = job.endpoint
    if network.is_loopback(endpoint.hosts[0]) and job.host != socket.gethostname():
        return None
    location = Location(endpoint.key, is_coordinator=False, ports=(endpoint.port,), hosts=tuple(endpoint.hosts))
    with closing(Dialer(location, _CONNECT_WAIT)) as dialer:
        for channel, greeting in dialer.greetings():
            return _Answering(job, channel, greeting)
    return None


def _is_gone(job: m.RunningJob) -> bool:
    """Whether a job was killed, and has left its file.

    Its node then refuses the port. But so may a firewall, so that is proof only on the job's own machine.
    """
    is_here = job.machine == linux.machine_id()
    if not is_here and time.time() - job.started < _MAX_AGE.total_seconds():
        return False
    host = network.LOOPBACK if is_here else job.endpoint.hosts[0]
    try:
        socket.create_connection((host, job.endpoint.port), _CONNECT_WAIT / 3).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _ask(answering: _Answering, request: m.StatusWanted) -> str:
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


def _listing(jobs: list[m.RunningJob], as_json: bool) -> str:
    named = {_unique_name(job, jobs): job for job in jobs}
    if as_json:
        rows = [{"job": name, "program": job.program, "world_size": job.size} for name, job in named.items()]
        return json.dumps({"jobs": rows})
    lines = [("job", "program", "ranks", "up")]
    for name, job in named.items():
        lines.append((name, job.program, str(job.size), str(timedelta(seconds=int(time.time() - job.started)))))
    return f"{align(lines)}\nname one: trampoline status {list(named)[-1]}"


def _unique_name(job: m.RunningJob, jobs: list[m.RunningJob]) -> str:
    """The job's best name, unless another job has it too. The last, its run's, is always its own."""
    is_shared = any(job.names[0] in other.names for other in jobs if other is not job)
    return job.names[-1] if is_shared else job.names[0]
