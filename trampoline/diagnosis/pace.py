"""A job's steps, and where its time has gone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..protocol.messages import Snapshot

_MIN_BATCHES, _MIN_SECONDS = 10, 2.0  # a job with less has hardly begun, and its loader's start would count too much


@dataclass(frozen=True)
class Pace:
    """Its first four fields are those of `status --json`."""

    steps: int
    steps_per_second: float | None
    seconds_since_step: float | None
    time_shares: Mapping[str, float | None] | None
    waits_for_data: bool  # more than half the time


def of(snapshots: Iterable[Snapshot]) -> Pace:
    """The steps are those of the rank that has made most. The shares are of all ranks' time together."""
    works = [snapshot.work for snapshot in snapshots]
    first = max(works, key=lambda work: work.steps, default=None)
    seconds, shares = sum(work.seconds for work in works), None
    if seconds:
        data = min(1, sum(work.data_seconds for work in works) / seconds)
        waits = [work.communication_seconds for work in works if work.communication_seconds is not None]
        communication = min(1 - data, sum(waits) / seconds)
        parts = {"data": data, "communication": communication, "compute": 1 - data - communication}
        known = parts if len(waits) == len(works) else {"data": data}
        shares = dict.fromkeys(parts) | {name: round(abs(share), 3) for name, share in known.items()}
    is_long_enough = any(work.batches >= _MIN_BATCHES and work.seconds >= _MIN_SECONDS for work in works)
    return Pace(
        steps=first.steps if first else 0,
        steps_per_second=1 / first.step_seconds if first and first.step_seconds else None,
        seconds_since_step=first.seconds_since_step if first else None,
        time_shares=shares,
        waits_for_data=bool(shares and (shares["data"] or 0) > 0.5 and is_long_enough),
    )


def shares_in_words(shares: Mapping[str, float | None]) -> str:
    known = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share is not None)
    hint = " (for the rest, and for stragglers, export TORCH_NCCL_ENABLE_TIMING=1)"
    return known + hint if None in shares.values() else known


def data_remark(pace: Pace) -> str:
    """The line for a job that its loaders hold up. Empty for any other."""
    if not (pace.waits_for_data and pace.time_shares):
        return ""
    share = pace.time_shares["data"]
    return f"the job waited for data {share:.0%} of the time; more loader workers or faster storage may speed it up."
