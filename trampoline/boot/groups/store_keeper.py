"""Keeping rank 0's store up for as long as another rank has an NCCL group.

Each NCCL group polls the store every second, and connects new pairs of ranks through it. Under torchrun, the agent
hosts it. Here rank 0 does, so its process waits for the others, once Python has shut down and all its files are closed.
"""

from typing import Any

from ...protocol.messages import HostsStore
from ...system.signals import HELD_SIGNALS
from .. import native
from ..client import SupervisorClient
from ..process.descriptors import PrivateFd
from ..stdlib import _thread, os, select, signal


class StoreKeeper:
    """Holds a reference to the store until the supervisor says that no other rank needs it."""

    def __init__(self, client: SupervisorClient) -> None:
        self._client = client
        self._store: Any = None
        self._pipe: PrivateFd | None = None  # the supervisor closes the other end once no rank needs the store
        self._closing = _thread.RLock()

    def keep(self, store: Any) -> None:
        """Makes the store outlive `destroy_process_group`."""
        if self._pipe:
            return
        reader, writer = os.pipe()
        self._store, self._pipe = store, PrivateFd(reader)
        self._client.send(HostsStore(), [writer])
        os.close(writer)

    def release(self) -> None:
        with self._closing:  # if the monitor's thread is at it, the port is not free yet
            pipe, self._store, self._pipe = self._pipe, None, None
            if pipe:
                pipe.close()

    def forget(self) -> None:
        """Leaks the store in a forked child, which lacks the thread that its destructor would wait for."""
        native.leak(self._store)
        self._closing = _thread.RLock()
        self.release()

    def release_if_unused(self, within: float = 0) -> None:
        """Closes the store if it is no longer needed, or becomes so within that many seconds. It frees MASTER_PORT."""
        pipe = self._pipe
        if not self._needed_until(within):
            with self._closing:
                if pipe and pipe is self._pipe:  # the program may have made another group meanwhile
                    self.release()

    def wait_after_shutdown(self) -> None:
        """Has the exit wait for the other ranks."""
        with self._closing:
            if not (fd := self._needed_until()):
                return
            native.leak(self._store)
            self._pipe = None  # it is the exit handler's now, and the monitor's thread must not close it
        for number in (signal.SIGTERM, *HELD_SIGNALS):  # the program is over, and its status stands
            signal.signal(number, signal.SIG_IGN)
        native.read_at_exit(fd)

    def _needed_until(self, within: float = 0) -> int | None:
        """The descriptor that becomes readable once the store is no longer needed. None if it does so in time."""
        pipe = self._pipe
        if not (pipe and (fd := pipe.get())):
            return None
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        return None if poll.poll(within * 1000) else fd
