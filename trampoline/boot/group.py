"""The rank's GPU and the wrapper's process group."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..errors import LaunchError
from ..ipc.messages import BootConfig, Plan
from .client import SupervisorClient

if TYPE_CHECKING:
    from .patches.dist import DistPatches

stores: list[Any] = []  # rank 0's serves the others also after the program has replaced the group


def start(config: BootConfig, plan: Plan, client: SupervisorClient, patches: "DistPatches") -> None:
    import torch

    options, rank, size = config.options, config.rank, config.size
    gpu = select_gpu(torch, plan.gpu_slot)
    backend = options.backend or default_backend(gpu)
    patches.prepare(backend)
    client.phase("store")
    try:
        store = _connect(config, plan)
        unusable_reason = _agree(store, config, backend, gpu)
        if unusable_reason and (options.backend or config.tool):  # else the program may yet ask for another backend
            raise LaunchError(unusable_reason)
        client.phase("group")
        store.set_timeout(timedelta(seconds=options.timeout))
        with quietly(backend):
            patches.make_default(backend, store, rank, size, unusable_reason)
        if backend == "gloo" and not unusable_reason:
            torch.distributed.barrier()  # a rank that closed its sockets now would break a peer's connecting
        _wait_at_rank_0(store, rank, size)
    except LaunchError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        fix = f"check that nodes reach each other (rank 0 is at {plan.store_host}), or name another --interface"
        raise LaunchError(f"the {backend} group did not start: {reason}", fix) from error


@contextmanager
def quietly(backend: str) -> Iterator[None]:
    """The gloo of torch 2.8 announces each new group on standard output, which belongs to the program."""
    with ExitStack() as undo:
        if "gloo" in backend and sys.__stdout__:
            console = undo.enter_context(open(os.dup(1), "wb"))
            undo.callback(os.dup2, console.fileno(), 1)
            os.dup2(undo.enter_context(open(os.devnull, "wb")).fileno(), 1)
        yield


def select_gpu(torch: Any, slot: int) -> Any:
    """Make this rank's GPU the current one, and return it. None on a node without any."""
    for kind in ("cuda", "xpu"):
        module = getattr(torch, kind)
        if module.is_available() and (count := module.device_count()):
            module.set_device(slot % count)
            return torch.device(kind, slot % count)
    return None


def default_backend(gpu: Any) -> str:
    if os.environ.keys() & {"SMDATAPARALLEL_USE_SINGLENODE", "SMDATAPARALLEL_USE_HOMOGENEOUS"}:
        return "smddp"
    return {"cuda": "nccl", "xpu": "xccl"}[gpu.type] if gpu else "gloo"


def destroy() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def _connect(config: BootConfig, plan: Plan) -> Any:
    """The wrapper opened rank 0's listener before the rendezvous, so no rank has to retry and back off."""
    import torch.distributed as dist

    store = tcp_store(
        plan.store_host,
        plan.store_port,
        is_master=config.rank == 0,
        timeout=timedelta(seconds=config.options.init_timeout + 30),  # the coordinator times out first, and says more
        wait_for_workers=False,
        master_listen_fd=config.fds.store,
    )
    stores.append(store)
    # The listener is the same for all attempts, so a dead rank's last words may still be in its queue.
    return dist.PrefixStore(f"attempt-{config.attempt}", store) if config.attempt else store


def tcp_store(*args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    try:
        return dist.TCPStore(*args, **kwargs, use_libuv=os.environ.get("USE_LIBUV", "1") == "1")
    except RuntimeError as error:
        if "without libuv" not in str(error):  # torch has no way to ask; Debian's is built so
            raise
        return dist.TCPStore(*args, **kwargs, use_libuv=False)


def _agree(store: Any, config: BootConfig, backend: str, gpu: Any) -> str:
    """Wait for all ranks, so that --timeout need not cover a slow import. Returns why the group is unusable."""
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
    theirs, _, who = store.compare_set("trampoline/backend", "", f"{backend} {me}").decode().partition(" ")
    if theirs != backend:
        cause = f"{me} would use {backend}, but {who} would use {theirs}: they do not see the same kind of device."
        raise LaunchError(cause, "give every rank a GPU, or pass --backend gloo")


def claim_gpu(store: Any, uuid: str, node: str, me: str) -> None:
    """Under cgroups every mask reads "0", so only the UUID tells two GPUs apart."""
    owner = store.compare_set(f"trampoline/gpu/{node}/{uuid}", "", me).decode()
    if owner != me:
        cause = f"{me} has the same GPU as {owner} (GPU-{uuid}), which NCCL refuses."
        raise LaunchError(cause, "start one rank for each GPU, or pass --backend gloo or --no-dist-init")


def _wait_at_rank_0(store: Any, rank: int, size: int) -> None:
    """A short program on rank 0 would take the store away from ranks that still read it."""
    if rank:
        store.set(f"trampoline/done/{rank}", "")
    elif size > 1:
        store.wait([f"trampoline/done/{other}" for other in range(1, size)])
