"""The rank's GPU and the wrapper's process group."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..errors import Problem
from ..plan.plan import Handover, Plan
from .link import Link

if TYPE_CHECKING:
    from .backends.requests import Requests

_stores: list[Any] = []  # rank 0's serves the others also after the program has replaced the group


def start(handover: Handover, plan: Plan, link: Link, requests: "Requests") -> None:
    import torch

    options, rank, size = handover.options, handover.rank, handover.size
    gpu = select_gpu(torch, plan.gpu_slot)
    backend = options.backend or default_backend(gpu)
    requests.prepare(backend)
    link.phase("store")
    try:
        store = _connect(handover, plan)
        objection = _agree(store, handover, backend, gpu)
        if objection and (options.backend or handover.tool):  # else the program may yet ask for another backend
            raise Problem(objection)
        link.phase("group")
        store.set_timeout(timedelta(seconds=options.timeout))
        with quietly(backend):
            requests.make_default(backend, store, rank, size, objection)
        if backend == "gloo" and not objection:
            torch.distributed.barrier()  # a rank that closed its sockets now would break a peer's connecting
        _wait_at_rank_0(store, rank, size)
    except Problem:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        fix = f"check that nodes reach each other (rank 0 is at {plan.store_host}), or name another --interface"
        raise Problem(f"the {backend} group did not start: {reason}", fix) from error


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


def abandon() -> None:
    """Keep the groups from ever being destroyed: that would wait for peers, or for threads that a fork lost."""
    if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(c10d._world.pg_map), *_stores]))


def _connect(handover: Handover, plan: Plan) -> Any:
    """The wrapper opened rank 0's listener before the roll call, so no rank has to retry and back off."""
    import torch.distributed as dist

    store = dist.TCPStore(
        plan.store_host,
        plan.store_port,
        is_master=handover.rank == 0,
        timeout=timedelta(seconds=handover.options.init_timeout + 30),  # the hub speaks first, and says more
        wait_for_workers=False,
        master_listen_fd=handover.fds.get("store"),
    )
    _stores.append(store)
    return store


def _agree(store: Any, handover: Handover, backend: str, gpu: Any) -> str:
    """Meet, so that --timeout does not have to cover a slow import. Returns why the group could not work, if so."""
    import torch

    me = f"rank {handover.rank} on {handover.node}"
    try:
        _claim_backend(store, backend, me)
        if gpu and gpu.type == "cuda" and "nccl" in backend and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            claim_gpu(store, str(torch.cuda.get_device_properties(gpu).uuid), handover.node, me)
    except Problem as problem:
        store.set("trampoline/objection", str(problem))
    if store.add("trampoline/arrived", 1) == handover.size:
        store.set("trampoline/verdict", store.compare_set("trampoline/objection", "", ""))
    return str(store.get("trampoline/verdict").decode())


def _claim_backend(store: Any, backend: str, me: str) -> None:
    theirs, _, who = store.compare_set("trampoline/backend", "", f"{backend} {me}").decode().partition(" ")
    if theirs != backend:
        cause = f"{me} would use {backend}, but {who} would use {theirs}: they do not see the same kind of device."
        raise Problem(cause, "give every rank a GPU, or pass --backend gloo")


def claim_gpu(store: Any, uuid: str, node: str, me: str) -> None:
    """Under cgroups every mask reads "0", so only the UUID tells two GPUs apart."""
    owner = store.compare_set(f"trampoline/gpu/{node}/{uuid}", "", me).decode()
    if owner != me:
        cause = f"{me} has the same GPU as {owner} (GPU-{uuid}), which NCCL refuses."
        raise Problem(cause, "start one rank for each GPU, or pass --backend gloo or --no-dist-init")


def _wait_at_rank_0(store: Any, rank: int, size: int) -> None:
    """A short program on rank 0 would take the store away from ranks that still read it."""
    if rank:
        store.set(f"trampoline/done/{rank}", "")
    elif size > 1:
        store.wait([f"trampoline/done/{other}" for other in range(1, size)])
