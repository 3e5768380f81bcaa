"""A send or a receive over MPI. These overtake collectives, as in torch's own backends."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .mpi_tensors import Collectives
from .work import Runner


class Transfer(dist.Work):
    """`post` takes the staged tensor and returns MPI's request, or None to be asked again later."""

    def __init__(
        self, ops: Collectives, runner: Runner, post: Callable[[Tensor], Any], tensor: Tensor, receiving: bool
    ) -> None:
        super().__init__()
        self._ops, self._runner, self._post = ops, runner, post
        self._output = tensor if receiving else None
        self._staged: Tensor | None = ops.stage(tensor)
        self._request = post(self._staged)
        self._status = ops.mpi.Status()

    def is_completed(self) -> bool:
        if self._staged is not None:
            self._request = self._request or self._post(self._staged)
            if self._request and self._request.Test(self._status):
                self._deliver()
        return self._staged is None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._runner.timed(self._wait, timeout)
        return True

    def _source_rank(self) -> int:
        return int(self._status.source)

    def _wait(self, timeout: timedelta | None) -> None:
        start = time.monotonic()
        while not self.is_completed():
            if timeout and time.monotonic() - start > timeout.total_seconds():
                raise RuntimeError(f"the transfer did not complete within {timeout}")
            if self._request and not timeout:
                self._request.Wait(self._status)
                self._deliver()

    def _deliver(self) -> None:
        if self._output is not None:
            self._ops.unstage(self._output, self._staged)
        self._output = self._staged = None
