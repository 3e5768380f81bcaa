"""The text and the JSON that `trampoline status` prints."""

import functools
import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from ..ipc.messages import Snapshot, StatusWanted
from ..ranges import fold, fold_hosts
from ..tables import align
from . import stacks, straggler, summary
from .report import RankRecord, Report

_Row = dict[str, Any]  # one rank, as --json gives it

_MOST_LINES, _MOST_WIDTH = 16, 28
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python3[\d.t]*/|^<frozen")


def render(name: str, report: Report, snapshots: Mapping[int, Snapshot], request: StatusWanted) -> str:
    rows = [_row(record, snapshots.get(record.rank), request.stacks) for record in report.ranks]
    waits = {rank: snapshot.waits for rank, snapshot in snapshots.items() if snapshot.waits}
    slow = straggler.find(waits, [record.host for record in report.ranks])
    seconds, restarts = time.time() - report.started, len(report.earlier_failures)
    if request.json:
        job = {"job": name, "run": report.run, "world_size": report.size, "seconds": seconds, "restarts": restarts}
        return json.dumps({**job, "straggler": slow and asdict(slow), "ranks": rows})
    nodes = len({row["host"] for row in rows})
    title = f"job {name}: {report.program}, {_count(report.size, 'rank')} on {_count(nodes, 'node')}"
    lines = [f"{title}, up {timedelta(seconds=int(seconds))}" + f", {_count(restarts, 'restart')}" * bool(restarts)]
    lines += [report.failure.summary.partition("\n")[0]] if report.failure else []
    lines += [_table(rows), *[str(slow)] * bool(slow)]
    if request.stacks:
        lines += ["", stacks.merge({row["rank"]: row["stack"] for row in rows}).partition("\n")[2]]
    return "\n".join(lines)


def _row(record: RankRecord, snapshot: Snapshot | None, with_stack: bool) -> _Row:
    state = "ended" if record.end else snapshot.state if snapshot else "lost"
    where = _where(snapshot.stack) if snapshot else ""
    if record.end:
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
    called = f" > {frames[-1][2]}" * (frames[-1] != (path, line, function))
    return f"{os.path.basename(path)}:{line} in {function}{called}"


def _table(rows: Sequence[_Row]) -> str:
    """Ranks in one place share a line, and the rarest place comes first."""
    places: dict[tuple[str, str], list[_Row]] = {}
    for row in rows:
        places.setdefault((row["phase"], row["where"]), []).append(row)
    groups = sorted(places.values(), key=lambda group: (group[0]["state"] == "running", len(group), _waits(group[0])))
    middle = [row for group in groups[_MOST_LINES // 2 : -_MOST_LINES // 2] for row in group]
    if len(groups) > _MOST_LINES + 1:
        others = {"where": f"{len(groups) - _MOST_LINES} other places"}
        groups[_MOST_LINES // 2 : -_MOST_LINES // 2] = [[row | others for row in middle]]
    return align([("ranks", "nodes", "phase", "collectives", "CPU", "memory", "where"), *map(_line, groups)])


def _line(group: Sequence[_Row]) -> tuple[str, ...]:
    def span(field: str, show: Callable[[int], str], unit: str = "") -> str:
        values = [row[field] for row in group if row[field] is not None]
        return "-".join(dict.fromkeys(map(show, (min(values), max(values))))) + unit if values else "-"

    hosts = {row["host"] for row in group}
    return (
        _shortened(fold(row["rank"] for row in group), len(group)),
        _shortened(fold_hosts(hosts), len(hosts)),
        group[0]["phase"],
        span("collectives_completed", str, ", waiting" * all(map(_waits, group))),
        span("cpu_percent", str, "%"),
        span("memory_bytes", lambda size: str(size >> 20), " MiB"),
        group[0]["where"],
    )


def _waits(row: _Row) -> bool:
    return bool((row["collectives_entered"] or 0) > (row["collectives_completed"] or 0))


def _shortened(text: str, count: int) -> str:
    return (
        text
        if len(text) <= _MOST_WIDTH or count == 1
        else f"{text[: _MOST_WIDTH - 10].rpartition(',')[0]},... ({count})"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
