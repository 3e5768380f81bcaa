"""Where the ranks of a launch look for their hub."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import Problem
from ..launchers.identity import Identity, number
from ..launchers.table import HPC_LAUNCHERS
from ..options import Options
from . import network

OWN_BACKENDS = (None, "static", "file", "mpi")  # any other rendezvous is torch's


@dataclass(frozen=True)
class Meeting:
    key: str
    is_hub: bool
    ports: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # where the hub posts its addresses, for ranks that know no host
    private: bool = False  # all ranks are on this node

    @property
    def greeting(self) -> str:
        """What the hub says first, so that ranks tell nothing to another program on its port."""
        return digest("greeting", self.key)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def master_of(options: Options, env: Mapping[str, str]) -> tuple[str | None, int | None]:
    """The address and port that the user has fixed for rank 0, if any."""
    host, port = None, None
    if options.rdzv_endpoint and options.rdzv_backend in (None, "static"):
        host, port = network.split_endpoint(options.rdzv_endpoint)
    if not port and env.get("MASTER_PORT", "").strip():
        port = number(env, "MASTER_PORT", 1, 65535)
    return host or env.get("MASTER_ADDR", "").strip() or None, port


def arrange(identity: Identity, options: Options, master: str | None, folders: list[str]) -> Meeting:
    """`master` is the user's address for rank 0. `folders` are those that other nodes may share."""
    if identity.size == 1:
        return Meeting(os.urandom(12).hex(), True, (0,), (network.LOOPBACK,), private=True)
    backend, endpoint = options.rdzv_backend, options.rdzv_endpoint
    path, port = None, None
    if endpoint and backend == "file":
        path = os.path.abspath(os.path.expanduser(endpoint.removeprefix("file://")))
    elif endpoint and backend in (None, "static"):
        port = network.split_endpoint(endpoint)[1]
    # Nodes may know one host by different names, so the endpoint's host is no part of the key.
    key = digest(options.rdzv_id, "" if options.rank is not None and endpoint else identity.key, path, port)
    ports = (port,) if port else tuple(20000 + int(digest(key, index), 16) % 9000 for index in range(5))
    meeting = Meeting(key, identity.rank == 0, ports)
    files = tuple(os.path.join(folder, f".trampoline-{meeting.greeting}") for folder in folders)

    if backend == "mpi" or backend not in OWN_BACKENDS:
        return meeting  # the hub's addresses come through that rendezvous
    if backend == "file":
        joint = "/.trampoline-" if path and os.path.isdir(path) else "."
        return replace(meeting, files=(path + joint + meeting.greeting,) if path else files)
    if identity.is_hub is not None:
        meeting = replace(meeting, is_hub=identity.is_hub)
    hosts = [master] if master and (endpoint or not identity.hub_host) else []
    if identity.local_size == identity.size:
        return replace(meeting, hosts=(network.LOOPBACK,), private=not endpoint)
    if identity.hub_host:
        hosts.append(identity.hub_host)
    elif identity.launcher in ("none", "env") and not hosts:
        cause = f"rank {identity.rank} of {identity.size} has no address at which to meet the others."
        raise Problem(cause, "pass --rdzv-endpoint HOST:PORT, where HOST runs rank 0", 2)
    # Slurm's name for a node need not resolve, and a user's address may be wrong: the files still lead to the hub.
    return replace(meeting, hosts=tuple(hosts), files=files if identity.launcher in HPC_LAUNCHERS else ())
