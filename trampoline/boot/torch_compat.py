"""Every private name of torch's that the project uses. Nothing here imports torch."""

import ctypes
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_C10D = "torch.distributed.distributed_c10d"


def _c10d() -> Any:
    return sys.modules[_C10D]


def groups() -> list[Any]:
    return list(_c10d()._world.pg_map) if _C10D in sys.modules else []


def name_across_ranks(group: Any) -> str:
    """Members of a composite group have names that differ between ranks, and the flight recorder knows one for all."""
    return "member" if group.group_name.startswith("member_") else str(group.group_name)


def group_ranks() -> dict[str, list[int]]:
    world = _c10d()._world
    return {name: list(world.pg_group_ranks[group]) for group, name in world.pg_names.items() if "member_" not in name}


def default_store() -> Any:
    return _c10d()._get_default_store()


def is_plugin(backend: str) -> bool:
    return backend.upper() in _c10d().Backend._plugins


def skip_flight_recorder(backend: str) -> None:
    """torch 2.16 hooks its recorder to any other backend, and that fails on a group written in Python."""
    getattr(_c10d(), "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)


def rendezvous_names() -> list[str]:
    return sorted(sys.modules["torch.distributed.elastic.rendezvous"].rendezvous_handler_registry._registry)


def leak_groups(*more: object) -> None:
    """Keep the groups from ever being destroyed: that would wait for peers, or for threads that a fork lost."""
    if _C10D in sys.modules:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(_c10d()._world.pg_map), *more]))


def forget_groups() -> None:
    world = _c10d()._world
    world.default_pg, world.group_count = None, 0
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, table).clear()
    _c10d()._unregister_all_process_groups()


def new_member_group(backend: str, label: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A group that torch lists, and so shuts down with the rest, but that takes no name from its counter."""
    c10d = _c10d()
    member, _ = c10d._new_process_group_helper(size, rank, [], backend, store, "member", timeout=timeout)
    c10d._unregister_process_group("member")
    member._set_group_name(label)
    c10d._world.pg_names[member] = label
    c10d._world.pg_group_ranks[member] = {other: other for other in range(size)}
    return member


def release_member_group(member: Any) -> None:
    world = _c10d()._world
    member.shutdown()
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        getattr(world, table).pop(member, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [group for group in tagged if group is not member]


def hide_from_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, without its import of Dynamo and its cost in each call."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="a collective of the wrapper's")
    return function


def posted_operations(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def use_counters() -> list[int] | None:
    """A value that changes once any group is made or used. None if a group does not count."""
    with suppress(AttributeError, RuntimeError):
        return list(map(posted_operations, groups()))
    return None


def flight_recorder_status() -> list[dict[str, Any]]:
    """For each native group, the numbers of its last enqueued and last completed collective."""
    return [status for dump in _flight_recorders(False) for status in dump.get("pg_status", {}).values()]


def flight_recorder_entries() -> list[dict[str, Any]]:
    entries = [entry for dump in _flight_recorders(True) for entry in dump.get("entries", ())]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _flight_recorders(with_entries: bool) -> list[dict[str, Any]]:
    native = sys.modules["torch._C._distributed_c10d"]
    dumps = filter(None, (getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")))
    return [json.loads(dump(with_entries, False)) for dump in dumps]
