"""The text that `trampoline status` prints from jobs' records. coordinator/job_records.py says what those hold."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..system.ranges import clock, count_of
from ..system.tables import align
from . import pace, stacks
from .places import short_hosts
from .straggler import Straggler

Fields = Mapping[str, Any]

_MAX_ATTEMPTS = 10
_OUTCOMES = {"ok": "ended well", "killed": "killed whole", "unreachable": "gives no answer"}


def render(head: Fields, body: Fields, with_stacks: bool) -> str:
    """One job that does not run any more, or cannot be reached."""
    size = f"{count_of(head['world_size'], 'rank')} on {body['nodes'] or 'no node'}"
    span = f"started {_local(head['start_time'])}, {'ran' if head['is_final'] else 'seen for'} {clock(head['seconds'])}"
    lines = [f"job {head['names'][0]}: {head['program']}, {size}, {span}", *_outcome(head, body)]
    if cause := _cause(body):
        lines.append(f"cause: {cause}")
    if len(body["attempts"]) > 1:
        lines.append(_attempts(body["attempts"], body["attempt_count"]))
    lines += [f"bad node: {node} {reason}" for node, reason in list(body["bad_nodes"].items())[:_MAX_ATTEMPTS]]
    if body["steps"]:
        lines.append(f"steps: {body['steps']}")
    if body["time_shares"]:
        lines.append(f"time: {pace.shares_in_words(body['time_shares'])}")
    if body["straggler"]:
        lines.append(str(Straggler(**body["straggler"])))
    if body["peak_memory_bytes"]:
        lines.append(f"peak memory: {body['peak_memory_bytes'] >> 20} MiB in one rank")
    lines.append(f"logs: {', '.join(body['logs']) or 'where the launcher has sent its output'}")
    if body["places"]:
        lines.append(_places(body["places"]))
    if with_stacks:
        blocks = (stacks.block(f"ranks {one['ranks']}", one["stack"]) for one in body["places"] if one["stack"])
        lines += ["", *blocks]
    return "\n".join(lines)


def listing(heads: Sequence[Fields]) -> str:
    """One line for each run."""
    lines = [("job", "program", "ranks", "started", "time", "outcome", "cause")]
    for head in heads:
        outcome = head["outcome"] + (", requeued" if head["requeued"] else "")
        when = _local(head["start_time"]), clock(head["seconds"])
        lines.append((head["names"][0], head["program"], str(head["world_size"]), *when, outcome, head["cause"]))
    return align(lines)


def _outcome(head: Fields, body: Fields) -> list[str]:
    outcome: str = head["outcome"]
    words = _OUTCOMES.get(outcome, outcome)
    if body["signals"]:
        words += f" ({', '.join(body['signals'])})"
    if body["status"]:
        words += f", with status {body['status']}"
    if head["requeued"]:
        words += ", and requeued"
    lines = [f"outcome: {words}"]
    if outcome == "unreachable":
        lines.append(f"it was killed whole, its first node {head['host']} is lost, or a firewall is in the way.")
    if not head["is_final"]:
        moment = _local(head["start_time"] + head["seconds"])
        lines.append(f"its end is not on record, so this is its last known state, from {moment}.")
    return lines


def _cause(body: Fields) -> str:
    """The summary, without what the table of places repeats and what was only true at the time."""
    if not body["failure"]:
        return ""
    summary: str = body["failure"]["summary"]
    if body["failure"]["kind"] == "stall":
        return summary.partition("\n")[0]
    return "\n".join(line for line in summary.splitlines() if not line.startswith("stopping the other ranks"))


def _attempts(attempts: Sequence[Fields], count: int) -> str:
    lines = [("attempt", "nodes", "time", "end", "cause")]
    shown = attempts[-_MAX_ATTEMPTS:]
    for number, one in enumerate(shown, count - len(shown)):
        cause = one["failure"]["summary"].partition("\n")[0] if one["failure"] else ""
        lines.append((str(number), short_hosts(one["nodes"]), clock(one["seconds"]), one["reason"] or "-", cause))
    return align(lines)


def _places(places: Sequence[Fields]) -> str:
    lines = [(one["ranks"], one["nodes"], one["steps"], one["end"], one["where"]) for one in places]
    return align([("ranks", "nodes", "step", "end", "last seen"), *lines])


def _local(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
