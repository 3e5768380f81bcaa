"""The coordinator's request for a snapshot of every rank."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..diagnosis.records import RankRecord
from ..protocol import messages as m
from ..system.loop import Loop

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
    """Asks all tasks, and collects their answers. Several rounds can be open at once."""

    def __init__(self, loop: Loop, broadcast: Callable[[m.Message], None]) -> None:
        self._loop, self._broadcast = loop, broadcast
        self._rounds: dict[int, _Round] = {}
        self._numbers = itertools.count()

    def take(
        self,
        ranks: Sequence[RankRecord],
        seconds: float,
        then: Callable[[Snapshots], object],
        groups: bool = False,
        gpus: bool = False,
    ) -> None:
        """Begins a round. `then` gets the snapshots that have come in time. `groups` and `gpus` ask for more."""
        number = next(self._numbers)
        self._rounds[number] = _Round(ranks, then, self._loop.now + seconds)
        self._broadcast(m.SnapshotWanted(number, seconds - _QUIET, groups, gpus))
        self._loop.after(_LOOK, lambda: self._look(number))

    def received(self, snapshot: m.Snapshot) -> None:
        if found := self._rounds.get(snapshot.round):
            found.snapshots[snapshot.rank] = snapshot
            found.deadline = max(found.deadline, self._loop.now + _QUIET)

    def _look(self, number: int) -> None:
        found = self._rounds[number]
        is_complete = all(record.rank in found.snapshots or not record.has_process for record in found.ranks)
        if not is_complete and self._loop.now < found.deadline:
            self._loop.after(_LOOK, lambda: self._look(number))
            return
        del self._rounds[number]
        found.then(found.snapshots)
