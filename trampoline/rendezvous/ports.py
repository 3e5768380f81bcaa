"""The ports that rank 0's task holds for the job: its store's, and MASTER_PORT."""

import os
import socket

from ..protocol.messages import Ports
from ..system import network


class RankZeroPorts:
    """Reserves a new pair of ports for each attempt, and claims the user's own MASTER_PORT for the whole job.

    Without the claim, two launches on one node with the same MASTER_PORT would both send their ranks to whichever
    rank 0 opens it first. `must_be_free` says that any other listener on that port counts as a claim too.
    """

    def __init__(self, is_private: bool, users_port: int | None, needs_claim: bool, must_be_free: bool) -> None:
        self._is_private = is_private
        self._users_port = users_port
        self._store: socket.socket | None = None
        self._claim: socket.socket | None = None
        self.is_users_taken = False
        if users_port and needs_claim:
            self._claim = network.claim(f"port-{users_port}")  # the port itself stays free, for the program
            self.is_users_taken = not self._claim or (must_be_free and network.is_in_use(users_port))

    def reserve(self) -> Ports:
        """Opens the listener for one attempt's store. It is open before any rank dials, so none has to back off."""
        self.close_store()
        self._store, free = network.reserve_ports(self._is_private, avoid=self._users_port)
        return Ports(network.port_of(self._store), free, self.is_users_taken)

    def copy_store(self) -> int | None:
        """A new descriptor of that listener, for rank 0."""
        return os.dup(self._store.fileno()) if self._store else None

    def copy_claim(self) -> int | None:
        """A new descriptor of the claim, for a rank 0 that has no supervisor to hold it."""
        return os.dup(self._claim.fileno()) if self._claim else None

    def close_store(self) -> None:
        """Call it once rank 0 has its copy, so that the port closes with that rank."""
        if self._store:
            self._store.close()
        self._store = None

    def close(self) -> None:
        self.close_store()
        if self._claim:
            self._claim.close()
        self._claim = None
