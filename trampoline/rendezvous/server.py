"""The coordinator's side of the rendezvous."""

import socket
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ..errors import Aborted, LaunchError, log
from ..ipc.channel import Channel
from ..ipc.loop import Loop
from ..ipc.messages import Abort, Accepted, Endpoint, ForeignJoin, JoinRequest, Message, TaskAssignment
from ..ranges import fold_hosts, name_ranks
from . import address_file, network
from .acceptor import Acceptor, raise_file_limit
from .client import release_mismatch
from .endpoint import Location
from .layout import assign_ranks, layout_warnings

_LATECOMERS = 10.0  # seconds for which a failed rendezvous still tells arriving tasks to abort


@dataclass(frozen=True)
class Member:
    channel: Channel
    node: str
    assignment: TaskAssignment


class Server:
    """`failed` gets the first error, before any task is told to abort. `tasks` counts those expected on each node."""

    def __init__(
        self, own: JoinRequest, tasks: Mapping[str, int], timeout: float, failed: Callable[[LaunchError], None]
    ) -> None:
        self._own, self._tasks, self._timeout, self._failed = own, tasks, timeout, failed
        self._loop = Loop()
        self._joined: dict[tuple[int, ...], tuple[Channel, JoinRequest]] = {}
        self._address = network.LOOPBACK  # until another node has connected
        self._error: LaunchError | None = None
        self._warned: set[str] = set()

    def gather(self, listener: socket.socket, location: Location, endpoint: Endpoint, own: Channel) -> list[Member]:
        """Wait for every task, and return them in order. `own` leads to the coordinator's own supervisor."""
        acceptor = Acceptor(self._loop, listener, location, self._admit)
        try:
            if location.hosts:  # the shared directory is only for tasks that cannot reach those
                self._loop.after(address_file.LAST_RESORT, partial(address_file.write, location.files, endpoint))
            self._loop.after(self._timeout, self._time_out)
            try:
                raise_file_limit(self._own.size)
            except LaunchError as error:
                self._fail(error)
            if self._own.error:
                self._fail(LaunchError(self._own.error, status=self._own.status))
            self._add(own, replace(self._own, address=network.LOOPBACK))
            self._loop.run()
            if not self._error:
                channels, joined = zip(*(self._joined[place] for place in sorted(self._joined)), strict=True)
                requests = [replace(one, rank=rank) if one.order else one for rank, one in enumerate(joined)]
                try:
                    assignments = assign_ranks(requests, self._own.rank, self._address)
                except LaunchError as error:
                    self._fail(error)
        finally:
            acceptor.close()
            self._loop.close()
            address_file.remove(location.files)
        if self._error:
            raise Aborted(self._error.status)
        for warning in layout_warnings(requests, assignments):
            log(f"warning: {warning}")
        return list(map(Member, channels, (request.node for request in requests), assignments))

    def _admit(self, channel: Channel, message: Message) -> None:
        if isinstance(message, ForeignJoin):
            task = message.hello
            error = task.problem or release_mismatch("0.1.0", "it")
            message = JoinRequest(task.rank, task.size, task.node, error=error, status=2)
        if not (isinstance(message, JoinRequest) and 0 <= message.rank < message.size):
            return self._loop.drop(channel)
        channel.send(Accepted())
        if error_found := self._check(message):
            self._fail(error_found)
        if self._address == network.LOOPBACK and message.node != self._own.node:
            self._address = network.own_address(channel.socket)
        self._add(channel, message)

    def _add(self, channel: Channel, request: JoinRequest) -> None:
        self._joined.setdefault(_place(request), (channel, request))
        died = LaunchError(f"rank {request.rank} on {request.node} died during the rendezvous.")
        self._loop.listen(channel, lambda _: None, lambda _: self._fail(died))
        for warning in request.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log(f"warning: {warning}")
        if self._error:
            self._abort(channel, self._error)
        if len(self._joined) >= self._own.size:
            self._loop.stop()

    def _check(self, request: JoinRequest) -> LaunchError | None:
        own, who = self._own, f"rank {request.rank} on {request.node}"
        if request.error:
            return LaunchError(f"{who}: {request.error}", status=request.status)
        if first := self._joined.get(_place(request)):
            cause = f"two processes claim rank {request.rank}, on {first[1].node} and {request.node}."
            return LaunchError(cause, "run the wrapper once for each rank, and give each launch its own --rdzv-id")
        theirs = {"world size": str(request.size), **request.options}
        for name, value in {"world size": str(own.size), **own.options}.items():
            if theirs.get(name) != value:
                ours = f"rank {own.rank} on {own.node} has {value}"
                cause = f"ranks disagree on {name}: {ours}, and {who} has {theirs.get(name)}."
                return LaunchError(cause, "give every rank the same options and TRAMPOLINE_* variables", 2)
        return None

    def _time_out(self) -> None:
        missing = set(range(self._own.size)) - {request.rank for _, request in self._joined.values()}
        counts = Counter(request.node for _, request in self._joined.values())
        short = fold_hosts(node for node, count in self._tasks.items() if counts[node] < count)
        where = f" on {short}" if short else ""
        cause = f"{name_ranks(missing)}{where} never came to the rendezvous within {self._timeout:g} s."
        fix = "start the wrapper on every rank, and see their errors; on a slow cluster, raise --init-timeout"
        self._fail(LaunchError(cause, fix))
        self._loop.stop()

    def _fail(self, error: LaunchError) -> None:
        if self._error:
            return
        self._error = error
        self._failed(error)
        for channel, _ in self._joined.values():
            self._abort(channel, error)
        self._loop.after(_LATECOMERS, self._loop.stop)

    def _abort(self, channel: Channel, error: LaunchError) -> None:
        channel.send(Abort(error.status))
        self._loop.drop(channel)


def _place(request: JoinRequest) -> tuple[int, ...]:
    return tuple(request.order) or (0, request.rank)
