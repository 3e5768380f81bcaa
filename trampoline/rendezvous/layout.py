"""From every task's request to the place of each rank."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..ipc.messages import JobInfo, JoinRequest, RankAssignment


def assign_ranks(requests: Sequence[JoinRequest], coordinator: int, address: str) -> list[RankAssignment]:
    """`requests` are in rank order. `address` is the one at which other nodes reached the coordinator."""
    home = requests[coordinator].node
    node_ranks = {node: index for index, node in enumerate(dict.fromkeys(request.node for request in requests))}
    local_ranks, local_sizes = _places([request.node for request in requests])
    gpu_slots, _ = _places([(request.node, request.gpu_mask) for request in requests])
    pools = [
        request.gpu_cpus[slot % len(request.gpu_cpus)] if request.gpu_cpus else request.cpus
        for request, slot in zip(requests, gpu_slots, strict=True)
    ]
    cpu_slots, cpu_sharers = _places([(request.node, pool) for request, pool in zip(requests, pools, strict=True)])
    addresses = [
        request.chosen_address or (address if request.node == home else request.address) for request in requests
    ]
    others = (request for request in requests if request.rank != coordinator)
    deputy = max(others, key=lambda request: (request.node != home, request.rank), default=None)
    bystanders = (one.address for one in requests if deputy and one.node not in (home, deputy.node))
    job = JobInfo(
        run=f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}",
        all_python=all(request.python for request in requests),
        watch_any_command=any(request.watch_any_command for request in requests),
        coordinator_rank=coordinator,
        coordinator_node=home,
        deputy=deputy.rank if deputy else None,
        third_parties=list(dict.fromkeys(bystanders))[:3],
    )
    store_port, master_port = requests[0].ports
    return [
        RankAssignment(
            job=job,
            local_rank=local_ranks[rank],
            local_size=local_sizes[rank],
            node_rank=node_ranks[request.node],
            nodes=len(node_ranks),
            address=addresses[rank],
            master_addr=addresses[0],
            store_port=store_port,
            master_port=master_port,
            gpu_slot=gpu_slots[rank],
            cpu_pool=pools[rank],
            cpu_slot=cpu_slots[rank],
            cpu_sharers=cpu_sharers[rank],
        )
        for rank, request in enumerate(requests)
    ]


def _places(labels: Sequence[Any]) -> tuple[list[int], list[int]]:
    """For each label, its place among its equals, and their number."""
    seen: Counter[Any] = Counter()
    places = []
    for label in labels:
        places.append(seen[label])
        seen[label] += 1
    return places, [seen[label] for label in labels]
