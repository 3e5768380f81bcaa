"""`iter` of a DataLoader and `next` of its iterator: batches are counted, and the main thread's wait is timed."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ... import torch_compat
from .. import native
from ..monitor.time_meter import Stage, meter, seen
from ..stdlib import _thread, time
from .import_hooks import after_import

_GPU_INTERVAL = 0.02  # seconds from one call in which the GPU is watched to the next, at the least


def install() -> None:
    """Call it in the main thread."""
    after_import("torch.utils.data.dataloader", functools.partial(_time_batches, _thread.get_ident()))


def _time_batches(main_thread: int) -> None:
    loader, iterator = sys.modules["torch.utils.data.dataloader"].DataLoader, torch_compat.loader_iterator()
    clock = _LoaderClock(main_thread)
    loader.__iter__ = _timed(loader.__iter__, clock, gives_batch=False)
    iterator.__next__ = _timed(iterator.__next__, clock, gives_batch=True)


def _timed(real: Callable[[Any], Any], clock: "_LoaderClock", gives_batch: bool) -> Callable[[Any], Any]:
    @functools.wraps(real)
    def call(self: Any) -> Any:
        is_timed = clock.start()
        try:
            result = real(self)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        finally:
            if is_timed:
                clock.stop()
        if gives_batch:
            seen.batches += 1
            meter.reach(Stage.BATCH)
        return result

    torch_compat.run_eagerly(call)
    return call


class _LoaderClock:
    """Times one call at a time. On a GPU the host runs ahead, so its wait costs nothing while the GPU still has work.

    Two CUDA events around the call tell how long the GPU had none. Nothing ever waits for them.
    """

    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._events: dict[int, tuple[Any, Any]] = {}  # by device
        self._open: tuple[Any, Any] | None = None  # the stream and the second event, during a call
        self._unread: tuple[int, float, float] | None = None  # the device, start and length of a call that is over
        self._watched_at = 0.0

    def start(self) -> bool:
        """Returns whether the call counts. One in another thread holds up no step, and one may be inside another."""
        if meter.in_loader_since or _thread.get_ident() != self._main_thread:
            return False
        now = time.monotonic()
        if now >= self._watched_at + _GPU_INTERVAL:
            self._watched_at = now
            with suppress(Exception):  # an error of the GPU's is for the program's own next call to raise
                self._record_start()
        meter.in_loader_since = time.monotonic()
        return True

    def stop(self) -> None:
        began, meter.in_loader_since = meter.in_loader_since or 0, None
        seconds = time.monotonic() - began
        meter.add_loader_call(seconds)
        if self._open:
            (stream, end), self._open = self._open, None
            with suppress(Exception):
                end.record(stream)
                self._unread = (stream.device_index, began, seconds)

    def _record_start(self) -> None:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized():
            return
        device = cuda.current_device()
        if not torch_compat.has_context(device) or cuda.is_current_stream_capturing() or not self._read_last():
            return
        if device not in self._events:
            self._events[device] = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            native.leak(self._events[device])  # a forked child cannot destroy them
        start, end = self._events[device]
        stream = cuda.default_stream(device)
        start.record(stream)
        self._open = stream, end

    def _read_last(self) -> bool:
        """Takes the result of the last watched call. Returns False if the GPU has not come that far yet."""
        if self._unread:
            device, began, seconds = self._unread
            start, end = self._events[device]
            if not end.query():
                return False
            self._unread = None
            meter.add_gpu_idle(began, seconds, start.elapsed_time(end) / 1000)
        return True
