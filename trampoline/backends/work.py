"""Running a group's collectives in order: at once, or on a thread while the caller goes on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from ..errors import LaunchError
from ..torch_compat import hide_from_dynamo
from .agreement import Agreement

ONE_AT_A_TIME = threading.RLock()  # for all MPI calls, below MPI_THREAD_MULTIPLE


class Pending(dist.Work):
    """A collective that has been queued."""

    def __init__(self, result: list[Any]) -> None:
        super().__init__()
        self._result = result
        self._finished = torch.futures.Future()
        # C++, such as DDP's reducer, would take the value of `set_exception` for tensors. An error in `then` is real.
        self._future = self._finished.then(lambda finished: finished.value())
        self._done = threading.Event()
        self._error: Exception | None = None
        self._profiled: Any = None

    def profile(self, name: str) -> None:
        self._profiled = torch.futures.Future()
        with profiler.record_function(name) as event:
            event._call_end_callbacks_on_future(self._profiled)

    def finish(self, error: Exception | None = None) -> None:
        # The event ends before the caller wakes: once the profiler has stopped, that would write to freed memory.
        if self._profiled is not None and profiler._is_profiler_enabled:
            self._profiled.set_result(None)
        self._error = error
        self._done.set()
        if error:
            self._finished.set_exception(error)
        else:
            self._finished.set_result(self._result)

    @hide_from_dynamo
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

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Any]:
        return self._result

    @hide_from_dynamo
    def get_future(self) -> Any:
        return self._future


class Runner:
    """Runs one group's collectives in order. `entered` and `completed` count them, and `last` names the latest."""

    def __init__(
        self, backend: str, module: Any, comm: Any, timeout: timedelta, abort: Callable[[LaunchError], object]
    ) -> None:
        self.timeout, self.entered, self.completed, self.last = timeout.total_seconds(), 0, 0, ""
        self.agreement = Agreement(module, comm, self._current_timeout)
        self._backend, self._abort = backend, abort
        self._threads_allowed = module.Query_thread() == module.THREAD_MULTIPLE
        self.turn = threading.RLock() if self._threads_allowed else ONE_AT_A_TIME
        self.opts: Any = None  # of the collective in progress
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.queued: set[Pending] = set()
        self._starting = threading.Lock()
        self._worker: threading.Thread | None = None
        self._worker_has_item = False
        self._closed = threading.Event()
        self.finished = Pending([])  # a blocking call's caller only waits, so one answer serves all
        self.finished.finish()
        self._watchdog = threading.Thread(target=self._watch, name="trampoline-mpi-watchdog", daemon=True)
        self._watchdog.start()

    def run(self, name: str, opts: Any, result: list[Any], call: Callable[..., object], *args: Any) -> Pending:
        """Runs a blocking call now, and queues any other. `result` is what its future will hold."""
        self.entered += 1
        self.last = name
        if not (opts.asyncOp or self.queued or profiler._is_profiler_enabled):
            self._call(opts, call, args)
            return self.finished
        work = Pending(result)
        if profiler._is_profiler_enabled:
            work.profile(f"{self._backend}:{name}")
        # A future's callback runs on the worker, and may wait for a collective of its own.
        if not self._threads_allowed or threading.current_thread() is self._worker:
            self._complete(work, opts, call, args)
            return work
        with self._starting:
            if not self._worker:
                self._worker = threading.Thread(
                    target=self._serve, args=[_device()], name="trampoline-mpi", daemon=True
                )
                self._worker.start()
        self.queued.add(work)
        self._queue.put((work, opts, call, args))
        return work

    @property
    def is_finishing(self) -> bool:
        """Whether the worker is busy with something other than a collective, which may wait for a peer."""
        return self._worker_has_item and self.opts is None

    def close(self) -> None:
        if self._worker:
            self._queue.put(None)
            self._worker.join()
        self._closed.set()
        self._watchdog.join()  # a thread that frees torch's objects while Python shuts down aborts the process

    def _call(self, opts: Any, call: Callable[..., object], args: tuple[Any, ...]) -> None:
        with self.turn:
            agreement = self.agreement
            self.opts, agreement.is_due = opts, True
            try:
                call(*args)
            except Exception as error:
                if agreement.is_due:
                    agreement.refuse(error)
                raise
            finally:
                self.opts = None
                self.completed += 1

    def _current_timeout(self) -> float:
        own = self.opts.timeout.total_seconds() if self.opts else 0
        return own if own > 0 else self.timeout

    def _serve(self, device: Any) -> None:
        if device:
            torch.get_device_module(device).set_device(device)  # a new thread starts on device 0
        while item := self._queue.get():
            self._worker_has_item = True
            self._complete(*item)
            self.queued.remove(item[0])
            del item  # its tensors must not live until the next collective
            self._worker_has_item = False

    def _complete(self, work: Pending, opts: Any, call: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            self._call(opts, call, args)
        except Exception as error:
            work.finish(error)
        else:
            work.finish()

    def _watch(self) -> None:
        """Ends the rank if a peer stops while the data moves, as NCCL would. That MPI call cannot be left."""
        step, seen, stuck_for = min(5.0, self.timeout / 4), -1, 0.0
        while not self._closed.wait(step):  # steps are counted, so that time in a suspended job is not
            is_moving = self.opts and not (self.agreement.is_due or self.agreement.broken)
            stuck_for = stuck_for + step if is_moving and seen == self.completed else 0
            seen = self.completed
            if stuck_for > self.timeout:
                cause = f"an MPI collective did not complete within {self.timeout:g} s."
                self._abort(
                    LaunchError(cause, "see which rank has stopped with `trampoline status`, or raise --timeout")
                )


def _device() -> Any:
    for kind in ("cuda", "xpu"):
        if (module := getattr(torch, kind)).is_initialized():
            return torch.device(kind, module.current_device())
    return None
