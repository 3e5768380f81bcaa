"""Running blocking MPI calls in order: at once, or on a thread while the caller goes on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import LaunchError


class Pending(dist.Work):
    """A collective that has been queued."""

    def __init__(self, result: list[Any]) -> None:
        super().__init__()
        self._result = result
        self._future = torch.futures.Future()
        self._done = threading.Event()
        self._error: Exception | None = None

    def finish(self, error: Exception | None = None) -> None:
        self._error = error
        self._done.set()
        if error:
            self._future.set_exception(error)
        else:
            self._future.set_result(self._result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not (self._done.is_set() or self._done.wait(timeout.total_seconds() if timeout else None)):
            raise RuntimeError(f"the collective did not complete within {timeout}")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def result(self) -> list[Any]:
        return self._result

    def get_future(self) -> Any:
        return self._future


class Runner:
    """A blocking MPI call has no timeout and cannot be left, so a watchdog ends the rank, as NCCL's does."""

    def __init__(self, timeout: timedelta, threads_allowed: bool, abort: Callable[[LaunchError], object]) -> None:
        self.completed = 0
        self._timeout, self._threads_allowed, self._abort = timeout.total_seconds(), threads_allowed, abort
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._queued = self._served = 0
        self._calls: set[object] = set()  # a token for each call in progress
        self._worker: threading.Thread | None = None
        self._closed = threading.Event()
        self._finished = Pending([])  # a blocking call's caller only waits, so one answer serves all
        self._finished.finish()
        threading.Thread(target=self._guard, name="trampoline-mpi-watchdog", daemon=True).start()

    def run(self, asynchronous: bool, result: list[Any], call: Callable[..., object], *args: Any) -> Pending:
        if not asynchronous and self._queued == self._served:
            self.timed(call, *args)
            return self._finished
        work = Pending(result)
        # A future's callback runs on the worker, and may wait for a collective of its own.
        if not self._threads_allowed or threading.current_thread() is self._worker:
            self.timed(call, *args)
            work.finish()
            return work
        if not self._worker:
            self._worker = threading.Thread(target=self._serve, name="trampoline-mpi", daemon=True)
            self._worker.start()
        self._queued += 1
        self._queue.put((work, call, args))
        return work

    def timed(self, call: Callable[..., object], *args: Any) -> None:
        token = object()
        self._calls.add(token)
        try:
            call(*args)
        finally:
            self._calls.remove(token)
        self.completed += 1

    def close(self) -> None:
        if self._worker:
            self._queue.put(None)
            self._worker.join()
        self._closed.set()

    def _serve(self) -> None:
        while item := self._queue.get():
            self._complete(*item)
            del item  # its tensors must not live until the next collective
            self._served += 1

    def _complete(self, work: Pending, call: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            self.timed(call, *args)
        except Exception as error:
            work.finish(error)
        else:
            work.finish()

    def _guard(self) -> None:
        """Steps are counted, so that time in a suspended job is not."""
        step = min(5.0, self._timeout / 4)
        ages: dict[object, float] = {}
        while not self._closed.wait(step):
            ages = {token: ages.get(token, -step) + step for token in list(self._calls)}
            if any(age >= self._timeout for age in ages.values()):
                cause = f"an MPI collective did not complete within {self._timeout:g} s."
                self._abort(LaunchError(cause, "find the late rank with --stall-timeout, or raise --timeout"))
