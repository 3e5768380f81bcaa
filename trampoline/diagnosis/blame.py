"""Whose fault a collective's timeout is. The rank that raises it is one that was waiting."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..protocol.messages import GroupState, Snapshot
from ..system.ranges import fold_hosts, name_ranks, unfold
from .records import RankRecord

_ERROR = re.compile(r"[\w.]+Error: ")  # torch may follow it with a C++ stack

_States = Mapping[int, Mapping[str, GroupState]]  # by rank and group; a rank that could not answer is absent


@dataclass(frozen=True)
class Blame:
    rank: int
    text: str


def timeout(waiter: int, ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot]) -> Blame | None:
    """The rank that `waiter` has waited for in vain. None if all ranks had come to the same collective."""
    states = _group_states(ranks, snapshots)
    stuck = _stuck_group(waiter, states)
    if not stuck:
        return None
    gave_up = f"rank {waiter} on {ranks[waiter].host} gave up waiting: {_reason(ranks[waiter])}"
    if differing := _differing_calls(stuck, states):
        calls = "; ".join(f"{name_ranks(who)} called {call}" for call, who in differing)
        _, (culprit, *_) = differing[0]
        lines = [f"ranks called different collectives: {calls}.", *_stack(culprit, snapshots), gave_up]
        return Blame(culprit, "\n".join(lines))
    absent = _furthest_absent(stuck, states, waiter, max_steps=len(ranks))
    if not absent:
        return None
    culprit = absent[0]
    who = f"{name_ranks(absent)} on {fold_hosts(ranks[rank].host for rank in absent)}"
    call = stuck.recent[-1] if stuck.recent else "a collective"
    headline = f"{who} never came to {call}, which timed out{_excuse(ranks[culprit], snapshots.get(culprit))}."
    hint = ranks[culprit].hint.splitlines()  # such as that it is inside MPI_Init
    return Blame(culprit, "\n".join([headline, *_stack(culprit, snapshots), *hint, gave_up]))


def _group_states(ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot]) -> _States:
    """What each rank has said of its groups: at its end, or else when it was asked."""
    states = {}
    for record in ranks:
        snapshot = snapshots.get(record.rank)
        if groups := record.groups or (snapshot.groups if snapshot else ()):
            states[record.rank] = {group.name: group for group in groups}
    return states


def _stuck_group(waiter: int, states: _States) -> GroupState | None:
    """The group of the collective that has timed out, which is the waiter's last.

    NCCL's watchdog aborts a rank, which may then have reported nothing. Another that waits will do.
    """
    if waiter in states:
        return list(states[waiter].values())[-1]
    return next(filter(None, map(_waits_in, states.values())), None)


def _furthest_absent(stuck: GroupState, states: _States, waiter: int, max_steps: int) -> list[int]:
    """Follows a chain of waits to its end. A rank may be absent only because it waits in another group."""
    absent = _absent(stuck, states, waiter)
    for _ in range(max_steps):
        elsewhere = _waits_in(states.get(absent[0], {})) if absent else None
        if not elsewhere or elsewhere is stuck:
            break
        further = _absent(elsewhere, states, waiter)
        if not further or _waits_in(states.get(further[0], {})) is stuck:
            break
        absent = further
    return absent


def _excuse(record: RankRecord, snapshot: Snapshot | None) -> str:
    """Why the rank could not come, in brackets. Empty for one that was running."""
    if record.end:
        return f" (it has ended with status {record.end.status})"
    if not snapshot:
        return " (its node is silent)"
    return "" if snapshot.state == "running" else f" ({snapshot.state})"


def _waits_in(groups: Mapping[str, GroupState]) -> GroupState | None:
    return next((group for group in groups.values() if group.is_waiting), None)


def _absent(stuck: GroupState, states: _States, waiter: int) -> list[int]:
    """The ranks that have not entered a collective.

    First choice are those that are behind and wait for nobody, then the silent, and last those that wait elsewhere.
    """
    members = unfold(stuck.ranks) or [rank for rank in states if stuck.name in states[rank]]
    known = (rank for rank in members if stuck.name in states.get(rank, {}))
    behind = [rank for rank in known if states[rank][stuck.name].entered < stuck.entered]
    free = [rank for rank in behind if not _waits_in(states[rank])]
    return free or [rank for rank in members if rank not in states and rank != waiter] or behind


def _differing_calls(stuck: GroupState, states: _States) -> list[tuple[str, list[int]]]:
    """The first recent place in the group's sequence where its ranks' calls differ, the rarest call first."""
    for number in range(stuck.entered - len(stuck.recent) + 1, stuck.entered + 1):
        calls: dict[str, list[int]] = {}
        for rank, groups in states.items():
            if (group := groups.get(stuck.name)) and 0 <= group.entered - number < len(group.recent):
                calls.setdefault(group.recent[number - group.entered - 1], []).append(rank)
        if len(calls) > 1:
            return sorted(calls.items(), key=lambda pair: (len(pair[1]), -pair[1][0]))
    return []


def _stack(rank: int, snapshots: Mapping[int, Snapshot]) -> list[str]:
    lines = snapshots[rank].stack.splitlines() if rank in snapshots else []
    return [f"rank {rank} is here:", *(f"  {line}" for line in lines)] if lines else []


def _reason(record: RankRecord) -> str:
    """The waiting rank's own error, in one line."""
    if not record.end or record.end.kind == "signal":
        return "NCCL's watchdog aborted it."
    lines = record.end.detail.strip().splitlines() or [""]
    return lines[0] if record.end.kind == "problem" else next(filter(_ERROR.match, reversed(lines)), lines[-1])
