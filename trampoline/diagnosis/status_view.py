"""The text and the JSON that `trampoline status` prints."""

import functools
import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from ..protocol.messages import Snapshot, StatusWanted
from ..system.ranges import count_of, fold, fold_hosts
from ..system.tables import align
from . import stacks, straggler, summary
from .records import Failure, RankRecord

_Row = dict[str, Any]  # one rank, as --json gives it

_MAX_LINES, _MAX_WIDTH = 16, 28
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python3[\d.t]*/|^<frozen")


@dataclass(frozen=True)
class JobView:
    """What `status` shows of the job as a whole."""

    name: str
    run: str | None
    program: str
    started: float
    restarts: int
    failure: Failure | None


def render(job: JobView, ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot], request: StatusWanted) -> str:
    rows = [_row(record, snapshots.get(record.rank), request.stacks) for record in ranks]
    waits = {rank: snapshot.waits for rank, snapshot in snapshots.items() if snapshot.waits}
    slow = straggler.find(waits, [record.host for record in ranks])
    seconds = time.time() - job.started
    if request.json:
        head = {"job": job.name, "run": job.run, "world_size": len(ranks), "seconds": seconds, "restarts": job.restarts}
        return json.dumps({**head, "straggler": asdict(slow) if slow else None, "ranks": rows})
    size = f"{count_of(len(ranks), 'rank')} on {count_of(len({record.host for record in ranks}), 'node')}"
    title = f"job {job.name}: {job.program}, {size}, up {timedelta(seconds=int(seconds))}"
    if job.restarts:
        title += f", {count_of(job.restarts, 'restart')}"
    lines = [title]
    if job.failure:
        lines.append(job.failure.summary.partition("\n")[0])
    lines.append(_table(rows))
    if slow:
        lines.append(str(slow))
    if request.stacks:
        _, _, body = stacks.merge({row["rank"]: row["stack"] for row in rows}).partition("\n")
        lines += ["", body]
    return "\n".join(lines)


def _row(record: RankRecord, snapshot: Snapshot | None, with_stack: bool) -> _Row:
    state: str = snapshot.state if snapshot else "lost"
    where = _where(snapshot.stack) if snapshot else ""
    if record.end:
        state = "ended"
        where = "on a lost node" if record.end.kind == "lost" else f"ended with status {record.end.status}"
    elif not snapshot:
        where = "no answer: its node is lost, or its supervisor is stopped"
    elif state != "running":
        where = f"{state}: {where}" if where else state
    return {
        "rank": record.rank,
        "host": record.host,
        "phase": record.phase,
        "state": state,
        "where": where or summary.PHASES.get(record.phase, "no Python stack"),
        "collectives_entered": snapshot and snapshot.entered,
        "collectives_completed": snapshot and snapshot.completed,
        "cpu_percent": snapshot and round(snapshot.cpu * 100),
        "memory_bytes": snapshot and snapshot.memory_bytes,
        **({"stack": snapshot.stack if snapshot else ""} if with_stack else {}),
    }


@functools.lru_cache(256)
def _where(stack: str) -> str:
    """The program's own innermost line, and the library function that it has called."""
    frames = re.findall(r'File "(.*)", line (\w+) in (.*)', stack)
    if not frames:
        return ""
    path, line, function = next((frame for frame in reversed(frames) if not _LIBRARY.search(frame[0])), frames[-1])
    where = f"{os.path.basename(path)}:{line} in {function}"
    return where if frames[-1] == (path, line, function) else f"{where} > {frames[-1][2]}"


def _table(rows: Sequence[_Row]) -> str:
    """The table of places. The rarest comes first, and those in the middle of a long table share one line."""
    places: dict[tuple[str, str], list[_Row]] = {}
    for row in rows:
        places.setdefault((row["phase"], row["where"]), []).append(row)
    groups = sorted(places.values(), key=lambda group: (group[0]["state"] == "running", len(group), _waits(group[0])))
    middle = [row for group in groups[_MAX_LINES // 2 : -_MAX_LINES // 2] for row in group]
    if len(groups) > _MAX_LINES + 1:
        others = {"where": f"{len(groups) - _MAX_LINES} other places"}
        groups[_MAX_LINES // 2 : -_MAX_LINES // 2] = [[row | others for row in middle]]
    return align([("ranks", "nodes", "phase", "collectives", "CPU", "memory", "where"), *map(_line, groups)])


def _line(group: Sequence[_Row]) -> tuple[str, ...]:
    """The table's line for ranks that are in one place. A number that differs among them is shown as a range."""

    def span(field: str, show: Callable[[int], str], unit: str = "") -> str:
        values = [row[field] for row in group if row[field] is not None]
        return "-".join(dict.fromkeys(map(show, (min(values), max(values))))) + unit if values else "-"

    hosts = {row["host"] for row in group}
    return (
        _shortened(fold(row["rank"] for row in group), len(group)),
        _shortened(fold_hosts(hosts), len(hosts)),
        group[0]["phase"],
        span("collectives_completed", str, ", waiting" if all(map(_waits, group)) else ""),
        span("cpu_percent", str, "%"),
        span("memory_bytes", lambda size: str(size >> 20), " MiB"),
        group[0]["where"],
    )


def _waits(row: _Row) -> bool:
    return bool((row["collectives_entered"] or 0) > (row["collectives_completed"] or 0))


def _shortened(text: str, count: int) -> str:
    """A list of ranks or hosts that fits its column: "0,2,4,... (500)"."""
    if len(text) <= _MAX_WIDTH or count == 1:
        return text
    return f"{text[: _MAX_WIDTH - 10].rpartition(',')[0]},... ({count})"
