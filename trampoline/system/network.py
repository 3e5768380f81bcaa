"""This host's addresses and ports."""

import array
import errno
import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..errors import LaunchError
from .files import read_text

LOOPBACK = "127.0.0.1"

_SIOCGIFCONF = 0x8912
_IFREQ_SIZE = 16 + struct.calcsize("LLHBBB0L")


def interfaces() -> dict[str, str]:
    """Each address of this host with the name of its interface, IPv4 first."""
    table = array.array("B", bytes(_IFREQ_SIZE * 1024))
    with socket.socket() as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0]))
    found = {}
    for start in range(0, struct.unpack("iP", reply)[0], _IFREQ_SIZE):
        entry = table[start : start + _IFREQ_SIZE].tobytes()
        found[socket.inet_ntoa(entry[20:24])] = os.fsdecode(entry[:16].partition(b"\0")[0])
    with suppress(OSError), open("/proc/net/if_inet6") as lines:
        for digits, *_, name in map(str.split, lines):
            if not digits.startswith("fe80"):
                found[socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))] = name
    return found


def interface_address(name: str) -> str:
    """The first address of the interface that --interface names."""
    table = interfaces()
    for address, owner in table.items():
        if owner == name:
            return address
    cause = f"{socket.gethostname()} has no interface {name!r} with an address."
    raise LaunchError(cause, f"give --interface one of {', '.join(dict.fromkeys(table.values()))}", 2)


def first_usable(names: Sequence[str]) -> str | None:
    """The first of these interfaces that has an address here, and whose link is not down."""
    present = set(interfaces().values())
    return next((name for name in names if name in present and not _is_down(name)), None)


def _is_down(interface: str | None) -> bool:
    return "down" in read_text(f"/sys/class/net/{interface}/operstate")


def own_hosts(chosen_address: str) -> list[str]:
    """The ways in which another node may reach this one, best first."""
    if chosen_address:
        return [chosen_address]
    return [socket.gethostname(), *(address for address in interfaces() if not is_loopback(address)), LOOPBACK]


def is_loopback(host: str) -> bool:
    return host.lower() in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", host))


def resolve(host: str) -> list[str]:
    """A host's addresses, IPv4 first. None if the name does not resolve."""
    with suppress(OSError, UnicodeError):
        name = host.encode() if host.isascii() else host  # a str would import the idna codec
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])))
    return []


def is_local(host: str) -> bool:
    """Whether a name or an address leads to this host."""
    own = interfaces()
    return any(address in own or is_loopback(address) for address in resolve(host)) or _is_own_full_name(host)


def _is_own_full_name(host: str) -> bool:
    """Whether it is this host's name with a part of its domain. DNS may not know a new pod yet, or know an old one."""
    return host.startswith(f"{socket.gethostname()}.") and f"{socket.getfqdn()}.".startswith(f"{host}.")


def is_cut_off(address: str, third_parties: Sequence[str], port: int) -> bool:
    """Whether this node is the one that has left the network: its link is down, or no third node answers."""
    if _is_down(interfaces().get(address)):
        return True
    others = [host for host in third_parties if host != address][:3]
    return bool(others) and not any(answers(host, port) for host in others)


def answers(host: str, port: int) -> bool:
    """Whether a host is on the network. A refusal is an answer too."""
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def own_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def peer_address(connection: socket.socket) -> str:
    return str(connection.getpeername()[0]).removeprefix("::ffff:")


def join_endpoint(host: str, port: int) -> str:
    """Gives "node1:29400", or "[::1]:29400"."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_endpoint(text: str) -> tuple[str, int | None]:
    """Split "node1", "node1:29400", "[::1]:29400" or "::1"; a "tcp://" in front is passed over."""
    bare = re.sub(r"(?i)^tcp://", "", text).rstrip("/")
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?:\s*:\s*([0-9]{1,5}))?", bare)
    if match and int(match[3] or 0) < 65536:
        return match[1] or match[2], int(match[3] or 0) or None
    with suppress(OSError, ValueError):
        socket.inet_pton(socket.AF_INET6, bare)
        return bare, None
    fix = "write it as HOST, HOST:PORT or [IPV6]:PORT, with a port up to 65535"
    raise LaunchError(f"cannot read --rdzv-endpoint {text[:200]!r}.", fix, 2)


def listen(port: int = 0, private: bool = False) -> socket.socket:
    """Listen on loopback alone if `private`, else on every address."""
    dual = not private and socket.has_dualstack_ipv6()
    return socket.create_server(
        (LOOPBACK if private else "", port),
        family=socket.AF_INET6 if dual else socket.AF_INET,
        backlog=1 << 16,
        dualstack_ipv6=dual,
    )


def listen_on_any(ports: Iterable[int], private: bool) -> socket.socket:
    """Listens on the first of the ports that is free."""
    refusals = []
    for port in ports:
        try:
            return listen(port, private)
        except OSError as error:
            refusals.append(f"{port} ({os.strerror(error.errno or 0)})")
    cause = f"cannot listen on {socket.gethostname()}, port {', '.join(refusals)}."
    raise LaunchError(cause, "name a free port with --rdzv-endpoint HOST:PORT")


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def is_in_use(port: int) -> bool:
    """Whether a process of this host listens on the port."""
    try:
        listen(port).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def claim(name: str) -> socket.socket | None:
    """Takes a name on this host for as long as the socket is open. None if another process has it.

    It is a Unix socket's name, which the kernel drops with the socket.
    """
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0trampoline-{name}")
    except OSError:
        holder.close()
        return None
    return holder


def reserve_ports(private: bool, avoid: int | None) -> tuple[socket.socket, int]:
    """A listener for the wrapper's store, and the free port beside it for MASTER_PORT.

    Both lie below the ephemeral range, so no outgoing connection takes the free one. Other
    launches take the same pairs, so holding the listener keeps them off it too.
    """
    for _ in range(200):
        port = 10000 + 2 * (int.from_bytes(os.urandom(4), "big") % 5000)
        with suppress(OSError), listen(port, private):
            if port + 1 != avoid:
                return listen(port + 1, private), port
    raise LaunchError(f"found no free port from 10000 to 19999 on {socket.gethostname()}.")
