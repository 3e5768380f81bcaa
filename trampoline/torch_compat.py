"""Every private name of torch's that the project uses. Nothing here imports torch."""

import importlib.util
import json
import sys
from collections.abc import Callable
from datetime import timedelta
from types import FrameType, ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

C10D = "torch.distributed.distributed_c10d"
ERROR_LOGGER = "torch.distributed.c10d_logger"  # it describes the default group whenever a collective raises
GROUP_SIZE = "_get_group_size"  # the profiler asks it, on whichever ranks are profiled
CUDA_COUNT = "_cuda_getDeviceCount"  # in torch._C; `torch.cuda.is_available` calls it
COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor")


def c10d() -> Any:
    return sys.modules[C10D]


def is_loaded() -> bool:
    """Whether the program has imported `torch.distributed`. Another thread may be in the middle of that."""
    return hasattr(sys.modules.get(C10D), "_world")


def default_group() -> Any:
    """torch's own answer, which the patches do not change. None if there is no group."""
    return c10d()._world.default_pg if is_loaded() else None


def reset_group_count() -> None:
    """Gives the default group's name back, which a failed init has used up."""
    c10d()._world.group_count = 0


def replace_world_getter(getter: Callable[[type], Any]) -> None:
    """Put a function behind `group.WORLD` and `GroupMember.WORLD`."""
    meta = c10d()._WorldMeta
    meta.WORLD = meta.WORLD.getter(getter)


def needs_default_group(frame: FrameType) -> bool:
    """Whether this is the function through which every collective finds the default group."""
    return frame.f_code is c10d()._get_default_group.__code__


def groups() -> list[Any]:
    return list(c10d()._world.pg_map) if is_loaded() else []


def backend_names() -> list[str]:
    return [backend for backend, _ in c10d()._world.pg_map.values()]


def nccl_backends() -> dict[Any, Any]:
    """Each group that has one of torch's own NCCL backends, with that backend."""
    device, found = sys.modules["torch"].device("cuda"), {}
    for group, config in list(c10d()._world.pg_backend_config.items()):
        if "cuda:nccl" in config and type(group) is c10d().ProcessGroup:
            backend = group._get_backend(device)
            found[group] = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return found


def list_all_ranks_for_nccl() -> None:
    """For a default group that is not the process's first. torch 2.13 finds no ranks in it, and crashes in a split."""
    if backend := nccl_backends().get(default_group()):
        backend.options.global_ranks_in_group = list(range(default_group().size()))


def timeout_seconds(backend: Any) -> float:
    return float(backend.options._timeout.total_seconds())


def has_communicator(backend: Any) -> bool:
    return bool(backend._is_initialized())


def name_across_ranks(group: Any) -> str:
    """Members of a composite group have names that differ between ranks, and the flight recorder knows one for all."""
    return "member" if group.group_name.startswith("member_") else str(group.group_name)


def group_ranks() -> dict[str, list[int]]:
    world = c10d()._world
    return {name: list(world.pg_group_ranks[group]) for group, name in world.pg_names.items() if "member_" not in name}


def default_store() -> Any:
    return c10d()._get_default_store()


def is_plugin(backend: str) -> bool:
    return backend.upper() in c10d().Backend._plugins


def skip_flight_recorder(backend: str) -> None:
    """torch 2.16 hooks its recorder to any other backend, and that fails on a group written in Python."""
    getattr(c10d(), "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)


def rendezvous_names() -> list[str]:
    return sorted(sys.modules["torch.distributed.elastic.rendezvous"].rendezvous_handler_registry._registry)


def groups_with_stores() -> dict[Any, Any]:
    return dict(c10d()._world.pg_map) if is_loaded() else {}


def forget_groups() -> None:
    world = c10d()._world
    world.default_pg, world.group_count = None, 0
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, table).clear()
    c10d()._unregister_all_process_groups()


def new_member_group(backend: str, label: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A group that torch lists, and so shuts down with the rest, but that takes no name from its counter."""
    module = c10d()
    member, _ = module._new_process_group_helper(size, rank, [], backend, store, "member", timeout=timeout)
    module._unregister_process_group("member")
    member._set_group_name(label)
    module._world.pg_names[member] = label
    module._world.pg_group_ranks[member] = {other: other for other in range(size)}
    return member


def release_member_group(member: Any) -> None:
    world = c10d()._world
    member.shutdown()
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        getattr(world, table).pop(member, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [group for group in tagged if group is not member]


def run_eagerly(function: Callable[..., Any]) -> None:
    """After a graph break, Dynamo compiles neither this function nor what it calls. It may still trace into it."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def hide_from_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, without its import of Dynamo and its cost in each call."""
    run_eagerly(function)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="a collective of the wrapper's")
    return function


def posted_operations(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def is_compiled(device_module: Any) -> bool:
    """`device_module` is `torch.cuda` or `torch.xpu`, here and below."""
    return bool(device_module._is_compiled())


def count_in_driver(device_module: Any) -> int:
    """The driver's own count. `device_count` asks NVML, which also counts the GPUs that torch cannot use."""
    kind = device_module.__name__.rpartition(".")[2]
    return int(getattr(sys.modules["torch"]._C, f"_{kind}_getDeviceCount")())


def call_when_started(device_module: Any, function: Callable[[], None]) -> None:
    device_module._lazy_call(function)


def has_context(index: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(index))


def set_device_without_context(device_module: Any, index: int) -> None:
    """`set_device` would open a context, which stays if the program then picks another device."""
    if device_module is sys.modules["torch"].cuda and has_context(index):
        device_module.set_device(index)  # after a collective on this device, the call below would do nothing
    else:
        device_module._maybe_exchange_device(index)


def loader_iterator() -> Any:
    """The base class of all that `iter(DataLoader(...))` gives."""
    return sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter


def is_config_module(module: ModuleType) -> bool:
    return isinstance(module, sys.modules["torch.utils._config_module"].ConfigModule)


def reload_config_defaults(module: Any) -> None:
    """Have one of torch's config modules read the environment again. What the program has set in it stays."""
    fresh = sys.modules[module.__name__] = importlib.util.module_from_spec(module.__spec__)
    try:
        module.__spec__.loader.exec_module(fresh)
    finally:
        sys.modules[module.__name__] = module
    for name, entry in fresh._config.items():
        for field in ("default", "env_value_default", "env_value_force"):
            setattr(module._config[name], field, getattr(entry, field))


def flight_recorder_status() -> list[dict[str, Any]]:
    """For each native group, the numbers of its last enqueued, started and completed collective."""
    return [status for dump in _flight_recorders(False) for status in dump.get("pg_status", {}).values()]


def flight_recorder_entries() -> list[dict[str, Any]]:
    entries = [entry for dump in _flight_recorders(True) for entry in dump.get("entries", ())]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _flight_recorders(with_entries: bool) -> list[dict[str, Any]]:
    native = sys.modules["torch._C._distributed_c10d"]
    dumps = filter(None, (getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")))
    return [json.loads(dump(with_entries, False)) for dump in dumps]
