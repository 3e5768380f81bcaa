"""Every private name of torch's that the project uses. Nothing here imports torch."""

import ctypes
import json
import sys
from datetime import timedelta
from typing import Any

_C10D = "torch.distributed.distributed_c10d"


def _c10d() -> Any:
    return sys.modules[_C10D]


def groups() -> list[Any]:
    return list(_c10d()._world.pg_map)


def default_store() -> Any:
    return _c10d()._get_default_store()


def is_plugin(backend: str) -> bool:
    return backend.upper() in _c10d().Backend._plugins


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


def posted_operations(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def use_counters() -> list[int | None]:
    """A value that changes once any group is made or used. None stands for a group that counts nothing."""
    counters: list[int | None] = []
    for group in groups():
        try:
            counters.append(posted_operations(group))
        except RuntimeError:
            counters.append(None)
    return counters


def flight_recorder_status() -> list[dict[str, Any]]:
    """For each native group, the numbers of its last enqueued and last completed collective."""
    native = sys.modules["torch._C._distributed_c10d"]
    dumps = filter(None, (getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")))
    return [status for dump in dumps for status in json.loads(dump(False, False)).get("pg_status", {}).values()]
