"""A group that passes each call on to one of its member groups."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import torch_compat
from .base import COLLECTIVES, TRANSFERS, PythonGroup

_serial = itertools.count()


class Composite(PythonGroup):
    """A subclass says which member takes a collective, and which a transfer."""

    def __init__(self, backend: str, members: list[Any], rank: int, size: int) -> None:
        super().__init__(backend, rank, size)
        self.members = members

    def for_collective(self, arguments: Any) -> Any:
        raise NotImplementedError

    def for_transfer(self, arguments: Any) -> Any:
        raise NotImplementedError

    def barrier_on(self, members: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        """A barrier follows all earlier work, on whichever member that runs."""
        for member in members[1:]:
            if work := member.barrier(*args, **kwargs):  # NCCL returns none from a blocking call
                work.wait()
        return members[0].barrier(*args, **kwargs)

    def set_timeout(self, timeout: timedelta) -> None:
        for member in self.members:
            member.set_timeout(timeout)

    def shutdown(self) -> None:
        """Releases the members. torch does so with the default group, but not when this one alone is destroyed."""
        if self is not dist.group.WORLD:
            for member in self.members:
                torch_compat.release_member_group(member)

    def _get_sequence_number_for_group(self) -> int:
        return sum(map(torch_compat.posted_operations, self.members))


def _forward(name: str, choose: Callable[[Composite, Any], Any]) -> None:
    def method(self: Composite, *args: Any, **kwargs: Any) -> Any:
        return getattr(choose(self, (*args, *kwargs.values())), name)(*args, **kwargs)

    setattr(Composite, name, torch_compat.hide_from_dynamo(method))


for _name in COLLECTIVES:
    _forward(_name, lambda group, arguments: group.for_collective(arguments))
for _name in (*TRANSFERS, "monitored_barrier"):
    _forward(_name, lambda group, arguments: group.for_transfer(arguments))


def on_member(transfer: Any) -> Any:
    """The same P2POp on a native member, where torch can batch it. One by one, a ring deadlocks under NCCL."""
    if not isinstance(transfer.group, Composite):
        return transfer
    member = transfer.group.for_transfer(transfer.tensor)
    return on_member(
        dist.P2POp(transfer.op, transfer.tensor, group=member, tag=transfer.tag, group_peer=transfer.group_peer)
    )


def new_members(backends: Sequence[str], store: Any, rank: int, size: int, timeout: timedelta) -> list[Any]:
    members = []
    for index, backend in enumerate(backends):
        label = f"member_{next(_serial)}"  # differs between ranks, so the store's prefix must not hold it
        prefixed = dist.PrefixStore(str(index), store)
        members.append(torch_compat.new_member_group(backend, label, prefixed, rank, size, timeout))
    return members
