"""Running `check` or `bench` in the program's place."""

import os

from ...plan.plan import Handover, Plan
from ..group import default_backend, quietly, select_gpu
from ..imports import import_torch
from ..mpi import Mpi


def run_tool(handover: Handover, plan: Plan, mpi: Mpi) -> None:
    assert handover.tool
    torch = import_torch(f"trampoline {handover.tool['name']}")
    gpu = select_gpu(torch, plan.gpu_slot)
    if not torch.distributed.is_initialized():  # --no-dist-init: do as such a program would
        backend = handover.options.backend or default_backend(gpu)
        with quietly(backend):
            torch.distributed.init_process_group(backend)
    on_gpu = gpu is not None and torch.distributed.get_backend() != "gloo"
    device = gpu if on_gpu else torch.device("cpu")
    console = handover.fds.get("stdout", 1)  # results stay there under --log-dir

    def show(line: str) -> None:
        if handover.rank == 0:
            os.write(console, f"{line}\n".encode())

    if handover.tool["name"] == "check":
        from .check import check

        check(handover, plan, mpi, gpu, device, show)
    else:
        from .bench import Settings, bench

        bench(Settings(**handover.tool), gpu or device, handover.node, show)
