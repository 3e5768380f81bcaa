"""From what every rank says of itself to the place of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hello:
    rank: int
    size: int
    node: str
    options: Mapping[str, Any] = field(default_factory=dict)
    address: str = ""  # that of the connection to the hub
    chosen_address: str = ""  # that of --interface
    python: bool = False
    gpu_mask: str = ""
    cpus: str = ""  # "0-31,64-95"
    gpu_cpus: Sequence[str] = ()  # under --bind gpu, the CPUs near each visible GPU
    ports: Sequence[int] = ()  # rank 0's store port and free port
    lifeline: bool = True  # the rank itself holds the connection open, beside its watcher
    problem: str = ""
    status: int = 0
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Seat:
    """Its size does not depend on the world's, so the roll call grows linearly."""

    local_rank: int
    local_size: int
    node_rank: int
    nodes: int
    address: str
    master_addr: str
    store_port: int
    master_port: int
    gpu_slot: int  # place among the node's ranks that see the same GPUs
    cpu_pool: str
    cpu_slot: int  # place among the node's ranks that draw on the same pool
    cpu_sharers: int
    all_python: bool
    run: str  # a name that no other run has
    hub_rank: int
    hub_node: str
    beacon: int  # a port that the hub's rank holds for as long as it lives


def assign_seats(hellos: Sequence[Hello], hub_rank: int, hub_address: str | None, run: str, beacon: int) -> list[Seat]:
    """`hellos` are in rank order. `hub_address` is the one at which other nodes reached the hub, if any did."""
    hub_node = hellos[hub_rank].node
    node_ranks = {node: index for index, node in enumerate(dict.fromkeys(hello.node for hello in hellos))}
    local_ranks, local_sizes = _places([hello.node for hello in hellos])
    gpu_slots, _ = _places([(hello.node, hello.gpu_mask) for hello in hellos])
    pools = [
        hello.gpu_cpus[slot % len(hello.gpu_cpus)] if hello.gpu_cpus else hello.cpus
        for hello, slot in zip(hellos, gpu_slots, strict=True)
    ]
    cpu_slots, cpu_sharers = _places([(hello.node, pool) for hello, pool in zip(hellos, pools, strict=True)])
    addresses = [
        hello.chosen_address or (hub_address if hub_address and hello.node == hub_node else hello.address)
        for hello in hellos
    ]
    all_python = all(hello.python for hello in hellos)
    store_port, master_port = hellos[0].ports
    return [
        Seat(
            local_rank=local_ranks[rank],
            local_size=local_sizes[rank],
            node_rank=node_ranks[hello.node],
            nodes=len(node_ranks),
            address=addresses[rank],
            master_addr=addresses[0],
            store_port=store_port,
            master_port=master_port,
            gpu_slot=gpu_slots[rank],
            cpu_pool=pools[rank],
            cpu_slot=cpu_slots[rank],
            cpu_sharers=cpu_sharers[rank],
            all_python=all_python,
            run=run,
            hub_rank=hub_rank,
            hub_node=hub_node,
            beacon=beacon,
        )
        for rank, hello in enumerate(hellos)
    ]


def _places(labels: Sequence[Any]) -> tuple[list[int], list[int]]:
    """For each label, its place among its equals, and their number."""
    seen: Counter[Any] = Counter()
    places = []
    for label in labels:
        places.append(seen[label])
        seen[label] += 1
    return places, [seen[label] for label in labels]
