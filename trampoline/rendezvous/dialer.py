"""Finding the coordinator among the addresses and ports at which it may be."""

import itertools
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ..protocol.channel import UNAUTHENTICATED_LIMIT, Channel
from ..protocol.handshake import Greeting
from ..system import network
from . import address_file
from .endpoint import Location

_STAGGER = 0.1  # seconds that a silent address has, before the next is tried beside it
_REDIAL = 10.0  # seconds after which a silent address is dialled anew
_RESOLVE_AGAIN = 3.0  # seconds; a pod that is made again has its old name, and another address

_Place = tuple[str, int]


@dataclass(frozen=True)
class _Call:
    channel: Channel
    started: float


class Dialer:
    """Dials each place in turn, again and again, with pauses that grow to a second. Close it when done."""

    def __init__(self, location: Location, seconds: float) -> None:
        self._location = location
        self._started = time.monotonic()
        self._deadline = self._last_deadline = self._started + seconds
        self._selector = selectors.DefaultSelector()
        self._calls: dict[_Place, _Call] = {}  # those that have not been answered
        self._addresses: dict[str, list[str]] = {}
        self._resolved_at: dict[str, float] = {}

    def greetings(self) -> Iterator[tuple[Channel, Greeting]]:
        """Each connection on which this launch's greeting comes, until the time is up. The caller must close it."""
        for turn in itertools.count():
            if time.monotonic() >= self._deadline:
                return
            for place in self._places(turn):
                if self._dial(place):
                    yield from self._answers(_STAGGER)
            pause = min(1.0, 0.005 + (time.monotonic() - self._started) / 10)
            if self._calls:
                yield from self._answers(pause)
            else:
                time.sleep(pause)

    def give_up_in(self, seconds: float) -> None:
        """Brings the deadline forward, unless it is sooner already."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def keep_trying(self) -> None:
        """Undoes `give_up_in`."""
        self._deadline = self._last_deadline

    def close(self) -> None:
        for place in list(self._calls):
            self._forget(place).close()
        self._selector.close()

    def _places(self, turn: int) -> Iterator[_Place]:
        location = self._location
        ports = location.ports if turn % 4 == 0 else location.ports[:1]  # the first port is seldom taken
        named = [(host, port) for port in ports for host in location.hosts]
        if not named or time.monotonic() > self._started + address_file.LAST_RESORT:
            named = address_file.read(location.files) + named
        for host, port in dict.fromkeys(named):
            for address in self._resolve(host):
                yield address, port

    def _resolve(self, host: str) -> list[str]:
        """The host's addresses. The last known ones stand while its name does not resolve."""
        known = self._addresses.get(host, [])
        if not known or time.monotonic() > self._resolved_at[host] + _RESOLVE_AGAIN:
            self._addresses[host] = network.resolve(host) or known
            self._resolved_at[host] = time.monotonic()
        return self._addresses[host]

    def _dial(self, place: _Place) -> bool:
        """Begins to connect, unless an earlier call to that place still has time. Returns whether it has."""
        if call := self._calls.get(place):
            if time.monotonic() < call.started + _REDIAL:
                return False
            self._forget(place).close()
        with suppress(OSError):
            connection = socket.socket(socket.AF_INET6 if ":" in place[0] else socket.AF_INET)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)
            connection.connect_ex(place)
            self._calls[place] = _Call(Channel(connection, UNAUTHENTICATED_LIMIT), time.monotonic())
            self._selector.register(connection, selectors.EVENT_READ, place)
            return True
        return False

    def _answers(self, seconds: float) -> Iterator[tuple[Channel, Greeting]]:
        """Waits for calls to be answered. Those that are refused, or answered by another program, are closed."""
        for key, _ in self._selector.select(seconds):
            place = key.data
            try:
                messages = self._calls[place].channel.receive()
            except OSError:
                self._forget(place).close()
                continue
            if not messages:
                continue
            channel, first = self._forget(place), messages[0]
            if isinstance(first, Greeting) and first.greeting == self._location.greeting:
                yield channel, first
            else:
                channel.close()

    def _forget(self, place: _Place) -> Channel:
        channel = self._calls.pop(place).channel
        self._selector.unregister(channel.socket)
        return channel
