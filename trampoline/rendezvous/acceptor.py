"""The coordinator's listener. It admits connections that know the launch's key, and no other can block it."""

import resource
import socket
from collections.abc import Callable
from functools import partial

from ..errors import LaunchError
from ..ipc.channel import UNAUTHENTICATED_LIMIT, Channel
from ..ipc.loop import Loop
from ..ipc.messages import PROTOCOL, Greeting, Message
from ..version import RELEASE
from .endpoint import Location

FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)  # as the launcher set them, and as the program gets them


def raise_file_limit(connections: int) -> None:
    hard = FILE_LIMITS[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if hard < (needed := connections + 32):
        cause = f"{connections} tasks need {needed} open files on {socket.gethostname()}, whose hard limit is {hard}."
        raise LaunchError(cause, "raise the hard limit (ulimit -Hn)")


class Acceptor:
    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        location: Location,
        admit: Callable[[Channel, Message], None],
        most: int = 0,
    ) -> None:
        self._loop, self._listener, self._key, self._admit = loop, listener, location.key, admit
        self._most = most  # unauthenticated connections at a time, if they are limited
        self._greeting = Greeting(location.greeting, PROTOCOL, RELEASE)
        self._unauthenticated: dict[Channel, None] = {}  # oldest first
        listener.setblocking(False)
        loop.on_readable(listener, self._accept)

    def close(self) -> None:
        for source in (self._listener, *self._unauthenticated):
            self._loop.drop(source)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors; a task whose connection is dropped dials again
            if self._unauthenticated:
                self._reject(next(iter(self._unauthenticated)))
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = Channel(connection, UNAUTHENTICATED_LIMIT)
        channel.send(self._greeting)
        if 0 < self._most <= len(self._unauthenticated):
            self._reject(next(iter(self._unauthenticated)))
        self._unauthenticated[channel] = None
        self._loop.listen(channel, partial(self._received, channel), lambda _: self._reject(channel))

    def _received(self, channel: Channel, message: Message) -> None:
        if channel not in self._unauthenticated:
            return
        if getattr(message, "key", None) != self._key:
            return self._reject(channel)
        del self._unauthenticated[channel]
        channel.authenticate()
        self._admit(channel, message)

    def _reject(self, channel: Channel) -> None:
        self._unauthenticated.pop(channel, None)
        self._loop.drop(channel)
