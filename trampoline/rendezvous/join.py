"""One task's way through the rendezvous, by whichever backend."""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from ..errors import LaunchError
from ..ipc.channel import Channel
from ..ipc.messages import Endpoint, JoinRequest, TaskAssignment, TorchRendezvous
from ..launchers.identity import Identity
from ..options import Options
from ..plan.command import BOOT, Command
from . import address_file, client, network
from .endpoint import digest, locate, master_of
from .server import Member, Server


@dataclass(frozen=True)
class Joined:
    channel: Channel  # to the coordinator
    assignment: TaskAssignment
    members: Sequence[Member] = ()  # in the coordinator's task, all tasks


class Rendezvous:
    """`failed` gets the error that ends the launch, in the coordinator's task."""

    def __init__(
        self, identity: Identity, options: Options, request: JoinRequest, failed: Callable[[LaunchError], None]
    ) -> None:
        self.identity, self._options, self._request, self._failed = identity, options, request, failed
        self.store: socket.socket | None = None  # rank 0's listener for torch's store
        self.endpoint: Endpoint | None = None  # in the coordinator's task

    def open(self) -> None:
        """Listen on rank 0's and the coordinator's ports, where they fall to this task."""
        options = self._options
        master, master_port = master_of(options, os.environ)
        location = self._location = locate(self.identity, options, master, _shared_directories())
        if self._request.rank == 0:
            self.store, free_port = network.reserve_ports(
                location.private and not self._request.chosen_address, master_port
            )
            self._request = replace(self._request, ports=(network.port_of(self.store), free_port))
        if location.is_coordinator:
            self._listener = network.listen_on_any(location.ports, location.private)
            hosts = network.own_hosts(self._request.chosen_address)
            self.endpoint = Endpoint(hosts, network.port_of(self._listener), location.key)
            refusals = [] if location.hosts else address_file.write(location.files, self.endpoint)
            if refusals and len(refusals) == len(location.files):
                fix = "use a directory that all nodes share, or --rdzv-backend mpi, or --rdzv-endpoint HOST"
                raise LaunchError(f"cannot post rank 0's address in {' or '.join(refusals)}.", fix)

    def join(self, endpoint: Endpoint | None = None) -> Joined:
        """Wait until all tasks have come. `endpoint` is the coordinator's, where another rendezvous has carried it."""
        location, timeout = self._location, self._options.init_timeout
        if not self.endpoint:
            if endpoint:
                location = replace(location, key=endpoint.key, hosts=tuple(endpoint.hosts), ports=(endpoint.port,))
            channel = client.join(location, self._request, timeout)
            assignment = client.wait_for_assignment(channel)
            self.identity = replace(self.identity, rank=assignment.task)
            return Joined(channel, assignment)
        ours, theirs = map(Channel, socket.socketpair())
        server = Server(self._request, self.identity.tasks, timeout, self._failed)
        members = server.gather(self._listener, location, self.endpoint, theirs)
        for member in members:
            if member.channel is not theirs:
                member.channel.send(member.assignment)
        return Joined(ours, members[self._request.rank].assignment, members)

    def join_through_torch(self, command: Command) -> Joined:
        """torch's handler carries the coordinator's endpoint, and assigns the rank if no launcher has."""
        from .torch_handler import TorchHandler

        identity, options = self.identity, self._options
        assert options.rdzv_backend
        endpoint, run_id = options.rdzv_endpoint or self._free_endpoint(), options.rdzv_id or digest(identity.key)
        conf = options.rdzv_conf or {}
        handler = TorchHandler(
            TorchRendezvous(options.rdzv_backend, endpoint, run_id, identity.size, conf, options.init_timeout)
        )
        handler.start([*(command.interpreter or [sys.executable]), BOOT], options.verbose)
        with closing(handler):
            rank = handler.rank()
            if identity.rank is None:
                self.identity = replace(identity, rank=rank, sources={**identity.sources, "rank": "--rdzv-backend"})
                self._request = replace(self._request, rank=rank)
            self.open()
            return self.join(handler.share(self.endpoint))

    def _free_endpoint(self) -> str:
        """A free port on rank 0's node, found by a first rendezvous in the launcher's usual way."""
        identity, options = self.identity, self._options
        if identity.rank is None:
            cause = f"--rdzv-backend {options.rdzv_backend} has nowhere to meet."
            raise LaunchError(cause, "pass --rdzv-endpoint HOST:PORT", 2)
        usual = replace(options, rdzv_backend=None, rdzv_id=digest(identity.key, options.rdzv_id))
        first = Rendezvous(identity, usual, self._request, self._failed)
        first.open()
        place = first.join().assignment.job
        host = f"[{place.master_addr}]" if ":" in place.master_addr else place.master_addr
        return f"{host}:{place.master_port}"


def _shared_directories() -> list[str]:
    directories = [os.path.expanduser("~")]
    with suppress(OSError):
        directories.append(os.getcwd())
    return list(dict.fromkeys(directories))
