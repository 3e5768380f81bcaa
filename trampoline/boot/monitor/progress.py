"""How far this rank has come. Its collectives show in torch's flight recorder, and in our own groups' counters."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ... import torch_compat
from ...protocol.messages import GroupState, Work
from ...system import processes
from ...system.ranges import fold
from ..stdlib import os, time
from .time_meter import meter, seen

NO_PROGRESS = (0, 0, 0, 0, 0)  # the first value of `mark`

_RECENT = 8
_YES = ("1", "y", "yes", "t", "true")  # as torch reads its variables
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


def has_untimed_nccl() -> bool:
    """Whether some group runs on GPUs without telling when they wait. The host runs ahead, so its waits say nothing."""
    is_timed = os.environ.get("TORCH_NCCL_ENABLE_TIMING", os.environ.get("NCCL_ENABLE_TIMING", "")).lower() in _YES
    return not is_timed and bool(torch_compat.nccl_backends())


def mark() -> object:
    """A value that changes with each step, batch, completed collective or posted transfer. Raises if unreadable."""
    completed = transfers = 0
    if has_groups():
        now = counts()
        # What the flight recorder does not follow counts once it is posted.
        groups = (group for group in torch_compat.groups() if not hasattr(group, "members"))
        completed, transfers = now.completed, sum(map(torch_compat.posted_operations, groups)) - now.enqueued
    return completed, transfers, seen.graph_replays, seen.steps, seen.batches


def work() -> Work:
    now = time.monotonic()
    times = seen.step_times.copy()
    return Work(
        steps=seen.steps,
        batches=seen.batches,
        step_seconds=(times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None,
        seconds_since_step=now - times[-1] if times else None,
        seconds=now - meter.started if meter.stage else 0,
        data_seconds=meter.data_seconds(),
        communication_seconds=None if meter.is_blind else meter.communication_seconds,
    )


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


def is_in_distributed_call(frame: Any) -> bool:
    """Whether the thread waits in a call that the counters may not show, such as gloo's `recv` or a group's start."""
    return bool(_starting) or (frame is not None and frame.f_globals.get("__name__") == torch_compat.C10D)


def is_communicating(now: Counts, frame: Any) -> bool:
    """Whether this moment counts as communication. `frame` is the main thread's innermost one."""
    if now.is_timed:
        return now.gpu_waits
    if frame is None or meter.in_loader_since:
        return False
    if is_in_distributed_call(frame):
        return True
    if now.entered <= now.completed or not is_in_torch(frame):
        return False
    # DDP reduces some buckets while `backward` computes the rest, and then waits in the same frame.
    is_in_backward = frame.f_globals.get("__name__", "").startswith("torch.autograd")
    return not (is_in_backward and processes.is_main_thread_running())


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
