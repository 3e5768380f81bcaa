"""From the requests of an attempt's tasks to the place of each rank. There is no I/O here."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import LaunchError
from ..options import MAX_RANKS, Options
from ..protocol.messages import JobInfo, JoinRequest, RankAssignment, TaskAssignment
from ..system.ranges import fold_hosts

_MAX_MAPPING = 1000  # PMI's limit on a value is 1,024 bytes


@dataclass(frozen=True)
class Heading:
    """What an attempt's assignments say of the job, besides its layout."""

    run: str
    coordinator: JoinRequest
    address: str  # the one at which other nodes have reached the coordinator
    attempt: int = 0
    restarts: int = 0


def assign_ranks(
    running: Sequence[JoinRequest], standby: Sequence[JoinRequest], heading: Heading
) -> list[TaskAssignment]:
    """Each task's assignment for one attempt: first the running ones, in the order of their ranks, and then the rest.

    Before the first attempt, all tasks may be on standby.
    """
    requests, world = [*running, *standby], running or standby
    counts = rank_counts(world)
    if sum(counts) > MAX_RANKS:
        raise LaunchError(f"the job has {sum(counts)} ranks, and the limit is {MAX_RANKS}.", "start fewer", 2)
    ranks = [*_place_ranks(running), *_place_ranks(standby)]
    node_ranks = [*_node_ranks(running), *_node_ranks(standby)]
    own, home = next(task for task, one in enumerate(requests) if one is heading.coordinator), heading.coordinator.node
    addresses = [one.chosen_address or (heading.address if one.node == home else one.address) for one in requests]
    backup = _backup_reporter(requests, len(running), own)
    bystanders = dict.fromkeys(one.address for one in requests if one.node != home)
    job = JobInfo(
        run=heading.run,
        attempt=heading.attempt,
        world_size=sum(counts),
        tasks=len(world),
        nodes=len(set(map(node_of, world))),
        master_addr=addresses[0],
        master_name=requests[0].master_name,
        ports=next(one.ports for one in requests if one.ports),
        process_mapping=_process_mapping(world, counts),
        all_python=all(request.python for request in requests),
        watch_any_command=any(request.watch_any_command for request in requests),
        coordinator_rank=ranks[own][0].rank if own < len(running) else None,
        coordinator_node=home,
        coordinator_address=addresses[own],
        backup_reporter=backup,
        third_parties=list(bystanders)[:4],
        restarts=heading.restarts,
        requeues=heading.coordinator.requeues,
        has_master_moved=requests[0].rank != 0,
    )
    return [
        TaskAssignment(job, task, one.node, node_ranks[task], addresses[task], ranks[task], task >= len(running))
        for task, one in enumerate(requests)
    ]


def place_of(request: JoinRequest) -> tuple[int, ...]:
    """What orders the tasks. A pod of a JobSet knows only its replica and its index, and any other task its rank."""
    return tuple(request.order) or (0, request.rank)


def node_of(request: JoinRequest) -> Hashable:
    """What the tasks of one node have in common."""
    return (request.node, place_of(request)) if request.is_node else request.node


def layout_warnings(
    requests: Sequence[JoinRequest], tasks: Sequence[TaskAssignment], options: Options
) -> Iterator[str]:
    """What is odd about a layout, but stops nothing."""
    pairs = list(zip(requests, tasks, strict=True))
    if not options.rejoins and any(request.node_rank not in (None, task.node_rank) for request, task in pairs):
        yield "--node-rank differs from the launcher's order of nodes, which holds.\nfix: leave out --node-rank"
    if crowded := [one.node for one, task in pairs if one.gpus and task.ranks[-1].gpu_slot >= one.gpus]:
        yield (
            f"there are more ranks than GPUs on {fold_hosts(crowded)}: each task starts --nproc-per-node ranks.\n"
            "fix: start one task a node (srun --ntasks-per-node=1), or pass --nproc-per-node gpu"
        )
    if tasks[0].job.ports.is_users_taken:
        yield (
            f"another launch on {tasks[0].node} has the MASTER_PORT that this one asks for, so this one gets "
            f"{tasks[0].job.ports.free}.\nfix: leave out --master-port and MASTER_PORT, or give each launch its own"
        )


