"""Running `check` or `bench` in the program's place."""

import os

from ..boot.groups.wrappers import default_backend, quietly
from ..boot.patches.torch_import import import_torch
from ..boot.process.gpu import own_device
from ..boot.start import tool_context


def main() -> None:
    """The program of each rank. Rank 0 prints the results."""
    (context,) = tool_context
    config, plan, mpi, console = context.config, context.plan, context.mpi, context.console
    assert config.tool
    torch = import_torch(f"trampoline {config.tool.name}")
    gpu = own_device(torch, plan.gpu_slot)
    if gpu:
        torch.accelerator.set_device_index(gpu.index)
    if not torch.distributed.is_initialized():  # --no-dist-init: do as such a program would
        backend = config.options.backend or default_backend(gpu and gpu.type)
        with quietly(backend):
            torch.distributed.init_process_group(backend)
    on_gpu = gpu is not None and torch.distributed.get_backend() != "gloo"
    device = gpu if on_gpu else torch.device("cpu")

    def show(line: str) -> None:
        if config.rank == 0:
            os.write(console, f"{line}\n".encode())

    if config.tool.name == "check":
        from .check import check

        check(config, plan, mpi, gpu, device, show)
    else:
        from .bench import bench

        bench(config.tool, gpu or device, config.node, show)
