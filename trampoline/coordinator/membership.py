"""Which tasks belong to the job, and which of them run an attempt. There is no I/O here."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace

from ..errors import LaunchError
from ..options import Options
from ..protocol.messages import JoinRequest, Ports, TaskAssignment
from ..system.ranges import count_of, fold_hosts
from .layout import Heading, assign_ranks, node_of, place_of, rank_counts

Assignments = dict[int, TaskAssignment]  # by member; the running ones come first, in the order of their ranks
Lineup = list[tuple[Hashable, int]]  # for each task of an attempt: its node, and its place among that node's tasks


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

    def __init__(self, own: JoinRequest, options: Options, run: str) -> None:
        self.address = own.address  # the coordinator's; later as the first other node to connect has dialled it
        self.run = run
        self.attempt = 0  # the number of the latest attempt, or of the first until that has begun
        self.restarts = 0
        self._options = options
        self._members: dict[int, Member] = {}  # those that are present, by id
        self._arrivals = 0
        self._by_place: dict[tuple[int, ...], int] = {}
        self._machines: dict[str, str] = {}  # the first machine to come with each host name
        self._barred: set[int] = set()  # the tasks of bad nodes
        self._lineup: Lineup = []
        self._max_nodes = (options.nnodes or own.size) - options.spare_nodes  # until `settle` has counted them
        self._own = self.add(own).id

    def __contains__(self, member: int) -> bool:
        return member in self._members

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, member: int) -> JoinRequest:
        return self._members[member].request

    @property
    def own(self) -> Member:
        return self._members[self._own]

    @property
    def present(self) -> list[Member]:
        return list(self._members.values())

    @property
    def is_full(self) -> bool:
        return len(self._members) >= self.own.request.size

    @property
    def min_nodes(self) -> int:
        """How many nodes an attempt needs."""
        return min(self._options.min_nodes or self._max_nodes, self._max_nodes)

    def has_place_of(self, request: JoinRequest) -> bool:
        return place_of(request) in self._by_place

    def has_another_log(self, request: JoinRequest) -> bool:
        """Whether a reader of this task's output does not see what the coordinator prints."""
        return request.has_own_log and request.machine != self.own.request.machine

    def objection(self, request: JoinRequest) -> LaunchError | None:
        """Why the job cannot have this task, if there is a reason."""
        own = self.own.request
        who = f"rank {request.rank} on {request.node}"
        if request.error:
            return LaunchError(f"{who}: {request.error}", status=request.status)
        if self.has_place_of(request):
            first = self[self._by_place[place_of(request)]]
            cause = f"two processes claim rank {request.rank}, on {first.node} and {request.node}."
            return LaunchError(cause, "run the wrapper once for each rank, and give each launch its own --rdzv-id")
        if (request.size, request.options) == (own.size, own.options):
            return None
        theirs = {"world size": str(request.size), **request.options}
        for name, value in {"world size": str(own.size), **own.options}.items():
            if theirs.get(name) != value:
                ours = f"rank {own.rank} on {own.node} has {value}"
                cause = f"ranks disagree on {name}: {ours}, and {who} has {theirs.get(name)}."
                return LaunchError(
                    cause, "give every rank the same options, TRAMPOLINE_* variables and files of defaults", 2
                )
        return None

    def add(self, request: JoinRequest) -> Member:
        """Admits a task. A second machine with a known host name gets its address added to the name."""
        if self._machines.setdefault(request.node, request.machine) != request.machine:
            request = replace(request, node=f"{request.node}@{request.address}")
        member = Member(self._arrivals, request)
        self._arrivals += 1
        self._members[member.id] = member
        self._by_place[place_of(request)] = member.id
        return member

    def remove(self, member: int) -> None:
        """Frees a lost task's place. With a node's last task goes its name, which a new pod may bring again."""
        request = self._members.pop(member).request
        del self._by_place[place_of(request)]
        if self._options.moves_ranks and all(one.request.node != request.node for one in self._members.values()):
            self._machines.pop(request.node, None)

    def bar(self, member: int) -> None:
        """Keeps all tasks on this one's node out of later attempts."""
        node = node_of(self[member])
        self._barred.update(one.id for one in self._members.values() if node_of(one.request) == node)

    def set_ports(self, member: int, ports: Ports) -> None:
        """Notes the ports that a task has reserved for the next attempt."""
        self._members[member] = Member(member, replace(self[member], ports=ports))

    def settle(self) -> None:
        """Ends the rendezvous: fixes the job's size, and its first lineup. Raises if the nodes do not fit the options.

        If tasks have come from a lost coordinator, their job goes on, with a restart.
        """
        members = _in_order(self._members.values())
        if earlier := [one.request.last_attempt for one in members if one.request.last_attempt]:
            last = max(earlier, key=lambda one: one.attempt)
            self.run, self.attempt, self.restarts = last.run, last.attempt + 1, last.restarts + 1
        self._max_nodes = _max_nodes([one.request for one in members], self._options)
        seen: Counter[Hashable] = Counter()
        for member in members:
            node = node_of(member.request)
            if node in seen or len(seen) < self._max_nodes:
                self._lineup.append((node, seen[node]))
                seen[node] += 1

    def usable_nodes(self) -> dict[Hashable, list[int]]:
        """The tasks of each node that may run ranks."""
        nodes: dict[Hashable, list[int]] = {}
        for member in _in_order(self._members.values()):
            if member.id not in self._barred:
                nodes.setdefault(node_of(member.request), []).append(member.id)
        return nodes

    def pick(self, without: Collection[Hashable] = ()) -> Lineup:
        """The next attempt's lineup, or an empty one if there are too few nodes.

        Each node keeps its place, and a spare takes that of one which is lost or bad. Further nodes come last.
        """
        sizes = Counter(node for node, _ in self._lineup)
        usable = {node: len(tasks) for node, tasks in self.usable_nodes().items() if node not in without}
        spares = [node for node in usable if node not in sizes]
        successors = {}
        for node, size in sizes.items():
            if usable.get(node, 0) >= size:
                successors[node] = node
            elif spare := next((spare for spare in spares if usable[spare] >= size), None):
                successors[node] = spare
                spares.remove(spare)
        lineup = [(successors[node], index) for node, index in self._lineup if node in successors]
        added = spares[: self._max_nodes - len(successors)] if self.own.request.is_node else []
        lineup += [(node, 0) for node in added]
        return lineup if len(successors) + len(added) >= self.min_nodes else []

    def assign(self, lineup: Lineup) -> Assignments:
        """Gives the lineup's tasks their ranks, and puts all others on standby."""
        nodes = self.usable_nodes()
        running = [nodes[node][index] for node, index in lineup]
        chosen = set(running)
        standby = [member.id for member in _in_order(self._members.values()) if member.id not in chosen]
        heading = Heading(self.run, self.own.request, self.address, self.attempt, self.restarts)
        tasks = assign_ranks([self[one] for one in running], [self[one] for one in standby], heading)
        self._lineup = lineup or self._lineup
        return dict(zip([*running, *standby], tasks, strict=True))


