"""The rank that keeps the others waiting: it alone, steadily, hardly waits in collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..protocol.messages import Waits

_MIN_WINDOWS = 3
_MIN_LOST = 0.15
_MARGIN = 0.08  # between the straggler's upper quartile and the others' lower one
_LASTING = 30  # windows, after which the lack of a free core is no longer noise


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    share_lost: float

    def __str__(self) -> str:
        return (
            f"rank {self.rank} on {self.host} is a straggler: the others wait {self.share_lost:.0%} of the time for it."
        )


def find(waits: Mapping[int, Waits], hosts: Sequence[str]) -> Straggler | None:
    """The straggler, if there is one. The last minute or so counts first, and then the whole run."""
    for period in ("recent", "whole"):
        shares = {rank: getattr(one, period) for rank, one in waits.items() if one.whole.windows >= _MIN_WINDOWS}
        if len(shares) < 2:
            return None
        rank, *others = sorted(shares, key=lambda rank: shares[rank].median)
        own, usual = shares[rank], shares[others[(len(others) - 1) // 2]]
        lost = usual.median - own.median
        excuse = waits[rank].starved if own.windows < _LASTING else 0
        if lost - excuse >= _MIN_LOST and usual.low - own.high >= _MARGIN:
            return Straggler(rank, hosts[rank], round(lost, 2))
    return None
