"""A watcher's connection to the hub, wherever the hub is, and what to conclude when it breaks."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..errors import say
from ..options import Options
from ..rollcall import client, network
from ..rollcall.layout import Seat
from ..rollcall.loop import Loop
from ..rollcall.meeting import Meeting
from ..rollcall.wire import Channel, Message
from . import hub, verdict
from .record import End, Record


class Uplink:
    """`heard` gets the hub's messages. It always gets "failed" or "dismissed" when the hub is no more."""

    def __init__(self, loop: Loop, options: Options, rank: int, heard: Callable[[Message], None]) -> None:
        self._loop, self._options, self._rank, self._heard = loop, options, rank, heard
        self._channel: Channel | None = None
        self._standing: dict[str, Message] = {}  # what a new hub must be told again
        self._hub = (0, "")
        self._beacon: tuple[str, int] | None = None
        self._is_deputy = False
        self._settled = False
        self._listener: socket.socket | None = None

    @property
    def is_up(self) -> bool:
        return self._channel is not None

    def connect(self, channel: Channel, seat: Seat) -> None:
        with suppress(OSError):
            self._beacon = (channel.socket.getpeername()[0], seat.beacon)
        self._attach(channel, seat.hub_rank, seat.hub_node)

    def send(self, kind: str, **fields: object) -> None:
        if kind in ("phase", "signalled", "idle", "end"):
            self._standing[kind] = fields
        if self._channel:
            self._channel.send(kind, **fields)

    def _attach(self, channel: Channel, hub_rank: int, hub_host: str) -> None:
        self._channel, self._hub = channel, (hub_rank, hub_host)
        channel.keep_alive(self._options.node_timeout)
        self._loop.listen(channel, self._received, self._lost)
        for kind, fields in self._standing.items():
            channel.send(kind, **fields)

    def _received(self, message: Message) -> None:
        match message["type"]:
            case "deputy":
                self._is_deputy = True
            case "host":
                self._listener = self._listener or network.listen()
                self.send("hosting", port=network.port_of(self._listener))
            case "inherit" if self._listener:
                meeting, record = Meeting(message["key"], True, ()), Record.from_json(message["record"])
                hub.inherit(self._listener, meeting, record, self._options, self._rank)
                self._listener.close()
            case "move":
                self._follow(message)
            case kind:
                self._settled |= kind in ("failed", "dismissed")
                self._heard(message)

    def _follow(self, move: Message) -> None:
        self._loop.drop(self._channel)
        self._channel, self._beacon, self._is_deputy = None, None, False
        meeting = Meeting(move["key"], False, (move["port"],), (move["address"],))
        if channel := client.find_hub(meeting, time.monotonic() + 2):
            with suppress(OSError):
                channel.send("hello", key=meeting.key, rank=self._rank)
                channel.receive_one()
                return self._attach(channel, move["rank"], move["host"])
        self._heard({"type": "dismissed"})

    def _lost(self, error: OSError) -> None:
        if isinstance(error, ConnectionError) and not self._settled:
            # A dying rank takes a moment to let go of its beacon. Meanwhile the hub counts as up,
            # so a rank whose collective has broken waits for the verdict.
            return self._loop.after(0.5, self._probe)
        self._channel = None
        if not self._settled:
            self._fail(End("lost", 1))

    def _probe(self) -> None:
        """The hub is dead. Whether its rank is too shows at the port that this rank holds."""
        self._channel = None
        if self._beacon and "signalled" not in self._standing:
            try:
                socket.create_connection(self._beacon, timeout=1).close()
            except ConnectionRefusedError:
                return self._fail(End("vanished", 137))
            except OSError:
                pass
        if self._is_deputy and not self._standing.keys() & {"signalled", "end"}:
            notice = f"warning: the hub on {self._hub[1]} is gone, so a rank that fails no longer ends the job."
            self._loop.after(1, partial(say, notice))
        self._heard({"type": "dismissed"})

    def _fail(self, end: End) -> None:
        if self._is_deputy:
            say(verdict.describe(*self._hub, end, "", self._options))
        self._heard({"type": "failed", "status": end.status, "cancel": self._is_deputy and end.kind == "lost"})
