"""An optimizer hook that counts training steps, and `CUDAGraph.replay`, whose collectives torch does not count."""

import functools
import os
import sys
from dataclasses import dataclass
from typing import Any


@dataclass
class Seen:
    steps: int = 0
    graph_replays: int = 0


seen = Seen()


def count_steps() -> None:
    torch = sys.modules["torch"]

    def count(*_: Any) -> None:
        if not torch.compiler.is_compiling():  # Dynamo would compile the step anew for each count
            seen.steps += 1

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)


def count_graph_replays() -> None:
    graph = sys.modules["torch.cuda.graphs"].CUDAGraph
    real = graph.replay

    @functools.wraps(real)
    def replay(self: Any) -> Any:
        seen.graph_replays += 1
        return real(self)

    graph.replay = replay


def enable_flight_recorder() -> None:
    """Switches the recorder on in torch 2.8, with the size of later releases. Call it before any group exists."""
    if sys.modules["torch.version"].__version__.startswith("2.8."):
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
