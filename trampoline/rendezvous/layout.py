"""From every task's request to the place of each rank."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import LaunchError
from ..ipc.messages import JobInfo, JoinRequest, RankAssignment, TaskAssignment
from ..options import MAX_RANKS
from ..ranges import fold_hosts

_MOST_MAPPING = 1000  # PMI's limit on a value is 1,024 bytes


def assign_ranks(requests: Sequence[JoinRequest], coordinator: int, address: str) -> list[TaskAssignment]:
    """`requests` are in task order. `address` is the one at which other nodes reached the coordinator."""
    home, counts, nodes = requests[coordinator].node, _rank_counts(requests), _node_ranks(requests)
    if sum(counts) > MAX_RANKS:
        raise LaunchError(f"the job has {sum(counts)} ranks, and the limit is {MAX_RANKS}.", "start fewer", 2)
    firsts = [0, *itertools.accumulate(counts)]
    ranks = _place_ranks([pair for pair, count in zip(zip(requests, nodes), counts) for _ in range(count)])  # noqa: B905
    addresses = [one.chosen_address or (address if one.node == home else one.address) for one in requests]
    others = (request for request in requests if request.rank != coordinator)
    deputy = max(others, key=lambda request: (request.node != home, request.rank), default=None)
    bystanders = (one.address for one in requests if deputy and one.node not in (home, deputy.node))
    job = JobInfo(
        run=f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}",
        world_size=len(ranks),
        tasks=len(requests),
        nodes=max(nodes) + 1,
        master_addr=addresses[0],
        master_name=requests[0].master_name,
        store_port=requests[0].ports[0],
        master_port=requests[0].ports[1],
        process_mapping=_process_mapping(requests, counts),
        all_python=all(request.python for request in requests),
        watch_any_command=any(request.watch_any_command for request in requests),
        coordinator=coordinator,
        coordinator_rank=firsts[coordinator],
        coordinator_node=home,
        deputy=deputy.rank if deputy else None,
        third_parties=list(dict.fromkeys(bystanders))[:3],
    )
    return [
        TaskAssignment(job, task, nodes[task], addresses[task], ranks[firsts[task] : firsts[task + 1]])
        for task in range(len(requests))
    ]


def layout_warnings(requests: Sequence[JoinRequest], tasks: Sequence[TaskAssignment]) -> Iterator[str]:
    pairs = list(zip(requests, tasks, strict=True))
    if any(request.node_rank not in (None, task.node_rank) for request, task in pairs):
        yield "--node-rank differs from the launcher's order of nodes, which holds.\nfix: leave out --node-rank"
    if crowded := [one.node for one, task in pairs if one.gpus and task.ranks[-1].gpu_slot >= one.gpus]:
        yield (
            f"there are more ranks than GPUs on {fold_hosts(crowded)}: each task starts --nproc-per-node ranks.\n"
            "fix: start one task a node (srun --ntasks-per-node=1), or pass --nproc-per-node gpu"
        )


def _rank_counts(requests: Sequence[JoinRequest]) -> list[int]:
    shared = [(one.node, {"task": one.rank, "gpus": one.gpu_mask, "cpus": one.cpus}[one.nproc_of]) for one in requests]
    return [
        max(1, (request.nproc + sharers - 1 - place) // sharers)
        for request, place, sharers in zip(requests, *_places(shared), strict=True)
    ]


def _node_ranks(requests: Sequence[JoinRequest]) -> list[int]:
    """As under torchrun, two wrappers on one host are two nodes if --nnodes says so."""
    hosts, nnodes = _host_numbers(requests), requests[0].nnodes
    if nnodes == len(requests):
        return list(range(nnodes))
    if nnodes not in (None, max(hosts) + 1):
        names = fold_hosts(request.node for request in requests)
        cause = f"--nnodes is {nnodes} (--standalone means 1), but the launcher started tasks on {names}."
        raise LaunchError(cause, "leave out --nnodes and --standalone, or change the launcher's number of nodes", 2)
    return hosts


def _host_numbers(requests: Sequence[JoinRequest]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(request.node, len(numbers)) for request in requests]


def _place_ranks(ranks: Sequence[tuple[JoinRequest, int]]) -> list[RankAssignment]:
    """Each rank is given by its task's request and its node rank."""
    gpu_slots, _ = _places([(node, request.gpu_mask) for request, node in ranks])
    pools = [
        request.gpu_cpus[slot % len(request.gpu_cpus)] if request.gpu_cpus else request.cpus
        for (request, _), slot in zip(ranks, gpu_slots, strict=True)
    ]
    local = _places([node for _, node in ranks])
    role = _places([request.role for request, _ in ranks])
    cpu = _places([(request.node, pool) for (request, _), pool in zip(ranks, pools, strict=True)])
    return list(map(RankAssignment, range(len(ranks)), *local, *role, gpu_slots, pools, *cpu))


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
    return f"(vector,{text})" if len(text) < _MOST_MAPPING else ""


def _places(labels: Sequence[Any]) -> tuple[list[int], list[int]]:
    """For each label, its place among its equals, and their number."""
    seen: Counter[Any] = Counter()
    places = []
    for label in labels:
        places.append(seen[label])
        seen[label] += 1
    return places, [seen[label] for label in labels]
