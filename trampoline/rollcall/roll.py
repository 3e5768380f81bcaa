"""The hub's side of the roll call."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..errors import Problem, say
from ..ranges import fold_hosts, name_ranks
from . import board, network
from .door import Door, make_room
from .layout import Hello, Seat, assign_seats
from .loop import Loop
from .meeting import Meeting
from .wire import Channel, Message

_LATECOMERS = 10.0  # seconds for which a failed roll call still turns ranks away


@dataclass(frozen=True)
class Call:
    meeting: Meeting
    hello: Hello  # of the hub's own rank
    timeout: float
    tasks: Mapping[str, int]
    hosts: Sequence[str] = ()  # at which the hub can be reached
    beacon: int = 0


@dataclass(frozen=True)
class Present:
    channel: Channel
    hello: Hello
    seat: Seat


class Roll:
    """`failed` is told of the first problem, before any rank is sent away."""

    def __init__(self, call: Call, listener: socket.socket, failed: Callable[[Problem], None]) -> None:
        self._call, self._failed = call, failed
        self._loop = Loop()
        self._door = Door(self._loop, listener, call.meeting, self._admit)
        self._came: dict[int, tuple[Channel, Hello]] = {}
        self._hub_address: str | None = None
        self._problem: Problem | None = None
        self._warned: set[str] = set()
        if call.meeting.hosts:  # the shared folder is only for ranks that cannot find those
            post = partial(board.post, call.meeting.files, list(call.hosts), network.port_of(listener))
            self._loop.after(board.LAST_RESORT, post)

    def hold(self) -> list[Present]:
        """Every rank, in order and not yet told its seat; or none, after a problem."""
        own = self._call.hello
        try:
            self._loop.after(self._call.timeout, self._time_out)
            try:
                make_room(own.size)
            except Problem as problem:
                self._fail(problem)
            if own.problem:
                self._fail(Problem(own.problem, status=own.status))
            self._loop.run()
        finally:
            self._door.close()
            self._loop.close()
            board.remove(self._call.meeting.files)
        if self._problem:
            return []
        channels, hellos = zip(*(self._came[rank] for rank in range(own.size)), strict=True)
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        seats = assign_seats(hellos, own.rank, self._hub_address, run, self._call.beacon)
        return list(map(Present, channels, hellos, seats))

    def _admit(self, channel: Channel, message: Message) -> None:
        hello = Hello(**message["hello"])
        problem = self._objection(hello)
        channel.send("wait")
        if problem:
            self._fail(problem)
        self._came.setdefault(hello.rank, (channel, hello))
        self._loop.listen(channel, lambda _: None, partial(self._left, hello))
        for warning in hello.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                say(f"warning: {warning}")
        if not self._hub_address and hello.node != self._call.hello.node:
            self._hub_address = network.own_address(channel.socket)
        if self._problem:
            self._send_away(channel, self._problem)
        if len(self._came) >= self._call.hello.size:
            self._loop.stop()

    def _objection(self, hello: Hello) -> Problem | None:
        own = self._call.hello
        if not (type(hello.rank) is int and 0 <= hello.rank < hello.size and isinstance(hello.node, str)):
            raise ValueError(hello)
        who = f"rank {hello.rank} on {hello.node}"
        if hello.problem:
            return Problem(f"{who}: {hello.problem}", status=hello.status)
        if hello.rank in self._came:
            cause = f"two processes claim rank {hello.rank}, on {self._came[hello.rank][1].node} and {hello.node}."
            return Problem(cause, "run the wrapper once for each rank, and give each launch its own --rdzv-id")
        theirs = {"world size": hello.size, **hello.options}
        for name, value in {"world size": own.size, **own.options}.items():
            if theirs.get(name) != value:
                cause = (
                    f"ranks disagree on {name}: rank {own.rank} on {own.node} has {_show(value)}, "
                    f"and {who} has {_show(theirs.get(name))}."
                )
                return Problem(cause, "give every rank the same options and TRAMPOLINE_* variables", 2)
        return None

    def _left(self, hello: Hello, _: OSError) -> None:
        self._fail(Problem(f"rank {hello.rank} on {hello.node} died during the roll call."))

    def _time_out(self) -> None:
        missing = set(range(self._call.hello.size)) - set(self._came)
        counts = Counter(hello.node for _, hello in self._came.values())
        short = fold_hosts(node for node, count in self._call.tasks.items() if counts[node] < count)
        where = f" on {short}" if short else ""
        cause = f"{name_ranks(missing)}{where} never came to the roll call within {self._call.timeout:g} s."
        fix = "start the wrapper on every rank, and see their errors; on a slow cluster, raise --init-timeout"
        self._fail(Problem(cause, fix))
        self._loop.stop()

    def _fail(self, problem: Problem) -> None:
        if self._problem:
            return
        self._problem = problem
        self._failed(problem)
        for channel, _ in self._came.values():
            self._send_away(channel, problem)
        self._loop.after(_LATECOMERS, self._loop.stop)

    def _send_away(self, channel: Channel, problem: Problem) -> None:
        channel.send("stop", status=problem.status)
        self._loop.drop(channel)


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "it on" if value else "it off"
    return "it unset" if value in (None, []) else f"{value:g}" if isinstance(value, float) else str(value)
