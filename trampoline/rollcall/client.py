"""A rank's side of the roll call."""

import itertools
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ..errors import Problem
from . import board, network
from .layout import Hello, Seat
from .meeting import Meeting
from .wire import STRANGER_LIMIT, Channel

_PATIENCE = 0.1  # seconds that a silent address has, before the next is tried beside it
_REDIAL = 10.0  # seconds after which a silent address is dialled anew


class Stopped(Exception):
    """The hub has ended the launch, and has said why."""

    def __init__(self, status: int) -> None:
        self.status = status


def answer(meeting: Meeting, hello: Hello, timeout: float) -> tuple[Channel, Seat]:
    """Report to the hub, and wait until every rank has."""
    channel = report(meeting, hello, timeout)
    return channel, wait_for_seat(channel)


def report(meeting: Meeting, hello: Hello, timeout: float) -> Channel:
    deadline = time.monotonic() + timeout
    while channel := find_hub(meeting, deadline):
        address = network.own_address(channel.socket)
        channel.send("hello", key=meeting.key, hello=asdict(replace(hello, address=address)))
        channel.socket.settimeout(None)
        channel.keep_alive(timeout + 10)
        try:
            channel.receive_one()  # "wait": the hub has this rank on its list
            return channel
        except OSError:
            channel.close()
    raise _unreachable(meeting, hello, timeout)


def wait_for_seat(channel: Channel) -> Seat:
    try:
        reply = channel.receive_one()
    except OSError:
        raise Problem("the rank that held the roll call died before all ranks had come.") from None
    if reply["type"] == "stop":
        raise Stopped(reply["status"])
    return Seat(**reply["seat"])


def find_hub(meeting: Meeting, deadline: float) -> Channel | None:
    """Try the hub's possible addresses in order, again and again, until one gives the right greeting."""
    started = time.monotonic()
    resolved: dict[str, list[str]] = {}
    turns = itertools.cycle([meeting.ports, *[meeting.ports[:1]] * 3])  # the first port is seldom taken
    with selectors.DefaultSelector() as calls:
        try:
            while time.monotonic() < deadline:
                places = [(host, port) for port in next(turns) for host in meeting.hosts]
                if not places or time.monotonic() > started + board.LAST_RESORT:
                    places = board.read(meeting.files) + places
                for host, port in dict.fromkeys(places):
                    resolved[host] = resolved.get(host) or network.resolve(host)
                    for address in resolved[host]:
                        if _dial(calls, (address, port)) and (hub := _greeted(calls, meeting, _PATIENCE)):
                            return hub
                pause = min(1.0, 0.005 + (time.monotonic() - started) / 10)
                if not calls.get_map():
                    time.sleep(pause)
                elif hub := _greeted(calls, meeting, pause):
                    return hub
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
        calls.register(Channel(connection, STRANGER_LIMIT), selectors.EVENT_READ, (place, time.monotonic()))
        return True
    return False


def _greeted(calls: selectors.BaseSelector, meeting: Meeting, seconds: float) -> Channel | None:
    for call, _ in calls.select(seconds):
        channel: Any = call.fileobj
        with suppress(OSError):
            messages = channel.receive()
            if not messages:
                continue
            if messages[0].get("greeting") == meeting.greeting:
                calls.unregister(channel)
                channel.socket.settimeout(10)
                return Channel(channel.socket)
        _hang_up(calls, channel)
    return None


def _hang_up(calls: selectors.BaseSelector, channel: Any) -> None:
    calls.unregister(channel)
    channel.close()


def _unreachable(meeting: Meeting, hello: Hello, timeout: float) -> Problem:
    cause = f"rank {hello.rank} on {hello.node} waited {timeout:g} s for the roll call"
    hosts = meeting.hosts or tuple(host for host, _ in board.read(meeting.files))[:1]
    if not hosts:
        folders = " or ".join(path.rpartition("/")[0] for path in meeting.files)
        fix = "start the wrapper on every rank; with no shared folder, pass --rdzv-backend mpi or --rdzv-endpoint"
        return Problem(f"{cause}: rank 0 never came, or its address is not visible in {folders}.", fix)
    if not network.resolve(hosts[0]):
        fix = "pass --rdzv-endpoint with an address of rank 0's node"
        return Problem(f"{cause}: the name {hosts[0]!r} does not resolve.", fix)
    host = hello.node if meeting.private else hosts[0]
    ports = ", ".join(map(str, meeting.ports))
    return Problem(
        f"{cause}: the first rank on {host} (usually rank 0) never came, or its ports are blocked ({ports}).",
        "start the wrapper on every rank, with the same --rdzv options; on a slow cluster, raise --init-timeout",
    )
