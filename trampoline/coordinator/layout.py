"""From the requests of an attempt's tasks to the place of each rank. There is no I/O here."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from ..errors import LaunchError
from ..options import MAX_RANKS
from ..protocol.messages import JobInfo, JoinRequest, RankAssignment, TaskAssignment
from ..system.ranges import fold_hosts

_MAX_MAPPING = 1000  # PMI's limit on a value is 1,024 bytes


def assign_ranks(
    requests: Sequence[JoinRequest], coordinator: int, address: str, run: str, attempt: int
) -> list[TaskAssignment]:
    """Each task's assignment for one attempt.

    `requests` are in the order of the ranks, and `coordinator` is an index into them. `address` is the one at which
    other nodes have reached the coordinator.
    """
    counts, node_ranks = _rank_counts(requests), _node_ranks(requests)
    if sum(counts) > MAX_RANKS:
        raise LaunchError(f"the job has {sum(counts)} ranks, and the limit is {MAX_RANKS}.", "start fewer", 2)
    ranks = _place_ranks(requests, counts, node_ranks)
    home = requests[coordinator].node
    addresses = [one.chosen_address or (address if one.node == home else one.address) for one in requests]
    backup = _backup_reporter(requests, coordinator)
    reporting_nodes = {home} if backup is None else {home, requests[backup].node}
    bystanders = dict.fromkeys(one.address for one in requests if one.node not in reporting_nodes)
    assert requests[0].ports
    job = JobInfo(
        run=run,
        attempt=attempt,
        world_size=sum(counts),
        tasks=len(requests),
        nodes=max(node_ranks) + 1,
        master_addr=addresses[0],
        master_name=requests[0].master_name,
        ports=requests[0].ports,
        process_mapping=_process_mapping(requests, counts),
        all_python=all(request.python for request in requests),
        watch_any_command=any(request.watch_any_command for request in requests),
        coordinator_rank=ranks[coordinator][0].rank,
        coordinator_node=home,
        backup_reporter=backup,
        third_parties=list(bystanders)[:3],
    )
    return [
        TaskAssignment(job, task, request.node, node_ranks[task], addresses[task], ranks[task])
        for task, request in enumerate(requests)
    ]


def layout_warnings(requests: Sequence[JoinRequest], tasks: Sequence[TaskAssignment]) -> Iterator[str]:
    """What is odd about a layout, but stops nothing."""
    pairs = list(zip(requests, tasks, strict=True))
    if any(request.node_rank not in (None, task.node_rank) for request, task in pairs):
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


def _backup_reporter(requests: Sequence[JoinRequest], coordinator: int) -> int | None:
    """The task that reports the loss of the coordinator: the last one, and on another node if there is any."""
    others = [task for task in range(len(requests)) if task != coordinator]
    remote = [task for task in others if requests[task].node != requests[coordinator].node]
    return max(remote or others, default=None)


def _rank_counts(requests: Sequence[JoinRequest]) -> list[int]:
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
    """Each task's node rank. As under torchrun, two wrappers on one host are two nodes if --nnodes says so."""
    hosts, nnodes = _host_numbers(requests), requests[0].nnodes
    if nnodes == len(requests):
        return list(range(nnodes))
    if nnodes not in (None, max(hosts) + 1):
        names = fold_hosts(request.node for request in requests)
        cause = f"--nnodes is {nnodes} (--standalone means 1), but the launcher started tasks on {names}."
        raise LaunchError(cause, "leave out --nnodes and --standalone, or change the launcher's number of nodes", 2)
    return hosts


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


def _place_ranks(
    requests: Sequence[JoinRequest], counts: Sequence[int], node_ranks: Sequence[int]
) -> list[list[RankAssignment]]:
    """The ranks of each task. A first pass numbers them, and a second adds the totals."""
    world, nodes, roles, gpus, cpus = _Tally(), _Tally(), _Tally(), _Tally(), _Tally()
    numbered = []
    for request, count, node in zip(requests, counts, node_ranks, strict=True):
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
