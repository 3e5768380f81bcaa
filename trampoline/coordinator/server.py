"""The coordinator's side of the rendezvous: it gathers the tasks, and keeps its listener for the whole job."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..errors import Aborted, LaunchError, log
from ..launchers.job_names import run_suffix
from ..options import Options
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..protocol.connection import Connection
from ..rendezvous import address_file
from ..rendezvous.endpoint import Location
from ..rendezvous.secret import Keyring
from ..system import files, linux, network
from ..system.loop import Loop
from ..system.ranges import count_of, fold_hosts, name_ranks
from .acceptor import Acceptor
from .layout import layout_warnings
from .membership import Assignments, Member, Membership

_LAST_CALL = 30.0  # seconds that a job with enough nodes waits for more, as under torchrun
_LATECOMERS = 10.0  # seconds for which a failed rendezvous still tells arriving tasks to abort
_MAX_STRANGERS = 64  # connections that may wait for their handshake while the job runs
_OWN_FILES = 32  # descriptors that the coordinator's task needs besides one for each task


class Server:
    """Holds the job's members and their channels.

    `failed` gets the error that ends the rendezvous, before any task is told to abort. `expected` counts the tasks on
    each node, where the launcher says so.
    """

    def __init__(
        self,
        listener: socket.socket,
        location: Location,
        own: m.JoinRequest,
        options: Options,
        expected: Mapping[str, int],
        failed: Callable[[LaunchError], None],
    ) -> None:
        self._listener = listener
        self._location = location
        self._options = options
        self._expected = expected
        self._failed = failed
        self._keyring = Keyring(location.secret)
        self._loop = Loop()  # for the rendezvous alone
        self._unplaced: set[Connection] = set()  # they have passed the handshake, and have yet to ask for a place
        self._connections: dict[int, Connection] = {}
        self._warned: set[str] = set()
        self._error: LaunchError | None = None
        self._aborted = 0  # how many tasks have been told of that error
        self._last_call_at: float | None = None
        self._is_closed = False
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}{run_suffix(os.environ)}"
        self.membership = Membership(replace(own, address=network.LOOPBACK), options, run)
        self.channels: dict[int, Channel] = {}  # by member, once all have come
        self.assignments: Assignments = {}  # the first of each member

    def gather(self, endpoint: m.Endpoint, timeout: float) -> Channel:
        """Waits for the tasks, and sends each its first assignment. Returns the channel for this task's supervisor."""
        acceptor = Acceptor(self._loop, self._listener, self._location, self._keyring, self._authenticated)
        supervisors_end, own_end = map(Channel, socket.socketpair())
        try:
            self._begin(own_end, endpoint, timeout)
            self._loop.run()
            if not self._error:
                self._assign_first()
        finally:
            acceptor.stop()
            for connection in self._unplaced:
                _turn_away(connection)
            self._loop.close()
            self._keyring.withdraw()
            if self._error or not self._location.is_lasting:
                files.remove(*self._location.files)
        if self._error:
            raise Aborted(self._error.status)
        if self._location.users_port:  # the program's rank 0 opens it next, as MASTER_PORT
            self._listener.close()
            if self._options.moves_ranks or self._options.max_requeues:
                self._listener = network.listen_on_any(self._location.ports[1:], self._location.private)
        self.channels = {member: connection.channel for member, connection in self._connections.items()}
        self._connections = {}
        for member, channel in self.channels.items():
            if member != self.membership.own.id:
                channel.send(self.assignments[member])
        return supervisors_end

    def keep_listening(self, loop: Loop, joined: Callable[[int, Connection], None]) -> None:
        """Goes on answering while the job runs. `joined` gets each task that the job has a place for."""

        def requested(connection: Connection, request: m.Message) -> None:
            is_open = self._options.moves_ranks and not self._is_closed
            if not (is_open and isinstance(request, m.JoinRequest)) or self.membership.has_place_of(request):
                _turn_away(connection)
            elif error := self.membership.objection(request):
                connection.send(m.Abort(error.status, str(error)))
                connection.close()
            else:
                joined(self._add(request, connection).id, connection)

        def admit(connection: Connection, proof: handshake.Proof) -> None:
            if proof.protocol == handshake.PROTOCOL:
                connection.hand_over(partial(requested, connection), lambda _: None)
            else:
                connection.close()

        if self._listener.fileno() >= 0:
            self._acceptor = Acceptor(loop, self._listener, self._location, self._keyring, admit, _MAX_STRANGERS)

    def close(self) -> None:
        """Takes no more tasks, and removes the files that have led them here."""
        self._is_closed = True
        self._keyring.withdraw()
        if self._location.is_lasting:
            files.remove(*self._location.files)

    def hang_up(self) -> None:
        """Also stops answering, so that tasks which look for a coordinator do not take this one for alive."""
        self.close()
        if self._listener.fileno() >= 0:
            self._acceptor.stop()
            self._listener.close()

    def _begin(self, own_end: Channel, endpoint: m.Endpoint, timeout: float) -> None:
        own = self.membership.own
        if self._location.hosts:  # the shared directory is only for tasks that cannot reach those
            self._loop.after(address_file.LAST_RESORT, partial(address_file.write, self._location.files, endpoint))
        self._loop.after(timeout, partial(self._time_out, timeout))
        self._seat(own.id, own.request, Connection(self._loop, own_end, lambda _: None, lambda _: None))
        limit, needed = linux.raise_file_limit(), own.request.size + _OWN_FILES
        if own.request.error:
            self._fail(LaunchError(own.request.error, status=own.request.status))
        elif limit < needed:
            cause = f"{own.request.size} tasks need {needed} open files on {own.request.node}"
            self._fail(LaunchError(f"{cause}, whose hard limit is {limit}.", "raise the hard limit (ulimit -Hn)"))

    def _authenticated(self, connection: Connection, proof: handshake.Proof) -> None:
        if proof.protocol != handshake.PROTOCOL:
            self._fail(handshake.release_mismatch(self.membership.own.request.node, "another node", proof.release))
            self._abort(connection)
            return
        self._unplaced.add(connection)
        connection.hand_over(partial(self._requested, connection), lambda _: self._unplaced.discard(connection))

    def _requested(self, connection: Connection, request: m.Message) -> None:
        self._unplaced.discard(connection)
        if not (isinstance(request, m.JoinRequest) and 0 <= request.rank < request.size):
            connection.close()
            return
        if error := self.membership.objection(request):
            self._fail(error)
        if self._error:
            self._warn(request)
            self._abort(connection, request)
            return
        member = self._add(request, connection)
        self._seat(member.id, member.request, connection)

    def _add(self, request: m.JoinRequest, connection: Connection) -> Member:
        member = self.membership.add(request)
        if self.membership.address == network.LOOPBACK and member.request.node != self.membership.own.request.node:
            self.membership.address = network.own_address(connection.channel.socket)
        return member

    def _seat(self, member: int, request: m.JoinRequest, connection: Connection) -> None:
        """Keeps a new member's connection, and ends the wait if it was the last."""

        def died(_: OSError) -> None:
            if self._options.rejoins:
                self.membership.remove(member)
                del self._connections[member]
            else:
                self._fail(LaunchError(f"rank {request.rank} on {request.node} died during the rendezvous."))

        connection.hand_over(lambda _: None, died)
        self._connections[member] = connection
        self._warn(request)
        if self.membership.is_full:
            self._loop.stop()
        elif self._has_enough():
            self._last_call_at = self._last_call_at or self._loop.now + _last_call(self._options)
            self._loop.at(self._last_call_at, self._stop_if_enough)

    def _has_enough(self) -> bool:
        """Whether the job could start without the tasks that have not come. An HPC launcher starts them all at once."""
        may_start_short = self._options.rejoins and self.membership.own.request.is_node and not self._error
        return may_start_short and len(self.membership) >= self.membership.min_nodes

    def _stop_if_enough(self) -> None:
        if self._has_enough():
            self._loop.stop()

    def _warn(self, request: m.JoinRequest) -> None:
        for warning in request.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log(f"warning: {warning}")

    def _assign_first(self) -> None:
        """Begins the first attempt. If the nodes must be checked or chosen first, it puts all tasks on standby."""
        options, membership = self._options, self.membership
        try:
            membership.settle()
            self.assignments = membership.assign(membership.pick())
        except LaunchError as error:
            self._fail(error)
            return
        running = {member: one for member, one in self.assignments.items() if not one.is_standby}
        for warning in layout_warnings([membership[member] for member in running], [*running.values()], options):
            log(f"warning: {warning}")
        if (options.moves_ranks or options.health_check) and not options.dry_run:
            self.assignments = membership.assign([])

    def _time_out(self, timeout: float) -> None:
        if not self._has_enough():
            self._fail(self._missing(timeout))
        self._loop.stop()

    def _missing(self, timeout: float) -> LaunchError:
        requests = [member.request for member in self.membership.present]
        fix = "start the wrapper on every rank, and see their errors; on a slow cluster, raise --init-timeout"
        fix = self._location.advice or fix
        if self._options.min_nodes or self._options.rdzv_backend == "c10d":
            came = f"{count_of(len(requests), 'task')} on {fold_hosts(request.node for request in requests)}"
            return LaunchError(f"only {came} came to the rendezvous within {timeout:g} s, and that is too few.", fix)
        missing = set(range(self.membership.own.request.size)) - {request.rank for request in requests}
        counts = Counter(request.node for request in requests)
        short = fold_hosts(node for node, count in self._expected.items() if counts[node] < count)
        where = f" on {short}" if short else ""
        return LaunchError(f"{name_ranks(missing)}{where} never came to the rendezvous within {timeout:g} s.", fix)

    def _fail(self, error: LaunchError) -> None:
        """Ends the rendezvous for all tasks. Only the first error counts."""
        if self._error:
            return
        self._error = error
        self._failed(error)
        self._loop.after(_LATECOMERS, self._loop.stop)
        for member, connection in self._connections.items():
            self._abort(connection, self.membership[member])

    def _abort(self, connection: Connection, request: m.JoinRequest | None = None) -> None:
        assert self._error
        needs_reason = request is not None and self.membership.has_another_log(request)
        connection.send(m.Abort(self._error.status, str(self._error) if needs_reason else ""))
        connection.close()
        self._aborted += 1
        if self._aborted >= self.membership.own.request.size:
            self._loop.stop()


def _last_call(options: Options) -> float:
    text = (options.rdzv_conf or {}).get("last_call_timeout", "")
    return int(text) if text.isdecimal() else _LAST_CALL


def _turn_away(connection: Connection) -> None:
    connection.send(m.NoVacancy())
    connection.close()
