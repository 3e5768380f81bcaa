"""One task's way through the rendezvous, by whichever backend."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..errors import LaunchError
from ..launchers.identity import Identity
from ..options import Options
from ..plan.command import BOOT, Command, default_python
from ..plan.master import Master, users_master
from ..protocol.channel import Channel
from ..protocol.digest import digest
from ..protocol.messages import Endpoint, JoinRequest, LastAttempt, TaskAssignment, TorchRendezvous
from ..rendezvous import address_file, endpoint, secret
from ..rendezvous.ports import RankZeroPorts
from ..system import network

if TYPE_CHECKING:  # only the coordinator's task pays for this import
    from ..coordinator.server import Server


@dataclass(frozen=True)
class Joined:
    channel: Channel  # to the coordinator
    assignment: TaskAssignment  # the first
    server: "Server | None" = None  # in the coordinator's task


class Rendezvous:
    """`open` takes this task's ports, and `join` waits for the other tasks.

    `failed` gets the error that ends the launch, in the coordinator's task. `argv` is the program's command line.
    """

    def __init__(
        self,
        identity: Identity,
        options: Options,
        request: JoinRequest,
        failed: Callable[[LaunchError], None],
        argv: tuple[str, ...] = (),
    ) -> None:
        self.identity = identity  # its rank may be known only after the rendezvous
        self.ports: RankZeroPorts | None = None  # in each task that may get rank 0
        self.endpoint: Endpoint | None = None  # in the coordinator's task
        self.joined: Joined | None = None
        self._options = options
        self._request = request
        self._failed = failed
        self._argv = argv

    def open(self) -> None:
        """Listens on rank 0's and the coordinator's ports, where they fall to this task."""
        master, directories = users_master(self._options, os.environ), _shared_directories()
        location = endpoint.locate(self.identity, self._options, master.host, directories)
        if self.identity.size > 1:
            location = endpoint.with_secret(location, self.identity, secret.from_environment(os.environ), directories)
        if self._argv:
            location = endpoint.with_command(location, self.identity, self._options, self._argv)
        if self._options.rejoins and self._options.rdzv_backend == "c10d":
            location = self._settle_who_listens(location)
        self._location = replace(location, advice=self.identity.advice)
        if self._request.rank == 0:
            self._reserve_ports(master)
        elif self._options.moves_ranks:  # it may get rank 0 later, but then the user's address does not lead to it
            self._reserve_ports(Master(None, None))
        if location.is_coordinator:
            self._listen()

    def join(self, carried: Endpoint | None = None) -> Joined:
        """Waits until all tasks have come. `carried` is the coordinator's endpoint, from another rendezvous."""
        location, timeout = self._location, self._options.init_timeout
        if carried:
            location = replace(location, key=carried.key, hosts=tuple(carried.hosts), ports=(carried.port,))
        if carried and carried.token and not location.secret.text:
            location = replace(location, secret=secret.SecretSource(carried.token))
        self._location = location
        if self.endpoint:
            from ..coordinator.server import Server

            server = Server(self._listener, location, self._request, self._options, self.identity.tasks, self._failed)
            channel = server.gather(self.endpoint, timeout)
            self.joined = Joined(channel, server.assignments[server.membership.own.id], server)
        else:
            self.joined = self._join_remote(self._request)
            self.identity = replace(self.identity, rank=self.joined.assignment.task)
        return self.joined

    def join_again(self, last_attempt: LastAttempt) -> Joined:
        """Waits for a coordinator at the endpoint of the lost one. It changes nothing here, so a thread may call it."""
        return self._join_remote(replace(self._request, last_attempt=last_attempt, warnings=()))

    def has_coordinator(self) -> bool:
        from ..rendezvous import client

        return client.has_coordinator(self._location)

    def join_through_torch(self, command: Command) -> Joined:
        """torch's handler carries the coordinator's endpoint, and assigns the rank if no launcher has."""
        from ..rendezvous.torch_handler import TorchHandler

        identity, options = self.identity, self._options
        assert options.rdzv_backend
        request = TorchRendezvous(
            backend=options.rdzv_backend,
            endpoint=options.rdzv_endpoint or self._free_endpoint(),
            run_id=options.rdzv_id or digest(identity.key),
            size=identity.size,
            conf=options.rdzv_conf or {},
            timeout=options.init_timeout,
        )
        handler = TorchHandler(request, identity.advice)
        handler.start([*(command.interpreter or [default_python()]), BOOT], options.verbose)
        with closing(handler):
            rank = handler.rank()
            if identity.rank is None:
                self.identity = replace(identity, rank=rank, sources={**identity.sources, "rank": "--rdzv-backend"})
                self._request = replace(self._request, rank=rank)
            self.open()
            return self.join(handler.share(self.endpoint))

    def _join_remote(self, request: JoinRequest) -> Joined:
        from ..rendezvous import client

        return Joined(*client.join(self._location, request, self._options.init_timeout))

    def _settle_who_listens(self, location: endpoint.Location) -> endpoint.Location:
        """Makes the first task on the endpoint's host the coordinator. Tasks with no rank follow it as they come."""
        self._claim = network.claim(f"coordinator-{location.greeting}") if location.is_coordinator else None
        if self.identity.rank is None:
            rank, order = (0, ()) if self._claim else (self.identity.size - 1, (1, time.time_ns(), os.getpid()))
            self.identity = replace(self.identity, rank=rank)
            self._request = replace(self._request, rank=rank, order=order)
        return replace(location, is_coordinator=self._claim is not None)

    def _reserve_ports(self, master: Master) -> None:
        request, options = self._request, self._options
        # A shell script may start a wrapper of its own, and a lone rank has no peer to send to the wrong place.
        starts_ranks = request.python or options.is_agent
        needs_claim = starts_ranks and request.size * request.nproc > 1 and not self.identity.sets_torch_variables
        self.ports = RankZeroPorts(
            is_private=self._location.private and not request.chosen_address,
            users_port=master.port,
            needs_claim=needs_claim,
            must_be_free=master.port == options.master_port and not self._location.users_port,  # as under torchrun
        )
        self._request = replace(request, ports=self.ports.reserve())

    def _listen(self) -> None:
        location = self._location
        ports = location.ports
        if location.users_port and self.ports and self.ports.is_users_taken:
            ports = ports[1:]
            self._location = replace(location, users_port=None)
        elif location.users_port:
            ports = ports[:1]
        elif location.files:  # whoever takes all the usual ports cannot keep the tasks from reading the file
            ports = (*ports, 0)
        self._listener = network.listen_on_any(ports, location.private)
        hosts = [network.LOOPBACK] if location.private else network.own_hosts(self._request.chosen_address)
        self.endpoint = Endpoint(hosts, network.port_of(self._listener), location.key)
        if location.files and not location.hosts:
            refusals = address_file.write(location.files, self.endpoint)
            if len(refusals) == len(location.files):
                fix = "use a directory that all nodes share, or --rdzv-backend mpi"
                raise LaunchError(f"cannot post rank 0's address in {' or '.join(refusals)}.", fix)

    def _free_endpoint(self) -> str:
        """A free port on rank 0's node, found by a first rendezvous in the launcher's usual way."""
        identity, options = self.identity, self._options
        if identity.rank is None:
            cause = f"--rdzv-backend {options.rdzv_backend} has nowhere to meet."
            raise LaunchError(cause, "pass --rdzv-endpoint HOST:PORT", 2)
        usual = replace(options, rdzv_backend=None, rdzv_id=digest(identity.key, options.rdzv_id))
        first = Rendezvous(identity, usual, self._request, self._failed)
        first.open()
        job = first.join().assignment.job
        if first.ports:
            first.ports.close()
        return network.join_endpoint(job.master_addr, job.ports.free)


def _shared_directories() -> list[str]:
    """The directories that other nodes are likeliest to see too."""
    directories = [os.path.expanduser("~")]
    with suppress(OSError):
        directories.append(os.getcwd())
    return list(dict.fromkeys(directories))
