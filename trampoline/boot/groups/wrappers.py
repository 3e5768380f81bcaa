"""Making the wrapper's process group: its store, the ranks' agreement on a backend, and torch's own call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from ... import torch_compat
from ...errors import LaunchError
from ...protocol.messages import BootConfig, Plan
from .. import native
from ..client import SupervisorClient
from ..monitor import progress
from ..patches.closerange import sparing_new_descriptors
from ..process.gpu import own_device
from ..stdlib import os
from . import store_probe

# 2.8 announces and 2.13 does not; those between are assumed to. Hiding it also hides other threads' output meanwhile.
_ANNOUNCING_TORCH = ("2.8.", "2.9.", "2.10.", "2.11.", "2.12.")
_NO_LIBUV = "without libuv"  # in the error of a build such as Debian's. torch has no other way to ask.

_stores: list[Any] = []  # rank 0's serves the others also after the program has replaced the group


def leak_all() -> None:
    """Keeps every group from being destroyed: that would wait for peers, or for threads that a fork has lost."""
    native.leak(torch_compat.groups_with_stores(), *_stores)


def start(config: BootConfig, plan: Plan, client: SupervisorClient, create: Callable[[str, Any, str], None]) -> None:
    """Makes the group. `create` gets the backend, the store, and the reason why the group cannot work, if any."""
    options, gpu = config.options, own_device(sys.modules["torch"], plan.gpu_slot)
    backend = options.backend or default_backend(gpu and gpu.type)
    # In start-up the coordinator times out first, and says more.
    limit = options.timeout if client.is_in_program else options.init_timeout + 30
    try:
        with sparing_new_descriptors(), progress.starting_group(config.size):
            with client.step("store"):
                store = _connect(config, plan, timedelta(seconds=limit))
                unusable_reason = _agree(store, config, backend, gpu)
            if unusable_reason and (
                "backend" in options.typed or config.tool
            ):  # else the program may ask for another backend
                raise LaunchError(unusable_reason)
            with client.step("group"), quietly(backend):
                store.set_timeout(timedelta(seconds=options.timeout))
                create(backend, store, unusable_reason)
                _wait_until_all_connected(store, config.rank, config.size)
    except LaunchError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        fix = f"check that nodes reach each other (rank 0 is at {plan.store_host}), or name another --interface"
        if client.is_in_program and not config.watched:
            fix += "; if some rank does not use the group, pass --dist-init"
        raise LaunchError(f"the {backend} group did not start: {reason}", fix) from error


@contextmanager
def quietly(backend: str) -> Iterator[None]:
    """Hides the line with which an older gloo announces each new group. Standard output belongs to the program."""
    with ExitStack() as undo:
        if "gloo" in backend and sys.__stdout__ and sys.modules["torch"].__version__.startswith(_ANNOUNCING_TORCH):
            console = undo.enter_context(open(os.dup(1), "wb"))
            undo.callback(os.dup2, console.fileno(), 1)
            os.dup2(undo.enter_context(open(os.devnull, "wb")).fileno(), 1)
        yield


def default_backend(gpu_kind: str | None) -> str:
    if os.environ.keys() & {"SMDATAPARALLEL_USE_SINGLENODE", "SMDATAPARALLEL_USE_HOMOGENEOUS"}:
        return "smddp"
    return {"cuda": "nccl", "xpu": "xccl"}[gpu_kind] if gpu_kind else "gloo"


def _connect(config: BootConfig, plan: Plan, timeout: timedelta) -> Any:
    """This attempt's store. Rank 0 serves it, on a listener that its task has opened before the attempt began."""
    if config.options.independent:
        return sys.modules["torch.distributed"].HashStore()
    if config.rank:
        store_probe.wait_until_served(plan.store_host, plan.store_port, timeout.total_seconds())
    store = tcp_store(
        plan.store_host,
        plan.store_port,
        is_master=config.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=config.fds.store,
    )
    _stores.append(store)
    return store


def tcp_store(*args: Any, **kwargs: Any) -> Any:
    """A TCPStore, on libuv where torch has that."""
    import torch.distributed as dist

    try:
        return dist.TCPStore(*args, **kwargs, use_libuv=os.environ.get("USE_LIBUV", "1") == "1")
    except RuntimeError as error:
        if _NO_LIBUV not in str(error):
            raise
        return dist.TCPStore(*args, **kwargs, use_libuv=False)


def init_for_program(init: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Makes the program's own call. Its store too does without libuv where torch lacks that."""
    try:
        return init(**call)
    except RuntimeError as error:
        if _NO_LIBUV not in str(error) or "USE_LIBUV" in os.environ:
            raise
    os.environ["USE_LIBUV"] = "0"
    torch_compat.reset_group_count()
    return init(**call)


def _agree(store: Any, config: BootConfig, backend: str, gpu: Any) -> str:
    """Wait for all ranks, and compare their backends and GPUs. Returns why the group is unusable, if it is."""
    import torch

    me = f"rank {config.rank} on {config.node}"
    try:
        _claim_backend(store, backend, me)
        if gpu and gpu.type == "cuda" and "nccl" in backend and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            claim_gpu(store, str(torch.cuda.get_device_properties(gpu).uuid), config.node, me)
    except LaunchError as error:
        store.set("trampoline/unusable_reason", str(error))
    if store.add("trampoline/arrived", 1) == config.size:
        store.set("trampoline/agreed", store.compare_set("trampoline/unusable_reason", "", ""))
    return str(store.get("trampoline/agreed").decode())


def _claim_backend(store: Any, backend: str, me: str) -> None:
    """Raises if another rank would use another backend."""
    theirs, _, who = store.compare_set("trampoline/backend", "", f"{backend} {me}").decode().partition(" ")
    if theirs != backend:
        cause = f"{me} would use {backend}, but {who} would use {theirs}: they do not see the same kind of device."
        raise LaunchError(cause, "give every rank a GPU, or pass --backend gloo")


def claim_gpu(store: Any, uuid: str, node: str, me: str) -> None:
    """Raises if another rank has this GPU. Under cgroups every mask reads "0", so only the UUID tells GPUs apart."""
    owner = store.compare_set(f"trampoline/gpu/{node}/{uuid}", "", me).decode()
    if owner != me:
        cause = f"{me} has the same GPU as {owner} (GPU-{uuid}), which NCCL refuses."
        raise LaunchError(cause, "start one rank for each GPU, or pass --backend gloo")


def _wait_until_all_connected(store: Any, rank: int, size: int) -> None:
    """A barrier in the store, since a rank that ended now would break a peer's connecting. Rank 0 leaves it last."""
    if store.add("trampoline/connected", 1) == size:
        store.set("trampoline/all_connected", "")
    store.wait(["trampoline/all_connected"])
    if rank:
        store.set(f"trampoline/done/{rank}", "")
    elif size > 1:
        store.wait([f"trampoline/done/{other}" for other in range(1, size)])
