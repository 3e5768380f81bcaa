"""A task's side of the rendezvous."""

import itertools
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import Aborted, LaunchError
from ..ipc.channel import UNAUTHENTICATED_LIMIT, Channel
from ..ipc.messages import PROTOCOL, Abort, ForeignJoin, ForeignTask, Greeting, JoinRequest, TaskAssignment
from ..version import RELEASE
from . import address_file, network
from .endpoint import Location

_STAGGER = 0.1  # seconds that a silent address has, before the next is tried beside it
_REDIAL = 10.0  # seconds after which a silent address is dialled anew


def release_mismatch(release: str, who: str) -> str:
    cause = f"the releases of trampoline differ: {socket.gethostname()} has {RELEASE}, and {who} has {release}."
    return str(LaunchError(cause, "install one release on all nodes"))


def join(location: Location, request: JoinRequest, timeout: float) -> Channel:
    """Returns once the coordinator has accepted the request."""
    deadline = time.monotonic() + timeout
    while found := connect(location, deadline):
        channel, greeting = found
        if greeting.protocol == PROTOCOL:
            channel.send(replace(request, key=location.key, address=network.own_address(channel.socket)))
        else:
            error = release_mismatch(greeting.release, "the coordinator's node")
            channel.send(ForeignJoin(location.key, ForeignTask(request.rank, request.size, request.node, error)))
        channel.keep_alive(timeout + 10)
        try:
            channel.receive_one()
            return channel
        except OSError:
            channel.close()
    raise _unreachable(location, request, timeout)


def wait_for_assignment(channel: Channel) -> TaskAssignment:
    with suppress(OSError):
        match channel.receive_one():
            case TaskAssignment() as assignment:
                return assignment
            case Abort(status):
                raise Aborted(status)
    raise LaunchError("the coordinator's task died before all ranks had come.")


def connect(location: Location, deadline: float) -> tuple[Channel, Greeting] | None:
    """Try the coordinator's possible addresses in order, again and again, until one gives the right greeting."""
    started = time.monotonic()
    resolved: dict[str, list[str]] = {}
    turns = itertools.cycle([location.ports, *[location.ports[:1]] * 3])  # the first port is seldom taken
    with selectors.DefaultSelector() as calls:
        try:
            while time.monotonic() < deadline:
                places = [(host, port) for port in next(turns) for host in location.hosts]
                if not places or time.monotonic() > started + address_file.LAST_RESORT:
                    places = address_file.read(location.files) + places
                for host, port in dict.fromkeys(places):
                    resolved[host] = resolved.get(host) or network.resolve(host)
                    for address in resolved[host]:
                        if _dial(calls, (address, port)) and (found := _greeted(calls, location, _STAGGER)):
                            return found
                pause = min(1.0, 0.005 + (time.monotonic() - started) / 10)
                if not calls.get_map():
                    time.sleep(pause)
                elif found := _greeted(calls, location, pause):
                    return found
            return None
        finally:
            for call in list(calls.get_map().values()):
                _hang_up(calls, call.fileobj)


def _dial(calls: selectors.BaseSelector, place: tuple[str, int]) -> bool:
    for call in list(calls.get_map().values()):
        if call.data[0] == place:
            if time.monotonic() < call.data[1] + _REDIAL:
                return False
            _hang_up(calls, call.fileobj)
    with suppress(OSError):
        connection = socket.socket(socket.AF_INET6 if ":" in place[0] else socket.AF_INET)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        connection.connect_ex(place)
        calls.register(Channel(connection, UNAUTHENTICATED_LIMIT), selectors.EVENT_READ, (place, time.monotonic()))
        return True
    return False


def _greeted(calls: selectors.BaseSelector, location: Location, seconds: float) -> tuple[Channel, Greeting] | None:
    for call, _ in calls.select(seconds):
        channel: Any = call.fileobj
        with suppress(OSError):
            messages = channel.receive()
            if not messages:
                continue
            if isinstance(messages[0], Greeting) and messages[0].greeting == location.greeting:
                calls.unregister(channel)
                channel.socket.setblocking(True)
                return Channel(channel.socket), messages[0]
        _hang_up(calls, channel)
    return None


def _hang_up(calls: selectors.BaseSelector, channel: Any) -> None:
    calls.unregister(channel)
    channel.close()


def _unreachable(location: Location, request: JoinRequest, timeout: float) -> LaunchError:
    cause = f"rank {request.rank} on {request.node} waited {timeout:g} s for the rendezvous"
    hosts = location.hosts or tuple(host for host, _ in address_file.read(location.files))[:1]
    if not hosts:
        directories = " or ".join(path.rpartition("/")[0] for path in location.files)
        fix = "start the wrapper on every rank; with no shared directory, pass --rdzv-backend mpi or --rdzv-endpoint"
        return LaunchError(f"{cause}: rank 0 never came, or its address is not visible in {directories}.", fix)
    if not network.resolve(hosts[0]):
        fix = "pass --rdzv-endpoint with an address of rank 0's node"
        return LaunchError(f"{cause}: the name {hosts[0]!r} does not resolve.", fix)
    host = request.node if location.private else hosts[0]
    ports = ", ".join(map(str, location.ports))
    return LaunchError(
        f"{cause}: the first rank on {host} (usually rank 0) never came, or its ports are blocked ({ports}).",
        "start the wrapper on every rank, with the same --rdzv options; on a slow cluster, raise --init-timeout",
    )
