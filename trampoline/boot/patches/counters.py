"""An optimizer hook that counts training steps, and `CUDAGraph.replay`, whose collectives torch does not count."""

import functools
import os
import sys
from typing import Any

from ..monitor.time_meter import Stage, meter, seen
from ..stdlib import time
from .import_hooks import after_import


def install() -> None:
    """Call it before any group exists."""
    after_import("torch.distributed", _enable_flight_recorder)
    after_import("torch.optim.optimizer", _count_steps)
    after_import("torch.cuda.graphs", _count_graph_replays)


def _count_steps() -> None:
    """Several optimizers that each step once, as a GAN's or one inside another do, make one step."""
    torch = sys.modules["torch"]
    have_stepped: set[int] = set()

    def count(optimizer: object, *_: Any) -> None:
        if torch.compiler.is_compiling():  # Dynamo would compile the step anew for each count
            return
        if id(optimizer) in have_stepped or not have_stepped:
            have_stepped.clear()
            seen.steps += 1
            seen.step_times.append(time.monotonic())
            meter.reach(Stage.STEP)
        have_stepped.add(id(optimizer))

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)


def _count_graph_replays() -> None:
    graph = sys.modules["torch.cuda.graphs"].CUDAGraph
    real = graph.replay

    @functools.wraps(real)
    def replay(self: Any) -> Any:
        seen.graph_replays += 1
        return real(self)

    graph.replay = replay


def _enable_flight_recorder() -> None:
    """Switches the recorder on in torch 2.8, with the size of later releases. NCCL's is the user's to set."""
    has_nccl = sys.modules["torch.distributed"].is_available() and sys.modules["torch.distributed"].is_nccl_available()
    if sys.modules["torch.version"].__version__.startswith("2.8.") and not has_nccl:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
