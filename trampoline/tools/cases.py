"""The collectives that `bench` times: their buffers, their right results, and their bus factors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_SPLIT = ("all_gather", "reduce_scatter", "all_to_all")  # each rank has a part of the size


@dataclass(frozen=True)
class Case:
    call: Callable[..., Any]  # takes async_op
    source: torch.Tensor
    result: torch.Tensor
    expected: Callable[[], torch.Tensor] | None  # after one call on `pattern`; None where this rank gets nothing


def bus_factor(collective: str, ranks: int) -> float:
    """From the algorithm's bandwidth to that of each link, as nccl-tests defines it."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in _SPLIT else 1


def element_count(collective: str, size: int, itemsize: int, ranks: int) -> int:
    unit = ranks if collective in _SPLIT else 1
    return max(1, size // itemsize // unit) * unit


def pattern(rank: int, like: torch.Tensor, count: int) -> torch.Tensor:
    """Small numbers that differ by rank and place. At most four ranks add to a place, so sums stay exact."""
    places = torch.arange(count, device=like.device)
    groups = (dist.get_world_size() + 3) // 4
    return (((places + 3 * rank) % 7 + 1) * ((places - rank) % groups == 0)).to(like.dtype)


def build(collective: str, count: int, dtype: Any, device: Any, group: Any) -> Case:
    """The buffers and the call for one collective of `count` elements."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = count // ranks
    own = slice(rank * part, (rank + 1) * part)
    whole = torch.zeros(count, dtype=dtype, device=device)

    def of(other: int, length: int = count) -> torch.Tensor:
        return pattern(other, whole, length)

    def total() -> torch.Tensor:
        return sum(map(of, range(1, ranks)), of(0))

    def call(name: str, *args: Any) -> Callable[..., Any]:
        # torch 2.13 renamed all_gather_into_tensor and reduce_scatter_tensor.
        function = next(getattr(dist, one) for one in name.split() if hasattr(dist, one))
        return lambda async_op: function(*args, group=group, async_op=async_op)

    if collective == "all_reduce":
        return Case(call("all_reduce", whole), whole, whole, total)
    if collective == "reduce":
        return Case(call("reduce", whole, 0), whole, whole, None if rank else total)
    if collective == "broadcast":
        return Case(call("broadcast", whole, 0), whole, whole, lambda: of(0))
    if collective == "pt2pt":
        return _ping_pong(whole, group, lambda: of(0))
    other = whole.new_zeros(count if collective == "all_to_all" else part)
    if collective == "all_gather":
        gather = call("all_gather_single all_gather_into_tensor", whole, other)
        return Case(gather, other, whole, lambda: torch.cat([of(peer, part) for peer in range(ranks)]))
    if collective == "reduce_scatter":
        return Case(
            call("reduce_scatter_single reduce_scatter_tensor", other, whole),
            whole,
            other,
            lambda: total()[own],
        )
    exchange = call("all_to_all_single", other, whole)
    return Case(exchange, whole, other, lambda: torch.cat([of(peer)[own] for peer in range(ranks)]))


def _ping_pong(buffer: torch.Tensor, group: Any, expected: Callable[[], torch.Tensor]) -> Case:
    """Between the first rank and the last, which are the likeliest to be on two nodes."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1

    def call(async_op: bool) -> None:
        if rank == 0:
            dist.send(buffer, last, group)
            dist.recv(buffer, last, group)
        elif rank == last:
            dist.recv(buffer, 0, group)
            dist.send(buffer, 0, group)

    return Case(call, buffer, buffer, expected if rank in (0, last) else None)
