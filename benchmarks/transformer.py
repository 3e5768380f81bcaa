"""The training step that several benchmarks time."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def transformer(width: int = 256, layers: int = 4) -> nn.Sequential:
    """3.2 million parameters by default."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(layers)))


def stepper(model: Any, width: int = 256) -> Callable[[], None]:
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.001), torch.randn(4, 32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def milliseconds(step: Callable[[], None], steps: int) -> float:
    step()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps * 1e3
