"""How a task tells `trampoline status` on its own host where the coordinator is.

Pods share no home directory, and may have no writable one. So the sign is the name of a Unix socket, which needs no
file and goes with its process.
"""

import os
import re
import socket

from ..system import network
from ..system.files import read_text


def put_up(coordinator_node: str) -> socket.socket | None:
    """The sign stands for as long as the socket is open."""
    return network.claim(f"{os.getuid()}-joined-{coordinator_node}")


def read() -> list[str]:
    """The coordinators' nodes of this account's tasks on this host."""
    return sorted(set(re.findall(rf"(?m)@trampoline-{os.getuid()}-joined-([\w.@:-]+)$", read_text("/proc/net/unix"))))
