"""`init_process_group`, `new_group` and others: the program may replace the wrapper's group, or name its backends."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ...backends.registry import BackendRegistry
from ...errors import LaunchError
from ...options import Options
from .. import group, torch_compat
from ..client import SupervisorClient
from ..mpi import Mpi

_ON_A_GPU = ("nccl", "xccl")


class DistPatches:
    def __init__(
        self, options: Options, client: SupervisorClient, mpi: Mpi, abort: Callable[[LaunchError], object]
    ) -> None:
        self._options, self._client = options, client
        self._registry = BackendRegistry(options, mpi, abort)
        self._dist: Any = None
        self._real: dict[str, Any] = {}
        self._ours: Any = None  # the wrapper's group, until the program replaces it
        self._overruled: str | None = None  # the program's backend, where --backend won
        self._unusable_reason = ""  # why the wrapper's group cannot work

    def install(self) -> None:
        dist = self._dist = sys.modules["torch.distributed"]
        if not dist.is_available():
            return
        self._handle("init_process_group", self._init)
        self._handle("new_group", self._new_group)
        self._handle("get_backend", self._backend)
        if self._options.round_robin > 1:
            self._handle("batch_isend_irecv", self._batch)
        os.register_at_fork(after_in_child=self._forked)

    def prepare(self, backend: str) -> None:
        self._registry.for_default_group(backend)

    def make_default(self, backend: str, store: Any, rank: int, size: int, unusable_reason: str) -> None:
        """Given an `unusable_reason`, any use of the group raises it."""
        self._unusable_reason = unusable_reason
        hook = sys.excepthook  # torch's would put "[rank0]:" before each line of a traceback
        timeout = timedelta(seconds=self._options.timeout)
        name = (
            self._registry.unusable(backend, unusable_reason)
            if unusable_reason
            else self._registry.for_default_group(backend)
        )
        self._real["init_process_group"](name, store=store, rank=rank, world_size=size, timeout=timeout)
        sys.excepthook = hook
        self._ours = self._dist.group.WORLD
        if backend in _ON_A_GPU:
            self._handle("barrier", self._barrier)

    def _handle(self, name: str, handler: Callable[[dict[str, Any]], Any]) -> None:
        real = self._real[name] = getattr(self._dist, name)
        stand_in = _by_keyword(real, handler)
        for title, module in list(sys.modules.items()):
            if title.startswith("torch.distributed") and getattr(module, "__dict__", {}).get(name) is real:
                vars(module)[name] = stand_in

    def _is_still_ours(self) -> bool:
        return self._ours is not None and self._ours is self._dist.group.WORLD

    def _init(self, call: dict[str, Any]) -> Any:
        asked = str(call.get("backend") or "").lower()
        backend = self._options.backend or asked
        if asked and asked != backend:
            self._client.log_once(f"the program asks for the backend {asked}, and gets {backend} (--backend).")
            self._overruled = asked
            call.pop("pg_options", None)
        if self._options.round_robin > 1 and not backend:
            import torch

            backend = group.default_backend(torch.accelerator.current_accelerator(check_available=True))
        call["backend"] = self._registry.for_default_group(backend) or None
        if "mpi" in (asked, backend) and call.get("store") is None and call.get("world_size", 1) < 1:
            call.update(rank=-1, world_size=-1)  # torch's own mpi ignores both, so programs pass zeros
        if self._is_still_ours():
            if (
                self._unusable_reason
                and backend in ("", "nccl")
                and call.get("world_size", -1) in (-1, self._ours.size())
            ):
                raise LaunchError(self._unusable_reason)
            if self._dist.get_backend() == "smddp" and backend in ("", "smddp"):
                return None  # it cannot be started a second time
            self._ours = None
            self._dist.destroy_process_group()
        return self._real["init_process_group"](**self._adjusted(call))

    def _new_group(self, call: dict[str, Any]) -> Any:
        if asked := str(call.get("backend") or "").lower():
            if asked == self._overruled:
                call.update(backend=None, pg_options=None)
            else:
                call["backend"] = self._registry.resolve(asked)
        return self._real["new_group"](**self._adjusted(call))

    def _backend(self, call: dict[str, Any]) -> Any:
        return self._registry.public(self._real["get_backend"](**call))

    def _barrier(self, call: dict[str, Any]) -> Any:
        """torch would guess the device from the global rank, which is wrong on uneven and cyclic layouts.

        Binding the group to a device would connect it at once, and forbid the program any other device.
        """
        import threading

        import torch

        on = call.get("group")
        if (
            call.get("device_ids") is None
            and self._is_still_ours()
            and threading.current_thread() is threading.main_thread()  # on others, device 0 is current
            and on != self._dist.GroupMember.NON_GROUP_MEMBER
            and self._dist.get_backend(on) in _ON_A_GPU
        ):
            call["device_ids"] = [torch.accelerator.current_device_index()]
        return self._real["barrier"](**call)

    def _batch(self, call: dict[str, Any]) -> Any:
        from ...backends.round_robin import on_first_member

        return self._real["batch_isend_irecv"](list(map(on_first_member, call["p2p_op_list"])))

    def _adjusted(self, call: dict[str, Any]) -> dict[str, Any]:
        if call.get("timeout") is None and self._options.timeout != Options.timeout:
            call["timeout"] = timedelta(seconds=self._options.timeout)
        if call.get("backend") != self._registry.public(call.get("backend")):
            call.pop("device_id", None)  # torch binds only its own groups to a device
        return call

    def _forked(self) -> None:
        """A child forgets the wrapper's group. A loader worker keeps it: datasets shard by `get_rank()`."""
        if not self._is_still_ours():
            return
        torch_compat.leak_groups(*group.stores)
        frame: Any = sys._getframe()
        while frame:
            if frame.f_globals.get("__name__", "").startswith(("torch.utils.data.", "torchdata.")):
                break
            frame = frame.f_back
        self._ours = None
        if not frame:
            torch_compat.forget_groups()


def _by_keyword(real: Callable[..., Any], handler: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """A stand-in for `real`, which gives `handler` all arguments by name."""
    signature = inspect.signature(real)

    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return handler(dict(signature.bind(*args, **kwargs).arguments))

    return stand_in
