"""A channel on an event loop."""

from collections.abc import Callable

from ..system.loop import Loop
from .channel import Channel
from .codec import Message

_RETRY = 0.01  # seconds between tries to send what the socket had no room for


class Connection:
    """Calls `received` with each message that comes, and `lost` once if the channel breaks. It never blocks."""

    def __init__(
        self, loop: Loop, channel: Channel, received: Callable[[Message], object], lost: Callable[[OSError], object]
    ) -> None:
        self.channel = channel
        self._loop = loop
        self._received = received
        self._lost = lost
        self._is_retrying = False
        channel.socket.setblocking(False)
        loop.on_readable(channel.fileno(), self.read)

    def hand_over(self, received: Callable[[Message], object], lost: Callable[[OSError], object]) -> None:
        """Gives all further events to other functions."""
        self._received = received
        self._lost = lost

    def send(self, message: Message | bytes) -> None:
        """What a stopped peer does not take is kept for later, so that it holds up nobody else."""
        self.channel.send(message)
        self._retry_later()

    def read(self) -> None:
        """Takes what has come. The loop calls it, and so may a caller that cannot wait for the next turn."""
        if self.channel.fileno() < 0:
            return
        try:
            messages = self.channel.receive()
        except OSError as error:
            self.close()
            self._lost(error)
            return
        for message in messages:
            self._received(message)

    def detach(self) -> Channel:
        """Takes the channel off the loop, and leaves it open."""
        self._loop.forget(self.channel.fileno())
        return self.channel

    def close(self) -> None:
        self.detach().close()

    def _retry_later(self) -> None:
        if self.channel.has_unsent and not self._is_retrying:
            self._is_retrying = True
            self._loop.after(_RETRY, self._retry)

    def _retry(self) -> None:
        self._is_retrying = False
        self.channel.flush()
        self._retry_later()
