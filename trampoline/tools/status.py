"""`trampoline status`: find the user's running job, and print what its coordinator says of it."""

import glob
import json
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta

from ..errors import LaunchError
from ..files import read_text
from ..ipc import messages as m
from ..ipc.channel import Channel
from ..rendezvous import client, network
from ..rendezvous.endpoint import Location
from ..supervisor.status_server import jobs_directory
from ..tables import align

_CONNECT_WAIT, _ANSWER_WAIT = 0.7, 10.0


def status(name: str | None, as_json: bool, stacks: bool) -> str:
    jobs = {path: job for path, job in _recorded().items() if not name or name.lower() in map(str.lower, job.names)}
    found = _connect(jobs)
    if not found:
        if silent := [job for path, job in jobs.items() if os.path.exists(path)]:
            job = silent[-1]
            cause = (
                f"no job answers. The latest is {job.names[0]}, whose coordinator's node {job.host} is lost or silent."
            )
            raise LaunchError(cause, f"if that job still runs, ask from {job.host} or from another of its nodes")
        cause = f"you have no running job {name[:80]!r}." if name else "you have no running job."
        raise LaunchError(cause, "a job shows here once its ranks have met, if it is watched and shares this home")
    if len(found) > 1:
        return _listing([job for job, _ in found], as_json)
    job, channel = found[0]
    channel.socket.settimeout(_ANSWER_WAIT)
    channel.send(m.StatusWanted(job.endpoint.key, as_json, stacks))
    with suppress(OSError):
        while not (replies := channel.receive(1 << 20)):
            pass
        if isinstance(replies[0], m.StatusText):
            return replies[0].text
    raise LaunchError(f"job {job.names[0]} did not answer.", "it may just have ended; ask again")


def _recorded() -> dict[str, m.RunningJob]:
    """By path, the oldest first. Root could read another user's files, but is not their job's owner."""
    jobs = {}
    for path in sorted(glob.glob(f"{glob.escape(jobs_directory())}/*.json")):
        with suppress(OSError, ValueError):
            if os.stat(path).st_uid == os.getuid():
                jobs[path] = m.decode(read_text(path), m.RunningJob)
    return jobs


def _connect(jobs: dict[str, m.RunningJob]) -> list[tuple[m.RunningJob, Channel]]:
    """All at once, in threads, since even the look-up of a name can hang."""
    deadline, found = time.monotonic() + _CONNECT_WAIT, {}

    def call(path: str, job: m.RunningJob) -> None:
        endpoint = job.endpoint
        if network.is_loopback(endpoint.hosts[0]) and job.host != socket.gethostname():
            return
        if _is_gone(job):
            with suppress(OSError):
                os.unlink(path)
        elif greeted := client.connect(
            Location(endpoint.key, False, (endpoint.port,), tuple(endpoint.hosts)), deadline
        ):
            found[path] = job, greeted[0]

    threads = [threading.Thread(target=call, args=item, daemon=True) for item in jobs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline + 0.1 - time.monotonic()))
    return [found[path] for path in jobs if path in found]


def _is_gone(job: m.RunningJob) -> bool:
    """A killed job leaves its file. Its node then refuses the port."""
    try:
        socket.create_connection((job.endpoint.hosts[0], job.endpoint.port), _CONNECT_WAIT / 3).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _listing(jobs: list[m.RunningJob], as_json: bool) -> str:
    ids = [job.names[0] if sum(job.names[0] in one.names for one in jobs) == 1 else job.names[-1] for job in jobs]
    if as_json:
        rows = [
            {"job": name, "program": job.program, "world_size": job.size} for name, job in zip(ids, jobs, strict=True)
        ]
        return json.dumps({"jobs": rows})
    lines = [
        (name, job.program, str(job.size), str(timedelta(seconds=int(time.time() - job.started))))
        for name, job in zip(ids, jobs, strict=True)
    ]
    return f"{align([('job', 'program', 'ranks', 'up'), *lines])}\nname one: trampoline status {ids[-1]}"
