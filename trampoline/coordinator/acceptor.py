"""A listener that lets in only those who pass the handshake. Nobody else can block it or change anything."""

import socket
from collections.abc import Callable
from functools import partial

from ..protocol import handshake
from ..protocol.channel import UNAUTHENTICATED_LIMIT, Channel
from ..protocol.codec import Message
from ..protocol.connection import Connection
from ..rendezvous.endpoint import Location
from ..rendezvous.secret import Keyring
from ..system import network
from ..system.loop import Loop

_BATCH = 64  # connections that are accepted in one turn of the loop
_SHARE_TIME = 20.0  # seconds after which a launch's own secret files are removed, until the next denial

Admit = Callable[[Connection, handshake.Proof], None]


class Acceptor:
    """Runs the coordinator's side of the handshake on each connection.

    `admit` gets those that pass, and must hand them over or close them. With `max_waiting`, the oldest connection
    that has not answered yet makes room for a new one.
    """

    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        location: Location,
        keyring: Keyring,
        admit: Admit,
        max_waiting: int | None = None,
    ) -> None:
        self._loop = loop
        self._listener = listener
        self._location = location
        self._launch = location.greeting
        self._keyring = keyring
        self._admit = admit
        self._max_waiting = max_waiting
        self._port = network.port_of(listener)
        self._waiting: dict[Connection, handshake.Greeting] = {}  # oldest first
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each connection inherits it
        loop.on_readable(listener, self._accept_some)

    def stop(self) -> None:
        """Drops the connections that have not passed yet. The listener stays open, and a task dials it again."""
        self._loop.forget(self._listener)
        for connection in list(self._waiting):
            self._drop(connection)

    def _accept_some(self) -> None:
        for _ in range(_BATCH):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of descriptors
                self._drop_oldest()
                return
            if self._max_waiting is not None and len(self._waiting) >= self._max_waiting:
                self._drop_oldest()
            self._greet(accepted)

    def _greet(self, accepted: socket.socket) -> None:
        connection = Connection(self._loop, Channel(accepted, UNAUTHENTICATED_LIMIT), _ignore, _ignore)
        connection.hand_over(partial(self._answered, connection), lambda _: self._drop(connection))
        self._waiting[connection] = handshake.greet(self._launch, self._location.command)
        connection.send(self._waiting[connection])

    def _answered(self, connection: Connection, proof: Message) -> None:
        greeting = self._waiting.pop(connection, None)
        if not (greeting and isinstance(proof, handshake.Proof)):
            connection.close()
            return
        secrets = [] if self._is_relayed(connection, proof) else self._keyring.secrets
        verdict = handshake.judge(greeting, proof, secrets)
        if isinstance(verdict, handshake.Denied):
            self._share_for_a_while()
            connection.send(verdict)
            connection.close()
            return
        connection.send(verdict)
        connection.channel.allow_long_messages()
        self._admit(connection, proof)

    def _share_for_a_while(self) -> None:
        """A task that is denied may only lack a shared home. It tries again within a second."""
        was_sharing = self._keyring.is_sharing
        self._keyring.share_for_this_launch()
        if self._keyring.is_sharing and not was_sharing:
            self._loop.after(_SHARE_TIME, self._keyring.withdraw)

    def _is_relayed(self, connection: Connection, proof: handshake.Proof) -> bool:
        """Whether the client has dialled somebody else, who is passing its answer off as their own."""
        if proof.port != self._port:
            return True
        return self._location.is_direct and proof.address != network.own_address(connection.channel.socket)

    def _drop_oldest(self) -> None:
        if self._waiting:
            self._drop(next(iter(self._waiting)))

    def _drop(self, connection: Connection) -> None:
        self._waiting.pop(connection, None)
        connection.close()


def _ignore(_: object) -> None:
    pass
