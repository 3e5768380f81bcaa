"""Whether a job that makes no visible progress is stuck, or is at work in some way that the wrapper cannot see."""

from collections.abc import Collection

from ..protocol.messages import Snapshot

_MANY_COLLECTIVES = 10  # a few barriers may be all that a program does before it leaves its work to others
_MIN_HANG = 20.0  # seconds
_MANY_STEPS = 10


def is_training(snapshot: Snapshot) -> bool:
    """Whether the rank has shown work of a kind that goes on."""
    return bool(snapshot.work.steps or snapshot.work.batches) or snapshot.completed >= _MANY_COLLECTIVES


def stalled_for(snapshots: Collection[Snapshot]) -> float:
    """For how many seconds there has been evidence of a stall.

    No rank has made progress in that time. And either one of them has been held up throughout, or all have slept.
    """
    running = _not_stopped(snapshots)
    blocked = max((one.stillness.blocked for one in snapshots), default=0)
    asleep = min((one.stillness.asleep for one in running), default=0)
    return min(_without_progress(snapshots), max(blocked, asleep))


def still_for(snapshots: Collection[Snapshot]) -> float:
    """For how many seconds the job has been still. Where it has been seen to train, that needs no evidence."""
    return _without_progress(snapshots) if any(map(is_training, snapshots)) else stalled_for(snapshots)


def is_hung(snapshots: Collection[Snapshot]) -> bool:
    """Whether it has been still for many times its usual step."""
    usual = max((one.stillness.usual_step for one in snapshots), default=0)
    return still_for(snapshots) >= max(_MIN_HANG, _MANY_STEPS * usual)


def _without_progress(snapshots: Collection[Snapshot]) -> float:
    return min((one.stillness.seconds for one in _not_stopped(snapshots)), default=0)


def _not_stopped(snapshots: Collection[Snapshot]) -> list[Snapshot]:
    return [one for one in snapshots if one.state != "stopped"]
