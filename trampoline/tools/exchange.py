"""Plain values between ranks, through the group's store: it works where collectives do not, and takes no pickle."""

import itertools
import json
from typing import Any

import torch.distributed as dist

from .. import torch_compat

_round = itertools.count()


def gather(value: Any) -> list[Any]:
    """On rank 0, every rank's value. On the others, nothing."""
    store, prefix = torch_compat.default_store(), f"trampoline/gather/{next(_round)}"
    store.set(f"{prefix}/{dist.get_rank()}", json.dumps(value))
    if dist.get_rank():
        return []
    return [json.loads(store.get(f"{prefix}/{rank}")) for rank in range(dist.get_world_size())]


def spread(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    store, key = torch_compat.default_store(), f"trampoline/spread/{next(_round)}"
    if not dist.get_rank():
        store.set(key, json.dumps(value))
    value = json.loads(store.get(key))
    gather(None)  # rank 0 serves the store, so it must not leave first
    return value
