"""Where the ranks of a launch look for their coordinator."""

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import LaunchError
from ..launchers.identity import Identity, number
from ..launchers.table import HPC_LAUNCHERS
from ..options import Options
from . import network

try:  # hashlib would load OpenSSL, which costs each task 2 MB and 5 ms
    sha256 = importlib.import_module("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:  # Red Hat's Python is built without it
    from hashlib import sha256

OWN_BACKENDS = (None, "static", "file", "mpi")  # any other rendezvous is torch's


@dataclass(frozen=True)
class Location:
    key: str
    is_coordinator: bool
    ports: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # where the coordinator writes its addresses, for ranks that know no host
    private: bool = False  # all ranks are on this node

    @property
    def greeting(self) -> str:
        """The coordinator sends it first, so that tasks send nothing to another program on its port."""
        return digest("greeting", self.key)


def digest(*parts: object) -> str:
    return str(sha256(repr(parts).encode()).hexdigest()[:24])


def master_of(options: Options, env: Mapping[str, str]) -> tuple[str | None, int | None]:
    """The address and port that the user has fixed for rank 0, if any."""
    host, port = None, None
    if options.rdzv_endpoint and options.rdzv_backend in (None, "static"):
        host, port = network.split_endpoint(options.rdzv_endpoint)
    port = port or options.master_port
    if not port and env.get("MASTER_PORT", "").strip():
        port = number(env, "MASTER_PORT", 1, 65535)
    return host or env.get("MASTER_ADDR", "").strip() or None, port


def locate(identity: Identity, options: Options, master: str | None, directories: list[str]) -> Location:
    """`master` is the user's address for rank 0. `directories` are those that other nodes may share."""
    if identity.size == 1:
        return Location(os.urandom(12).hex(), True, (0,), (network.LOOPBACK,), private=True)
    backend, endpoint = options.rdzv_backend, options.rdzv_endpoint
    path, port = None, None
    if endpoint and backend == "file":
        path = os.path.abspath(os.path.expanduser(endpoint.removeprefix("file://")))
    elif endpoint and backend in (None, "static"):
        port = network.split_endpoint(endpoint)[1]
    # Nodes may know one host by different names, so the endpoint's host is no part of the key.
    # A torchrun line may expand `--rdzv-id $RANDOM` on each node, and a launcher's own key is enough.
    has_own_key = identity.launcher in HPC_LAUNCHERS and identity.key.strip()
    name = None if options.nproc_per_node and has_own_key else options.rdzv_id
    if identity.launcher in HPC_LAUNCHERS and not (has_own_key or name or port or backend == "mpi"):
        cause = f"{identity.launcher} gives this launch no id, so its ranks could mix with those of another."
        raise LaunchError(cause, "pass --rdzv-id with a name that no other launch has, or --rdzv-backend mpi", 2)
    key = digest(name, "" if options.rank is not None and endpoint else identity.key, path, port)
    ports = (port,) if port else tuple(20000 + int(digest(key, index), 16) % 9000 for index in range(5))
    location = Location(key, identity.rank == 0, ports)
    files = tuple(os.path.join(directory, f".trampoline-{location.greeting}") for directory in directories)

    if backend == "mpi" or backend not in OWN_BACKENDS:
        return location  # the coordinator's endpoint comes through that rendezvous
    if backend == "file":
        joint = "/.trampoline-" if path and os.path.isdir(path) else "."
        return replace(location, files=(path + joint + location.greeting,) if path else files)
    if identity.is_coordinator is not None:
        location = replace(location, is_coordinator=identity.is_coordinator)
    hosts = [master] if master and (endpoint or not identity.coordinator_host) else []
    if identity.local_size == identity.size:
        return replace(location, hosts=(network.LOOPBACK,), private=not endpoint)
    if identity.coordinator_host:
        hosts.append(identity.coordinator_host)
    elif identity.launcher in ("none", "env", "kubernetes") and not hosts:
        cause = f"rank {identity.rank} of {identity.size} has no address at which to meet the others."
        raise LaunchError(cause, "set MASTER_ADDR or pass --rdzv-endpoint HOST:PORT, where HOST runs rank 0", 2)
    # Slurm's name for a node need not resolve, and a user's address may be wrong: the files still work.
    return replace(location, hosts=tuple(hosts), files=files if identity.launcher in HPC_LAUNCHERS else ())
