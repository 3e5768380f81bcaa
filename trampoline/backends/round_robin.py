"""Several groups of one backend that take collectives in turn."""

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import distributed_c10d as c10d

from ..boot import torch_compat
from .base import COLLECTIVES, TRANSFERS, PythonGroup

_serial = itertools.count()


class RoundRobin(PythonGroup):
    def __init__(self, backend: str, members: list[Any], rank: int, size: int) -> None:
        super().__init__(f"round_robin_{backend}", rank, size)  # DDP takes "gloo" for a native group
        self.members = members
        self.turns = itertools.cycle(members)

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        """A barrier follows all earlier work, on whichever member that runs."""
        for member in self.members[1:]:
            if work := member.barrier(*args, **kwargs):  # NCCL returns none from a blocking call
                work.wait()
        return self.members[0].barrier(*args, **kwargs)

    @property
    def _device_types(self) -> Any:
        return self.members[0]._device_types

    def _get_backend(self, device: Any) -> Any:
        return self.members[0]._get_backend(device)


def _forward(name: str, choose: Callable[[RoundRobin], Any]) -> None:
    def method(self: RoundRobin, *args: Any, **kwargs: Any) -> Any:
        return getattr(choose(self), name)(*args, **kwargs)

    setattr(RoundRobin, name, method)


for _name in COLLECTIVES:
    _forward(_name, lambda group: next(group.turns))
# Only two ranks see a transfer, so a turn taken there would put them out of step with the rest.
for _name in (*TRANSFERS, "monitored_barrier"):
    _forward(_name, lambda group: group.members[0])


def on_first_member(transfer: Any) -> Any:
    """torch batches sends and receives only on a native group. One by one, a ring of them deadlocks under NCCL."""
    if not isinstance(transfer.group, RoundRobin):
        return transfer
    first = transfer.group.members[0]
    return c10d.P2POp(transfer.op, transfer.tensor, group=first, tag=transfer.tag, group_peer=transfer.group_peer)


def create(name: str, backend: str, count: int, store: Any, rank: int, size: int, timeout: timedelta) -> RoundRobin:
    members = []
    for index in range(count):
        label = f"round_robin_member_{next(_serial)}"  # differs between ranks, so the store's prefix must not hold it
        prefixed = c10d.PrefixStore(str(index), store)
        members.append(torch_compat.new_member_group(name, label, prefixed, rank, size, timeout))
    return RoundRobin(backend, members, rank, size)
