"""The table with which a job of --independent trials ends."""

from collections.abc import Sequence

from ..system.ranges import clock, count_of
from ..system.tables import align
from . import places, summary
from .records import RankRecord

_MAX_LINES = 100
_MAX_RESULT = 80  # characters


def table(ranks: Sequence[RankRecord], log_directory: str) -> str:
    """In a large sweep, the trials that have failed come first, and the rest are left out."""
    failed = [record for record in ranks if record.end and record.end.status]
    shown = ranks if len(ranks) <= _MAX_LINES else failed[:_MAX_LINES]
    lines = [
        f"{len(ranks) - len(failed)} of {count_of(len(ranks), 'trial')} succeeded. Their logs are in {log_directory}."
    ]
    if shown:
        lines.append(align([("trial", "node", "time", "steps", "log", "result"), *map(_line, shown)]))
    if len(failed) > _MAX_LINES:
        lines.append(f"{len(failed) - _MAX_LINES} more have failed.")
    return "\n".join(lines)


def _line(record: RankRecord) -> tuple[str, ...]:
    end = record.end
    result = places.result(end)
    if end and end.kind in ("exception", "problem") and not end.out_of_memory:
        cause = summary.exception_line(end) if end.kind == "exception" else end.detail.partition("\n")[0]
        result = f"status {end.status}: {cause}"[:_MAX_RESULT]
    steps = record.snapshot.work.steps if record.snapshot else 0
    time = clock(record.run_seconds) if record.run_seconds is not None else "-"
    return str(record.rank), record.host, time, str(steps), f"rank-{record.rank}.{{out,err}}", result
