"""A PMI-1 server for one task's ranks in one attempt. Flux's RFC 13 has the protocol."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import PARTIAL_MPI_INIT_FIX
from ...protocol import messages as m
from ...system.loop import Loop
from .relay import abort_status

_MAX_LINE = 1 << 16
_SLOW_INIT = 30.0
_PARTIAL_INIT = (
    f"warning: some ranks have waited {_SLOW_INIT:g} s in MPI_Init, which every rank must call.\n"
    f"fix: {PARTIAL_MPI_INIT_FIX}"
)


class PmiServer:
    """Keeps the keys that ranks put and get.

    `send` leads to the coordinator, which merges all tasks' keys at each barrier. `aborted` gets a rank that has called
    MPI_Abort, and its status.
    """

    def __init__(
        self, loop: Loop, task: m.TaskAssignment, send: Callable[[m.Message], None], aborted: Callable[[int, int], None]
    ) -> None:
        job = task.job
        self._loop = loop
        self._size = len(task.ranks)
        self._send = send
        self._aborted = aborted
        self._keys = {"PMI_process_mapping": job.process_mapping}
        self._new_keys: dict[str, str] = {}  # since the last barrier
        self._unread: dict[socket.socket, bytes] = {}  # for each rank's connection
        self._waiting: list[socket.socket] = []  # in the barrier
        self._barriers = 0
        self._constant_replies = {
            "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
            "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "appnum rc=0 appnum=0",
            "get_universe_size": f"universe_size rc=0 size={job.world_size}",
            "get_my_kvsname": f"my_kvsname rc=0 kvsname=kvs-{job.run}-{job.attempt}",
            "finalize": "finalize_ack rc=0",
        }

    def connect(self, rank: int) -> int:
        """Returns a rank's PMI_FD."""
        ours, theirs = socket.socketpair()
        self._unread[ours] = b""
        self._loop.on_readable(ours, partial(self._read, rank, ours))
        return theirs.detach()

    def leave_barrier(self, barrier: m.PmiBarrier) -> None:
        self._keys.update(barrier.keys)
        self._barriers += 1
        while self._waiting:
            _reply(self._waiting.pop(), "barrier_out rc=0")

    def close(self) -> None:
        self._waiting = []
        for connection in self._unread:
            self._loop.drop(connection)

    def _read(self, rank: int, connection: socket.socket) -> None:
        data = b""
        with suppress(OSError):
            data = connection.recv(_MAX_LINE)
        *lines, self._unread[connection] = (self._unread[connection] + data).split(b"\n")
        if not data or len(self._unread[connection]) > _MAX_LINE:
            self._loop.drop(connection)
            return
        for line in lines:
            if (status := abort_status(line)) is not None:
                self._aborted(rank, status)
            else:
                self._handle(connection, line.decode("latin-1"))

    def _handle(self, connection: socket.socket, line: str) -> None:
        """Answers one request, such as "cmd=put kvsname=kvs-1 key=address-3 value=..."."""
        head, _, value = line.partition(" value=")
        fields = {name: text for name, _, text in (word.partition("=") for word in head.split())}
        command, key = fields.get("cmd"), fields.get("key", "")
        if command in self._constant_replies:
            _reply(connection, self._constant_replies[command])
        elif command == "put":
            self._keys[key] = self._new_keys[key] = value.rstrip()
            _reply(connection, "put_result rc=0")
        elif command == "get":
            found = self._keys.get(key)
            _reply(connection, f"get_result rc=0 value={found}" if found else "get_result rc=-1 msg=not_found")
        elif command == "barrier_in":
            self._enter_barrier(connection)
        else:  # spawn and names are not offered
            self._loop.drop(connection)

    def _enter_barrier(self, connection: socket.socket) -> None:
        self._waiting.append(connection)
        if self._barriers == 0 and len(self._waiting) == 1:
            self._loop.after(_SLOW_INIT, self._warn_if_waiting)
        if len(self._waiting) == self._size:
            self._send(m.PmiBarrier(self._new_keys))
            self._new_keys = {}

    def _warn_if_waiting(self) -> None:
        if self._waiting and self._barriers == 0:
            self._send(m.Notice(_PARTIAL_INIT))


def _reply(connection: socket.socket, text: str) -> None:
    with suppress(OSError):
        connection.send(f"cmd={text}\n".encode("latin-1"), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
