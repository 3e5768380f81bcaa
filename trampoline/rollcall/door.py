"""The hub's listener: it lets in those who know the launch's key, and no stranger can hold it up."""

import resource
import socket
from collections.abc import Callable
from functools import partial

from ..errors import Problem
from .loop import Loop
from .meeting import Meeting
from .wire import MEMBER_LIMIT, STRANGER_LIMIT, Channel, Message


def make_room(size: int) -> None:
    """Raise this process's limit on open files: it holds a connection to each rank."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if hard < size + 16:
        cause = f"{size} ranks need {size + 16} open files on {socket.gethostname()}, whose hard limit is {hard}."
        raise Problem(cause, "raise the hard limit (ulimit -Hn)")


class Door:
    def __init__(
        self, loop: Loop, listener: socket.socket, meeting: Meeting, admit: Callable[[Channel, Message], None]
    ) -> None:
        self._loop, self._listener, self._meeting, self._admit = loop, listener, meeting, admit
        self._greeting = meeting.greeting
        self._strangers: dict[Channel, None] = {}  # oldest first
        listener.setblocking(False)
        loop.on_readable(listener, self._accept)

    def close(self) -> None:
        for source in (self._listener, *self._strangers):
            self._loop.drop(source)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors; a rank that is turned out calls again
            if self._strangers:
                self._turn_out(next(iter(self._strangers)))
            return
        connection.settimeout(10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = Channel(connection, STRANGER_LIMIT)
        channel.send("hub", greeting=self._greeting)
        self._strangers[channel] = None
        self._loop.listen(channel, partial(self._heard, channel), lambda _: self._turn_out(channel))

    def _heard(self, channel: Channel, message: Message) -> None:
        if channel not in self._strangers:
            return
        if message.get("key") != self._meeting.key:
            return self._turn_out(channel)
        del self._strangers[channel]
        channel.limit = MEMBER_LIMIT
        try:
            self._admit(channel, message)
        except (KeyError, TypeError, ValueError):
            self._turn_out(channel)

    def _turn_out(self, channel: Channel) -> None:
        self._strangers.pop(channel, None)
        self._loop.drop(channel)
