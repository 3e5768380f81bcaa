"""A socket that carries messages."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

from .codec import Message, decode, encode

UNAUTHENTICATED_LIMIT = 1 << 16  # bytes in one message
_LIMIT = 1 << 28
_MAX_FDS = 16
_MAX_USER_TIMEOUT = (1 << 31) - 1  # milliseconds
_LAST_RECEIVED = struct.Struct("52xII")  # tcpi_last_data_recv and tcpi_last_ack_recv of struct tcp_info


class Channel:
    """Sends and receives whole messages. On a Unix socket, descriptors can go with them."""

    def __init__(self, connection: socket.socket, limit: int = _LIMIT) -> None:
        self.socket = connection
        self._is_unix = connection.family == socket.AF_UNIX
        self._limit = limit
        self._fds: list[int] = []
        self._unsent = bytearray()
        self._received = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def has_unsent(self) -> bool:
        """Whether a non-blocking socket has had no room for something, which `flush` must send later."""
        return bool(self._unsent)

    def allow_long_messages(self) -> None:
        self._limit = _LIMIT

    def send(self, message: Message | bytes, fds: Sequence[int] = ()) -> bool:
        """Returns whether the peer is still there. A dead one shows in `receive`, so most callers need not look."""
        self._unsent += message if isinstance(message, bytes) else encode(message)
        if fds:
            with suppress(OSError):
                sent = socket.send_fds(self.socket, [self._unsent[:1]], fds)
                del self._unsent[:sent]
        return self.flush()

    def flush(self) -> bool:
        """Sends as much as the socket takes. Returns whether the peer is still there."""
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent, socket.MSG_NOSIGNAL)
                del self._unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            return False
        return True

    def receive(self, max_bytes: int = 1 << 16) -> list[Message]:
        """Reads once. Raises OSError when the peer is gone or does not speak this protocol."""
        try:
            data = self._read(max_bytes)
        except BlockingIOError:
            return []
        self._received += data
        if not data or len(self._received) > self._limit:
            raise ConnectionResetError
        if b"\n" not in data:
            return []
        *lines, self._received = self._received.split(b"\n")
        try:
            return [decode(line) for line in lines]
        except ValueError:
            raise ConnectionResetError from None

    def receive_one(self) -> Message:
        """Waits for a message, and leaves those after it in the socket."""
        while True:
            ahead = self.socket.recv(1 << 16, socket.MSG_PEEK)
            if not ahead:
                raise ConnectionResetError
            line, newline, _ = ahead.partition(b"\n")
            if messages := self.receive(len(line + newline)):
                return messages[0]

    def take_fds(self) -> list[int]:
        """The descriptors that have come since the last call. The caller must close them."""
        fds, self._fds = self._fds, []
        return fds

    def keep_alive(self, seconds: float, interval: int) -> None:
        """Has the kernel probe the peer's host at that interval, and break the connection after `seconds` of silence.

        The peer's kernel answers the probes, so a busy or suspended process is never taken for lost.
        """
        if self._is_unix:
            return
        milliseconds = max(1, min(int(seconds * 1000), _MAX_USER_TIMEOUT))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def silence(self) -> float:
        """The seconds since the peer's host has sent anything, such as the answer to a probe."""
        if self._is_unix:
            return 0
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
        return float(min(_LAST_RECEIVED.unpack(info)) / 1000)

    def close(self) -> None:
        self._unsent.clear()
        self.socket.close()

    def _read(self, max_bytes: int) -> bytes:
        if not self._is_unix:
            return self.socket.recv(max_bytes)
        data, fds, _, _ = socket.recv_fds(self.socket, max_bytes, _MAX_FDS)
        for fd in fds:  # a helper process that inherited a pipe's end would keep that pipe open
            os.set_inheritable(fd, False)
        self._fds += fds
        return data
