"""An optimizer hook that counts training steps, and `CUDAGraph.replay`, whose collectives torch does not count."""

import functools
import os
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..stdlib import time
from ..time_meter import Stage, meter

_RECENT_STEPS = 20


@dataclass
class Seen:
    steps: int = 0
    step_times: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS + 1))
    batches: int = 0
    graph_replays: int = 0


seen = Seen()


def count_steps() -> None:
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
