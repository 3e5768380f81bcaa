"""How far this rank's collectives have come: from torch's flight recorder, and from the counters of our own groups."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .. import torch_compat
from ..protocol.messages import GroupState
from ..system.ranges import fold
from .patches import counters

_RECENT = 8
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce")

_starting: list[GroupState] = []


def has_groups() -> bool:
    return bool(torch_compat.groups())


@dataclass(frozen=True)
class Counts:
    """The numbers of collectives, summed over all groups."""

    enqueued: int = 0
    entered: int = 0  # on a GPU, those that it has started; the host enqueues them far sooner
    completed: int = 0
    is_timed: bool = False  # some group tells which collectives its GPU has started
    gpu_waits: bool = False  # a GPU has started one that is not complete


def counts() -> Counts:
    """Reads the counters. It is quick enough to call 30 times a second."""
    enqueued = entered = completed = 0
    is_timed = gpu_waits = False
    for status in torch_compat.flight_recorder_status():
        last = {step: int(status[f"last_{step}_collective"]) for step in ("enqueued", "started", "completed")}
        enqueued += max(0, last["enqueued"])
        completed += max(0, last["completed"])
        if last["started"] < 0:
            entered += max(0, last["enqueued"])
        else:
            entered += max(last["started"], last["completed"])
            is_timed, gpu_waits = True, gpu_waits or last["started"] > last["completed"]
    for group in mpi_groups():
        enqueued += group.runner.entered
        entered += group.runner.entered
        completed += group.runner.completed
    return Counts(enqueued, entered, completed, is_timed, gpu_waits)


def mark() -> object:
    """A value that changes whenever a collective completes, or a transfer is posted. Raises if it cannot be read."""
    if not has_groups():
        return None
    now = counts()
    # What the flight recorder does not follow counts once it is posted.
    posted = sum(torch_compat.posted_operations(one) for one in torch_compat.groups() if not hasattr(one, "members"))
    return now.completed, posted - now.enqueued, counters.seen.graph_replays


@contextmanager
def starting_group(size: int) -> Iterator[None]:
    """Meanwhile, and after an error, this rank counts as waiting for all the others."""
    _starting[:] = [GroupState("0", fold(range(size)), 0, True, ["the start of the process group"])]
    yield
    _starting.clear()


def is_connecting(group: Any, backend: Any) -> bool:
    """Whether an NCCL group's first collective waits for the other ranks. The flight recorder has no entry yet."""
    return torch_compat.posted_operations(group) > 0 and not torch_compat.has_communicator(backend)


def group_states() -> list[GroupState]:
    """How far each group has come, with the latest collective's last. It is slow, and so only for failures."""
    if _starting and not has_groups():
        return _starting
    with suppress(Exception):
        members = {name: fold(ranks) for name, ranks in torch_compat.group_ranks().items()}
        states = {name: GroupState(name, ranks, 0, False) for name, ranks in members.items()}
        for name, entries in _entries_by_group().items():
            last, recent = entries[-1], [_describe(entry) for entry in entries[-_RECENT:]]
            states.pop(name, None)
            states[name] = GroupState(
                name, members.get(name, ""), last["collective_seq_id"], not last["retired"], recent
            )
        for group in sorted(mpi_groups(), key=lambda group: bool(group.runner.agreement.broken)):
            runner, name = group.runner, torch_compat.name_across_ranks(group)
            states.pop(name, None)
            ranks, waits = members.get(name, ""), runner.entered > runner.completed
            states[name] = GroupState(
                name, ranks, runner.entered, waits, [runner.last] if waits or runner.agreement.broken else []
            )
        for group, backend in torch_compat.nccl_backends().items():
            if is_connecting(group, backend):
                name = torch_compat.name_across_ranks(group)
                states.pop(name, None)
                states[name] = GroupState(name, members.get(name, ""), 1, True, ["the group's first collective"])
        return list(states.values())
    return []


def is_in_torch(frame: Any) -> bool:
    """Whether a thread whose innermost frame this is may be waiting for a collective."""
    module = frame.f_globals.get("__name__") or ""
    places = ("torch.distributed", "torch.autograd", "torch.nn.parallel", "torch._ops", "torch.cuda", "threading")
    return module.startswith((*places, __name__.partition(".")[0])) or "wait" in frame.f_code.co_names


def main_frame(thread: int) -> Any:
    return sys._current_frames().get(thread)


def mpi_groups() -> Iterator[Any]:
    return (group for group in torch_compat.groups() if hasattr(group, "runner"))


def _entries_by_group() -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in torch_compat.flight_recorder_entries():
        if not entry["is_p2p"]:
            name = entry["process_group"][0]
            found[name] = found.pop(name, [])
            found[name].append(entry)
    return found


def _describe(entry: dict[str, Any]) -> str:
    name = entry["profiling_name"].partition(":")[2]
    sizes = entry["input_sizes"] if name in _SAME_SIZE_EVERYWHERE else []
    return f"{name} of {sizes[0]}" if sizes else str(name)