def _in_order(members: Iterable[Member]) -> list[Member]:
    """The launcher's order. Tasks that have come from a lost coordinator go back to the places that they had."""
    ordered, placed = [], []
    for member in sorted(members, key=lambda one: (one.request.last_attempt is not None, place_of(one.request))):
        last = member.request.last_attempt
        if last and last.task is not None:
            placed.append((last.task, member))
        else:
            ordered.append(member)
    for task, member in sorted(placed, key=lambda pair: pair[0]):
        ordered.insert(task, member)
    return ordered


def _max_nodes(requests: list[JoinRequest], options: Options) -> int:
    """How many nodes may run ranks at one time."""
    ranks: Counter[Hashable] = Counter()
    for request, count in zip(requests, rank_counts(requests), strict=True):
        ranks[node_of(request)] += count
    launched = requests[0].size if requests[0].is_node else len(ranks)
    running, names = launched - options.spare_nodes, fold_hosts(request.node for request in requests)
    if running < 1:
        cause = f"--spare-nodes {options.spare_nodes} leaves no node to run on: the launch has {launched} ({names})."
        raise LaunchError(cause, "ask for the spares on top of the nodes that the program needs", 2)
    if options.min_nodes and launched < options.min_nodes:
        cause = (
            f"--nnodes is {options.min_nodes}:{options.nnodes}, but the launcher started {count_of(launched, 'task')}."
        )
        raise LaunchError(cause, "start one task on each node, or lower --nnodes", 2)
    if not options.min_nodes and options.nnodes not in (None, launched, running):
        cause = f"--nnodes is {options.nnodes} (--standalone means 1), but the launcher started tasks on {names}."
        raise LaunchError(cause, "leave out --nnodes and --standalone, or change the launcher's number of nodes", 2)
    if options.spare_nodes and len(set(ranks.values())) > 1:
        spread = f"{min(ranks.values())} to {max(ranks.values())} ranks"
        cause = f"a spare must be able to take any node's place, but {names} have from {spread} each."
        raise LaunchError(cause, "give all nodes the same number of tasks and GPUs (srun --ntasks-per-node)", 2)
    return min(running, options.nnodes or running)
