"""Ranks that are in the same place, as the lines of a table that fits a screen for any number of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ..protocol.messages import End, Snapshot
from ..system.ranges import fold, fold_hosts
from ..system.signals import signal_name
from . import stacks
from .records import RankRecord

PHASES = {
    "python": "starting Python",
    "mpi": "in MPI_Init",
    "torch": "importing torch",
    "store": "waiting for the others",
    "group": "connecting the process group",
}
_MAX_LINES, _MAX_WIDTH = 16, 28


@dataclass(frozen=True, slots=True)
class Sighting:
    """Where one rank is, or last was."""

    record: RankRecord
    snapshot: Snapshot | None
    state: str
    where: str
    stack: str

    @property
    def counted(self) -> Snapshot | None:
        """The latest snapshot, if it has the rank's own counts."""
        snapshot = self.snapshot or self.record.snapshot
        return snapshot if snapshot and snapshot.has_counts else None

    @property
    def is_waiting(self) -> bool:
        return self.snapshot is not None and self.snapshot.entered > self.snapshot.completed


Place = Sequence[Sighting]


def now(record: RankRecord, snapshot: Snapshot | None) -> Sighting:
    """In a running job. `snapshot` is the rank's answer, if it has given one."""
    if end := record.end:
        where = "on a lost node" if end.kind == "lost" else f"ended with status {end.status}"
        return Sighting(record, snapshot, "ended", where, "")
    if not snapshot:
        return Sighting(record, None, "lost", "no answer: its node is lost, or its supervisor is stopped", "")
    return at(record, snapshot)


def last(record: RankRecord) -> Sighting:
    """From all that has been heard of the rank."""
    end, snapshot = record.end, record.snapshot
    if end and end.status and end.stack:
        return Sighting(record, snapshot, "ended", stacks.where(end.stack), end.stack)
    if record.has_finished:
        return Sighting(record, snapshot, "ended", "at the program's end", "")
    if not snapshot:
        return Sighting(record, None, "running", PHASES.get(record.phase, "not known"), "")
    return at(record, snapshot)


def at(record: RankRecord, snapshot: Snapshot) -> Sighting:
    where = stacks.where(snapshot.stack)
    if snapshot.state != "running":
        where = f"{snapshot.state}: {where}" if where else snapshot.state
    where = where or PHASES.get(record.phase, "no Python stack")
    return Sighting(record, snapshot, snapshot.state, where, snapshot.stack)


def group(sightings: Iterable[Sighting], also_by: Callable[[RankRecord], object] = lambda _: None) -> list[Place]:
    """The rarest place comes first, and those in the middle of a long list become one."""
    found: dict[object, list[Sighting]] = {}
    for one in sightings:
        found.setdefault((one.record.phase, one.where, also_by(one.record)), []).append(one)
    places: list[Place] = sorted(found.values(), key=_rarity)
    if len(places) > _MAX_LINES + 1:
        middle, text = slice(_MAX_LINES // 2, -_MAX_LINES // 2), f"{len(places) - _MAX_LINES} other places"
        places[middle] = [[replace(one, where=text, stack="") for place in places[middle] for one in place]]
    return places


def _rarity(place: Place) -> tuple[bool, int, bool]:
    return place[0].state == "running", len(place), place[0].is_waiting


def result(end: End | None) -> str:
    """How a rank has ended, in a word or two."""
    if not end or end.kind == "unwatched":
        return "-"
    if end.out_of_memory:
        return "out of memory"
    if end.kind == "signal":
        return signal_name(end.status - 128)
    if end.kind == "exit":
        return f"status {end.status}" if end.status else "ok"
    return end.kind


def ranks(place: Place) -> str:
    return _shortened(fold(one.record.rank for one in place), len(place))


def nodes(place: Place) -> str:
    return short_hosts(one.record.host for one in place)


def short_hosts(hosts: Iterable[str]) -> str:
    distinct = set(hosts)
    return _shortened(fold_hosts(distinct), len(distinct))


def span(values: Iterable[int | None], unit: str = "") -> str:
    """A number, or the range of those that differ: "242-244 MiB". It is "-" if there is none."""
    known = [value for value in values if value is not None]
    return "-".join(dict.fromkeys(map(str, (min(known), max(known))))) + unit if known else "-"


def _shortened(text: str, count: int) -> str:
    """A list of ranks or hosts that fits its column: "0,2,4,... (500)"."""
    if len(text) <= _MAX_WIDTH or count == 1:
        return text
    return f"{text[: _MAX_WIDTH - 10].rpartition(',')[0]},... ({count})"
