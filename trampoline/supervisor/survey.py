"""The coordinator's request for a snapshot of every rank."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..ipc import messages as m
from ..ipc.loop import Loop
from .report import RankRecord

Snapshots = dict[int, m.Snapshot]

_LOOK = 0.05
_QUIET = 0.3  # in a large job, answers may still be streaming in at the deadline


@dataclass
class _Round:
    ranks: Sequence[RankRecord]
    then: Callable[[Snapshots], object]
    deadline: float
    snapshots: Snapshots = field(default_factory=dict)


class Survey:
    def __init__(self, loop: Loop, broadcast: Callable[[m.Message], None]) -> None:
        self._loop, self._broadcast = loop, broadcast
        self._rounds: dict[int, _Round] = {}
        self._numbers = itertools.count()

    def take(
        self, ranks: Sequence[RankRecord], seconds: float, then: Callable[[Snapshots], object], groups: bool = False
    ) -> None:
        """`then` gets those that have come in time."""
        number = next(self._numbers)
        self._rounds[number] = _Round(ranks, then, self._loop.now + seconds)
        self._broadcast(m.SnapshotWanted(number, groups))
        self._loop.after(_LOOK, lambda: self._look(number))

    def received(self, snapshot: m.Snapshot) -> None:
        if found := self._rounds.get(snapshot.round):
            found.snapshots[snapshot.rank] = snapshot
            found.deadline = max(found.deadline, self._loop.now + _QUIET)

    def _look(self, number: int) -> None:
        found = self._rounds[number]
        if self._loop.now < found.deadline and any(not (one.end or one.rank in found.snapshots) for one in found.ranks):
            return self._loop.after(_LOOK, lambda: self._look(number))
        del self._rounds[number]
        found.then(found.snapshots)
