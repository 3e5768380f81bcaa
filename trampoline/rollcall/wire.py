"""Messages between the project's processes: one JSON object a line, of limited size."""

import json
import socket
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

STRANGER_LIMIT = 1 << 15
MEMBER_LIMIT = 1 << 28  # the largest message carries the record of every rank


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


class Channel:
    def __init__(self, connection: socket.socket, limit: int = MEMBER_LIMIT) -> None:
        self.socket = connection
        self.limit = limit
        self._buffer = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, **fields: Any) -> bool:
        """Whether it went out. A dead peer shows in `receive`, so most callers need not look."""
        with suppress(OSError):
            self.socket.sendall(encode(kind, **fields), socket.MSG_NOSIGNAL)
            return True
        return False

    def receive(self, most: int = 1 << 16) -> list[Message]:
        """Read once. Raises OSError when the peer is gone or does not speak this protocol."""
        data = self.socket.recv(most)
        self._buffer += data
        if not data or len(self._buffer) > self.limit:
            raise ConnectionResetError
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        try:
            messages = [json.loads(line) for line in lines]
        except (ValueError, RecursionError):
            raise ConnectionResetError from None
        if not all(isinstance(message, dict) and "type" in message for message in messages):
            raise ConnectionResetError
        return messages

    def receive_one(self) -> Message:
        """Wait for a message, and leave those after it in the socket for another process to read."""
        while True:
            ahead = self.socket.recv(STRANGER_LIMIT, socket.MSG_PEEK)
            for message in self.receive(ahead.find(b"\n") + 1 or len(ahead) or 1):
                return message

    def keep_alive(self, seconds: float) -> None:
        """Have the kernel break the connection once the peer's host has been silent that long.

        The peer's kernel answers the probes, so a busy or suspended process is never taken for lost.
        """
        interval = max(1, min(int(seconds / 8), 3600))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(1, int(seconds * 1000)))

    def close(self) -> None:
        self.socket.close()
