"""Where the tasks of a launch look for their coordinator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import LaunchError
from ..launchers import kubernetes
from ..launchers.identity import Identity
from ..options import OWN_RENDEZVOUS, Options
from ..protocol.digest import digest
from ..system import files, network
from .secret import SecretSource

_FIRST_PORT, _PORT_RANGE = 20000, 9000
_DERIVED_PORTS = 5
C10D_PORT = 29400


@dataclass(frozen=True)
class Location:
    """Where one launch's coordinator listens, and what admits a task there."""

    key: str  # tells launches apart; anyone who can run `squeue` could derive it
    is_coordinator: bool
    ports: tuple[int, ...]  # in the order in which the coordinator tries them
    hosts: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # where the coordinator writes its addresses, for tasks that know no host
    private: bool = False  # all tasks are on this node
    users_port: int | None = None  # that of --rdzv-endpoint; it comes first, and then serves as MASTER_PORT
    command: str = ""  # a checksum of the command line, where another launch may have the same key
    secret: SecretSource = SecretSource()
    is_direct: bool = False  # no address translation stands between the tasks
    is_lasting: bool = False  # tasks may come at any time, and so may a new coordinator
    advice: str = ""  # an Identity's

    @property
    def greeting(self) -> str:
        return digest("greeting", self.key)


def locate(identity: Identity, options: Options, master: str | None, directories: Sequence[str]) -> Location:
    """`master` is the user's address for rank 0. `directories` are those that other nodes may share."""
    if identity.size == 1:
        return Location(os.urandom(12).hex(), is_coordinator=True, ports=(0,), hosts=(network.LOOPBACK,), private=True)
    backend, endpoint = options.rdzv_backend, options.rdzv_endpoint
    path, port = None, None
    if endpoint and backend == "file":
        path = os.path.abspath(os.path.expanduser(endpoint.removeprefix("file://")))
    elif endpoint and backend in (None, "static"):
        _, port = network.split_endpoint(endpoint)
    elif endpoint and options.rejoins:  # c10d
        return _as_c10d(identity, options, *network.split_endpoint(endpoint))
    key = _key(identity, options, path, port)
    ports = (port, *_derived_ports(key)) if port else _derived_ports(key)
    location = Location(key, identity.rank == 0, ports, users_port=port, is_lasting=options.rejoins)
    address_files = tuple(os.path.join(directory, f".trampoline-{location.greeting}") for directory in directories)

    if backend == "mpi" or backend not in OWN_RENDEZVOUS:
        return location  # the coordinator's endpoint comes through that rendezvous
    if path:
        joint = "/.trampoline-" if os.path.isdir(path) else "."
        return replace(location, files=(path + joint + location.greeting,))
    if backend == "file":
        return replace(location, files=address_files)
    if identity.is_coordinator is not None:
        location = replace(location, is_coordinator=identity.is_coordinator)
    if identity.is_hpc:  # Slurm's name for a node need not resolve, and a user's address may be wrong
        location = replace(location, files=address_files)
    if identity.local_size == identity.size:
        return replace(location, hosts=(network.LOOPBACK,), private=not endpoint)
    return replace(location, hosts=_hosts(identity, options, master))


def with_secret(location: Location, identity: Identity, exported: str, directories: Sequence[str]) -> Location:
    """Adds where the launch's secret is. `exported` is the value of TRAMPOLINE_SECRET."""
    location = replace(location, is_direct=identity.needs_secret)
    if exported or not identity.needs_secret:
        return replace(location, secret=SecretSource(exported))
    shared = [*directories, *(os.path.dirname(path) for path in location.files)]
    if identity.local_size == identity.size:  # on one node, even a container with no other directory has this one
        shared.append("/tmp")
    paths = tuple(f"{directory}/.trampoline-{location.greeting}.secret" for directory in dict.fromkeys(shared))
    return replace(location, secret=SecretSource(lasting_file=f"{files.state_directory()}/secret", launch_files=paths))


def with_command(location: Location, identity: Identity, options: Options, argv: Sequence[str]) -> Location:
    """Adds a checksum of the command line, if only an address and a port name the launch.

    It has 16 bits, too few to confirm a guess at an argument.
    """
    if identity.is_hpc or identity.sets_torch_variables or options.rdzv_id:
        return location
    return replace(location, command=digest(*argv)[:4])


def _as_c10d(identity: Identity, options: Options, host: str, port: int | None) -> Location:
    """As under torch's c10d, a task on the endpoint's host may be the one that listens. `is_host` overrules that."""
    port = port or C10D_PORT
    key = _key(identity, options, None, port)
    is_host = (options.rdzv_conf or {}).get("is_host")
    may_listen = is_host.lower() in ("1", "true", "t", "yes", "y") if is_host else network.is_local(host)
    return Location(key, may_listen, (port, *_derived_ports(key)), (host,), is_lasting=True)


def _derived_ports(key: str) -> tuple[int, ...]:
    return tuple(_FIRST_PORT + int(digest(key, index), 16) % _PORT_RANGE for index in range(_DERIVED_PORTS))


def _key(identity: Identity, options: Options, path: str | None, port: int | None) -> str:
    """The launch's key. Nodes may know one host by different names, so the endpoint's host is no part of it."""
    has_own_key = identity.is_hpc and bool(identity.key.strip())
    # A torchrun line may expand `--rdzv-id $RANDOM` on each node, and a launcher's own key is enough.
    name = None if options.nproc_per_node and has_own_key else options.rdzv_id
    if identity.is_hpc and not (has_own_key or name or port or options.rdzv_backend == "mpi"):
        cause = f"{identity.launcher} gives this launch no id, so its ranks could mix with those of another."
        raise LaunchError(cause, "pass --rdzv-id with a name that no other launch has, or --rdzv-backend mpi", 2)
    is_placed_by_hand = options.rank is not None and options.rdzv_endpoint
    return digest(name, "" if is_placed_by_hand else identity.key, path, port)


def _hosts(identity: Identity, options: Options, master: str | None) -> tuple[str, ...]:
    """The names under which the coordinator's node may answer, the user's first."""
    hosts = []
    if master and (options.rdzv_endpoint or not identity.coordinator_host):
        hosts.append(master)
    if identity.coordinator_host:
        hosts.append(identity.coordinator_host)
    if identity.lacks_subdomain and hosts == [identity.coordinator_host] and not network.resolve(hosts[0]):
        cause = f"{identity.node} cannot look up the first pod, {hosts[0]}: the Job's pods have no subdomain."
        raise LaunchError(cause, kubernetes.SUBDOMAIN_FIX, 2)
    if not (hosts or identity.is_hpc):
        cause = f"rank {identity.rank} of {identity.size} has no address at which to meet the others."
        raise LaunchError(cause, "set MASTER_ADDR or pass --rdzv-endpoint HOST:PORT, where HOST runs rank 0", 2)
    return tuple(hosts)
