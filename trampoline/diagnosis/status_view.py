"""The text and the JSON that `trampoline status` prints for a running job."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from ..protocol.messages import Snapshot, StatusWanted
from ..system.ranges import clock, count_of
from ..system.tables import align
from . import pace, places, stacks, straggler
from .records import Failure, RankRecord, latest_snapshots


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
    sightings = [places.now(record, snapshots.get(record.rank)) for record in ranks]
    waits = {rank: snapshot.waits for rank, snapshot in snapshots.items() if snapshot.waits}
    slow = straggler.find(waits, [record.host for record in ranks])
    speed = pace.of({**latest_snapshots(ranks), **snapshots}.values())
    seconds = time.time() - job.started
    if request.json:
        fields = {
            "job": job.name,
            "run": job.run,
            "outcome": "running",
            "world_size": len(ranks),
            "seconds": seconds,
            "restarts": job.restarts,
            "steps": speed.steps,
            "steps_per_second": speed.steps_per_second,
            "seconds_since_step": speed.seconds_since_step,
            "time_shares": speed.time_shares,
            "straggler": asdict(slow) if slow else None,
            "ranks": [_rank_fields(one, request.stacks) for one in sightings],
        }
        return json.dumps(fields)
    size = f"{count_of(len(ranks), 'rank')} on {count_of(len({record.host for record in ranks}), 'node')}"
    title = f"job {job.name}: {job.program}, {size}, up {clock(seconds)}"
    if job.restarts:
        title += f", {count_of(job.restarts, 'restart')}"
    lines = [title]
    if job.failure:
        lines.append(job.failure.summary.partition("\n")[0])
    grouped = places.group(sightings)
    lines.append(_table(grouped))
    if speed.steps:
        lines.append(_steps_in_words(speed))
    if speed.time_shares:
        lines.append(f"time: {pace.shares_in_words(speed.time_shares)}")
    if slow:
        lines.append(str(slow))
    if request.stacks:
        lines += ["", stacks.merge({one.record.rank: one.stack for one in sightings})]
    elif stuck := next((place for place in grouped if stacks.worker_of(place[0].stack)), None):
        lines += ["", stacks.block(f"rank {stuck[0].record.rank}'s loader worker", stacks.worker_of(stuck[0].stack))]
    return "\n".join(lines)


def _rank_fields(sighting: places.Sighting, with_stack: bool) -> dict[str, object]:
    record, snapshot, counted = sighting.record, sighting.snapshot, sighting.counted
    gpu = snapshot.gpu if snapshot else None
    return {
        "rank": record.rank,
        "host": record.host,
        "phase": record.phase,
        "state": sighting.state,
        "where": sighting.where,
        "steps": counted and counted.work.steps,
        "collectives_entered": counted and counted.entered,
        "collectives_completed": counted and counted.completed,
        "cpu_percent": snapshot and round(snapshot.cpu * 100),
        "memory_bytes": snapshot and snapshot.memory_bytes,
        "gpu_percent": gpu and gpu.percent,
        "gpu_memory_bytes": gpu and gpu.memory_bytes,
        "gpu_total_memory_bytes": gpu and gpu.total_memory_bytes,
        **({"stack": sighting.stack} if with_stack else {}),
    }


def _steps_in_words(speed: pace.Pace) -> str:
    parts = [f"step {speed.steps}"]
    if rate := speed.steps_per_second:
        parts.append(f"{rate:.0f} steps a second" if rate >= 100 else f"{rate:.3g} steps a second")
    if (since := speed.seconds_since_step) is not None:
        parts.append(f"the last one {clock(since)} ago" if since >= 60 else f"the last one {since:.1f} s ago")
    return ", ".join(parts)


def _table(grouped: Sequence[places.Place]) -> str:
    """The columns for steps and GPUs are there only if some rank has any."""
    lines = [_line(place) for place in grouped]
    optional = ("step", "GPU", "GPU memory")
    names = [name for name in lines[0] if name not in optional or any(line[name] not in ("-", "0") for line in lines)]
    return align([names, *([line[name] for name in names] for line in lines)])


def _line(place: places.Place) -> dict[str, str]:
    snapshots = [one.snapshot for one in place if one.snapshot]
    counted = [one.counted for one in place if one.counted]
    gpus = [snapshot.gpu for snapshot in snapshots if snapshot.gpu]
    is_waiting = all(one.is_waiting for one in place)
    return {
        "ranks": places.ranks(place),
        "nodes": places.nodes(place),
        "phase": place[0].record.phase,
        "step": places.span(one.work.steps for one in counted),
        "collectives": places.span((one.completed for one in counted), ", waiting" if is_waiting else ""),
        "CPU": places.span((round(one.cpu * 100) for one in snapshots), "%"),
        "memory": places.span((one.memory_bytes >> 20 for one in snapshots), " MiB"),
        "GPU": places.span((gpu.percent for gpu in gpus), "%"),
        "GPU memory": places.span((gpu.memory_bytes and gpu.memory_bytes >> 20 for gpu in gpus), " MiB"),
        "where": place[0].where,
    }
