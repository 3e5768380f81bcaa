"""Which tasks belong to the job, and which of them run an attempt. There is no I/O here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..errors import LaunchError
from ..protocol.messages import JoinRequest, Ports


@dataclass(frozen=True)
class Member:
    """A task that has joined. Its id counts arrivals, says nothing of its ranks, and stays for the whole job."""

    id: int
    request: JoinRequest


@dataclass(frozen=True)
class MemberSet:
    """A set of members' ids. It is one integer with a bit for each, so a changed copy is cheap in a job of any size."""

    _bits: int = 0

    @staticmethod
    def of(ids: Iterable[int]) -> "MemberSet":
        bits = 0
        for member in ids:
            bits |= 1 << member
        return MemberSet(bits)

    def __bool__(self) -> bool:
        return self._bits != 0

    def __contains__(self, member: int) -> bool:
        return self._bits & (1 << member) != 0

    def __le__(self, other: "MemberSet") -> bool:
        return self._bits & other._bits == self._bits

    def plus(self, member: int) -> "MemberSet":
        return MemberSet(self._bits | (1 << member))

    def minus(self, member: int) -> "MemberSet":
        return MemberSet(self._bits & ~(1 << member))


class Membership:
    """The tasks that have joined. The first is the coordinator's own, and all others must agree with it."""

    def __init__(self, own: JoinRequest) -> None:
        self._members: list[Member] = []  # by id
        self._by_place: dict[tuple[int, ...], int] = {}
        self._machines: dict[str, str] = {}  # the first machine to come with each host name
        self.own = self.add(own)

    @property
    def present(self) -> list[Member]:
        return list(self._members)

    @property
    def is_full(self) -> bool:
        return len(self._members) >= self.own.request.size

    def objection(self, request: JoinRequest) -> LaunchError | None:
        """Why the job cannot start with this task, if there is a reason."""
        own = self.own.request
        who = f"rank {request.rank} on {request.node}"
        if request.error:
            return LaunchError(f"{who}: {request.error}", status=request.status)
        if _place(request) in self._by_place:
            first = self._members[self._by_place[_place(request)]].request
            cause = f"two processes claim rank {request.rank}, on {first.node} and {request.node}."
            return LaunchError(cause, "run the wrapper once for each rank, and give each launch its own --rdzv-id")
        if (request.size, request.options) == (own.size, own.options):
            return None
        theirs = {"world size": str(request.size), **request.options}
        for name, value in {"world size": str(own.size), **own.options}.items():
            if theirs.get(name) != value:
                ours = f"rank {own.rank} on {own.node} has {value}"
                cause = f"ranks disagree on {name}: {ours}, and {who} has {theirs.get(name)}."
                return LaunchError(cause, "give every rank the same options and TRAMPOLINE_* variables", 2)
        return None

    def add(self, request: JoinRequest) -> Member:
        """Admits a task. A second machine with a known host name gets its address added to the name."""
        if self._machines.setdefault(request.node, request.machine) != request.machine:
            request = replace(request, node=f"{request.node}@{request.address}")
        member = Member(len(self._members), request)
        self._members.append(member)
        self._by_place.setdefault(_place(request), member.id)
        return member

    def set_ports(self, member: int, ports: Ports) -> None:
        """Notes the ports that a task has reserved for the next attempt."""
        self._members[member] = Member(member, replace(self._members[member].request, ports=ports))


def pick(present: Iterable[Member]) -> list[Member]:
    """The members that run the next attempt, in the order of their ranks."""
    return sorted(present, key=lambda member: _place(member.request))


def _place(request: JoinRequest) -> tuple[int, ...]:
    """What orders the tasks. A pod of a JobSet knows only its replica and its index, and any other task its rank."""
    return tuple(request.order) or (0, request.rank)
