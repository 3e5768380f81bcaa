"""A task's side of the rendezvous: find the coordinator, prove the secret, ask for a place, and wait for it."""

import time
from contextlib import closing
from dataclasses import replace

from ..errors import Aborted, LaunchError, NotAdmitted
from ..protocol import handshake, silence
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..system import network
from . import address_file
from .dialer import Dialer
from .endpoint import Location
from .secret import SecretSource

# Seconds for which a task that was denied keeps trying. The coordinator may yet share a secret in a file, and the one
# that denied it may have been another account's, on the first port.
_RETRY_AFTER_DENIAL = 5.0
_HANDSHAKE_WAIT = 30.0  # a coordinator may have thousands of tasks to answer first
_QUICK_LOOK = 2.0
_LOOK_FOR_OWN = 2.0  # seconds for which a task prefers a coordinator that has its own command line


def join(location: Location, request: m.JoinRequest, timeout: float) -> tuple[Channel, m.TaskAssignment]:
    """Returns once enough tasks have come, with the channel to the coordinator and this task's first assignment."""
    who = f"rank {request.rank} on {request.node}"
    error = None
    first_greeted = None
    with closing(Dialer(location, timeout)) as dialer:
        for channel, greeting in dialer.greetings():
            first_greeted = first_greeted or time.monotonic()
            may_be_anothers = location.command and greeting.command not in ("", location.command)
            if may_be_anothers and time.monotonic() < first_greeted + min(_LOOK_FOR_OWN, timeout / 2):
                channel.close()
                continue
            is_admitted = authenticate(channel, greeting, location.secret, _HANDSHAKE_WAIT)
            if greeting.protocol != handshake.PROTOCOL:
                if is_admitted:  # then the coordinator says so, for the whole job
                    raise Aborted(2)
                error = handshake.release_mismatch(request.node, "the coordinator's node", greeting.release)
                dialer.give_up_in(_RETRY_AFTER_DENIAL)
            elif is_admitted:
                if assignment := _ask_for_place(channel, location, request, timeout):
                    return channel, assignment
                error = None
                dialer.keep_trying()
            elif is_admitted is False:
                error = location.secret.refusal(who)
                dialer.give_up_in(_RETRY_AFTER_DENIAL)
            channel.close()
    if error:
        raise NotAdmitted(str(error), status=error.status)
    raise _unreachable(location, request, timeout, was_greeted=first_greeted is not None)


def authenticate(channel: Channel, greeting: handshake.Greeting, source: SecretSource, seconds: float) -> bool | None:
    """Runs the client's side of the handshake. Returns whether both have the secret, or None if the channel broke."""
    secrets = source.read()
    try:
        channel.socket.settimeout(seconds)
        proof = handshake.prove(
            greeting, secrets, network.peer_address(channel.socket), channel.socket.getpeername()[1]
        )
        channel.send(proof)
        answer = channel.receive_one()
    except OSError:
        return None
    if not handshake.is_genuine(answer, greeting, proof, secrets):
        return False
    channel.allow_long_messages()
    channel.socket.setblocking(True)
    return True


def has_coordinator(location: Location) -> bool:
    """Whether this launch's coordinator answers just now."""
    with closing(Dialer(location, _QUICK_LOOK)) as dialer:
        for channel, _ in dialer.greetings():
            channel.close()
            return True
    return False


def _ask_for_place(
    channel: Channel, location: Location, request: m.JoinRequest, timeout: float
) -> m.TaskAssignment | None:
    """Waits for the assignment. None if that launch has all its tasks, or if another coordinator may come."""
    channel.keep_alive(timeout + 10, silence.probe_interval(timeout))
    channel.send(replace(request, address=network.own_address(channel.socket)))
    try:
        answer = channel.receive_one()
    except OSError:
        if location.is_lasting:
            return None
        raise LaunchError("the coordinator's task died before all ranks had come.") from None
    if isinstance(answer, m.Abort) and answer.reason:
        raise LaunchError(answer.reason, status=answer.status)
    if isinstance(answer, m.Abort):
        raise Aborted(answer.status)
    return answer if isinstance(answer, m.TaskAssignment) else None


def _unreachable(location: Location, request: m.JoinRequest, timeout: float, was_greeted: bool) -> LaunchError:
    """The error for a task that has found no coordinator with a place for it."""
    cause = f"rank {request.rank} on {request.node} waited {timeout:g} s for the rendezvous"
    if was_greeted:
        fix = "run the wrapper once for each rank, and give each launch its own --rdzv-id"
        return LaunchError(f"{cause}: the launch that it found had all its ranks already.", fix)
    hosts = location.hosts or [host for host, _ in address_file.read(location.files)]
    if not hosts:
        directories = " or ".join(path.rpartition("/")[0] for path in location.files)
        fix = "start the wrapper on every rank; with no shared directory, pass --rdzv-backend mpi"
        return LaunchError(f"{cause}: rank 0 never came, or its address is not visible in {directories}.", fix)
    if not network.resolve(hosts[0]):
        fix = "pass --rdzv-endpoint with an address of rank 0's node"
        return LaunchError(f"{cause}: the name {hosts[0]!r} does not resolve.", location.advice or fix)
    host = request.node if location.private else hosts[0]
    ports = location.users_port or ", ".join(map(str, location.ports))
    fix = "start the wrapper on every rank, with the same --rdzv options; on a slow cluster, raise --init-timeout"
    return LaunchError(
        f"{cause}: the first rank on {host} (usually rank 0) never came, or its ports are blocked ({ports}).",
        location.advice or fix,
    )
