"""What a job's record holds: the report, and what `status` needs besides to list and show the job."""

import os
import time
from typing import TYPE_CHECKING

from ..diagnosis import places
from .job_records import MAX_RANKS, Fields

if TYPE_CHECKING:
    from .report import Report


def head_and_body(report: "Report", outcome: str, status: int, is_final: bool) -> tuple[Fields, Fields]:
    """Of a large job's ranks, those in rare places are kept."""
    grouped = places.group(map(places.last, report.ranks), also_by=lambda record: places.result(record.end))
    kept = sorted([one.record for place in grouped for one in place][:MAX_RANKS], key=lambda record: record.rank)
    fields = report.fields(outcome, kept)
    head = {
        "names": report.names or [time.strftime("%Y%m%d-%H%M%S", time.localtime(report.started))],
        "program": report.program,
        "host": os.uname().nodename,
        "start_time": report.started,
        "is_final": is_final,
        "cause": fields["failure"]["summary"].partition("\n")[0] if fields["failure"] else "",
        **{name: fields[name] for name in ("run", "world_size", "seconds", "outcome", "requeues", "requeued")},
    }
    more = {
        "status": status if is_final else None,
        "nodes": places.short_hosts(record.host for record in report.ranks),
        "attempt_count": len(fields["attempts"]),
        "logs": [path for path in (report.log_directory, *report.console_files) if path],
        "places": [_place_fields(place) for place in grouped],
        "is_shortened": len(kept) < len(report.ranks),
    }
    return head, fields | more


def _place_fields(place: places.Place) -> dict[str, str]:
    """One line of the table that `status` shows for an ended job."""
    return {
        "ranks": places.ranks(place),
        "nodes": places.nodes(place),
        "steps": places.span(one.counted.work.steps for one in place if one.counted),
        "end": "/".join(sorted({places.result(one.record.end) for one in place})[:3]),
        "where": place[0].where,
        "stack": place[0].stack,
    }