def _backup_reporter(requests: Sequence[JoinRequest], running: int, coordinator: int) -> int | None:
    """The task that reports the loss of the coordinator: the last one, and on another node if there is any.

    A running task comes before a spare, since its own loss begins a new attempt, which has a new reporter.
    """
    others = [task for task in range(len(requests)) if task != coordinator]
    home = requests[coordinator].node
    return max(others, key=lambda task: (requests[task].node != home, task < running, task), default=None)


def rank_counts(requests: Sequence[JoinRequest]) -> list[int]:
    """How many ranks each task starts. Under `--nproc-per-node gpu`, tasks that see the same GPUs divide them."""
    pools: list[Hashable] = []
    for task, request in enumerate(requests):
        shared = {"task": task, "gpus": request.gpu_mask, "cpus": request.cpus}[request.nproc_of]
        pools.append((request.node, shared))
    sharers, seen = Counter(pools), Counter[Hashable]()
    counts = []
    for request, pool in zip(requests, pools, strict=True):
        share, spare = divmod(request.nproc, sharers[pool])
        if seen[pool] < spare:
            share += 1
        counts.append(max(1, share))
        seen[pool] += 1
    return counts


def _node_ranks(requests: Sequence[JoinRequest]) -> list[int]:
    """Each task's node, numbered in the order of their first tasks."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(node_of(request), len(numbers)) for request in requests]


def _host_numbers(requests: Sequence[JoinRequest]) -> list[int]:
    """Each task's host, numbered in the order of their first tasks."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(request.node, len(numbers)) for request in requests]


class _Tally:
    """Numbers the ranks that have something in common, such as a node or a role."""

    def __init__(self) -> None:
        self.totals: dict[Hashable, int] = {}

    def take(self, label: Hashable, count: int = 1) -> int:
        """The first of the next `count` numbers under this label."""
        first = self.totals.get(label, 0)
        self.totals[label] = first + count
        return first


def _place_ranks(requests: Sequence[JoinRequest]) -> list[list[RankAssignment]]:
    """The ranks of each task. A first pass numbers them, and a second adds the totals."""
    world, nodes, roles, gpus, cpus = _Tally(), _Tally(), _Tally(), _Tally(), _Tally()
    numbered = []
    for request, count, node in zip(requests, rank_counts(requests), _node_ranks(requests), strict=True):
        gpu_slot = gpus.take((node, request.gpu_mask), count)
        pools = [_cpu_pool(request, gpu_slot + index) for index in range(count)]
        cpu_slots = [cpus.take((request.node, pool)) for pool in pools]
        firsts = world.take(None, count), nodes.take(node, count), roles.take(request.role, count), gpu_slot
        numbered.append((request, node, firsts, pools, cpu_slots))
    return [
        [
            RankAssignment(
                rank=rank + index,
                local_rank=local_rank + index,
                local_size=nodes.totals[node],
                role_rank=role_rank + index,
                role_size=roles.totals[request.role],
                gpu_slot=gpu_slot + index,
                cpu_pool=pool,
                cpu_slot=cpu_slots[index],
                cpu_sharers=cpus.totals[request.node, pool],
            )
            for index, pool in enumerate(pools)
        ]
        for request, node, (rank, local_rank, role_rank, gpu_slot), pools, cpu_slots in numbered
    ]


def _cpu_pool(request: JoinRequest, gpu_slot: int) -> str:
    """The CPUs that a rank draws on: under --bind gpu those near its GPU, and else all that its task has."""
    if request.gpu_cpus:
        return request.gpu_cpus[gpu_slot % len(request.gpu_cpus)]
    return request.cpus


def _process_mapping(requests: Sequence[JoinRequest], counts: Sequence[int]) -> str:
    """Blocks of (first host, hosts, ranks on each), as Flux's RFC 13 defines them. Empty means unknown."""
    blocks: list[list[int]] = []
    for host, tasks in itertools.groupby(zip(_host_numbers(requests), counts, strict=True), lambda pair: pair[0]):
        ranks = sum(count for _, count in tasks)
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (host, ranks):
            blocks[-1][1] += 1
        else:
            blocks.append([host, 1, ranks])
    text = ",".join(f"({first},{hosts},{ranks})" for first, hosts, ranks in blocks)
    return f"(vector,{text})" if len(text) < _MAX_MAPPING else ""
