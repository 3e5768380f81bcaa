"""`init_process_group`, `new_group` and others: the program may replace the wrapper's group, or name its backends."""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ...backends.registry import BackendRegistry
from ...errors import LaunchError
from ...ipc.messages import BootConfig, Initialized, Initializing
from ...options import Options
from ...rendezvous import network
from .. import group, group_threads, torch_compat
from ..client import SupervisorClient
from ..mpi import Mpi, MpiMismatch
from . import guard

_ON_A_GPU = ("nccl", "xccl")
_OF_THE_WORLD = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class DistPatches:
    def __init__(
        self, config: BootConfig, client: SupervisorClient, mpi: Mpi, abort: Callable[[LaunchError], object]
    ) -> None:
        self._config, self._options, self._client = config, config.options, client
        self._registry = BackendRegistry(config.options, mpi, abort)
        self._dist: Any = None
        self._real: dict[str, Any] = {}
        # The wrapper's group. gloo's threads run until its last reference is gone, and at shutdown they can abort.
        self._ours: weakref.ref[Any] | None = None
        self._overruled: str | None = None  # the program's backend, where --backend won
        self._unusable_reason = ""  # why the wrapper's group cannot work
        self._is_forked = False
        self._when_unused: object = None  # the counters of the wrapper's group, until they are seen to differ
        self._guard: str | None = None  # the line that was told that there is no group
        self._variables: dict[str, str] = {}

    def install(self) -> None:
        dist = self._dist = sys.modules["torch.distributed"]
        if not dist.is_available():
            return
        self._handle("init_process_group", self._init)
        self._handle("destroy_process_group", self._destroy)
        self._handle("new_group", self._new_group)
        self._handle("get_backend", self._backend)
        guard.install()
        guard.hides_from.append(self._hides_from)
        if self._options.round_robin > 1 or ":" in (self._options.backend or ""):
            self._handle("batch_isend_irecv", self._batch)
        os.register_at_fork(after_in_child=self._forked)

    def keep_variables(self) -> None:
        """Call it as the program gets the wrapper's group."""
        self._variables = {name: os.environ[name] for name in _OF_THE_WORLD if name in os.environ}
        self._when_unused = None if self._options.dist_init else torch_compat.use_counters()

    def drop_group(self) -> None:
        if self._is_still_ours():
            self._ours = None
            torch_compat.forget_groups() if self._is_forked else self._dist.destroy_process_group()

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
        self._ours = weakref.ref(self._dist.group.WORLD)
        if backend in _ON_A_GPU:
            self._handle("barrier", self._barrier)

    def _handle(self, name: str, handler: Callable[[dict[str, Any]], Any]) -> None:
        real = self._real[name] = getattr(self._dist, name)
        stand_in = _by_keyword(real, handler)
        for title, module in list(sys.modules.items()):
            if title.startswith("torch.distributed") and getattr(module, "__dict__", {}).get(name) is real:
                vars(module)[name] = stand_in

    def _is_still_ours(self) -> bool:
        ours = self._ours and self._ours()
        return ours is not None and ours is self._dist.group.WORLD

    def _hides_from(self, frame: Any) -> bool:
        """While the wrapper's group is unused, there is none for code that would then make its own."""
        if not (self._when_unused and self._is_still_ours()):
            return False
        if not self._is_forked and torch_compat.use_counters() != self._when_unused:
            self._when_unused = None
        elif guard.guards_init(frame):
            self._guard = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            return True
        return False

    def _init(self, call: dict[str, Any]) -> Any:
        line, self._guard, self._when_unused = self._guard, None, None
        if line and self._is_still_ours() and not self._is_forked:
            if refusal := self._refusal(call):
                os.environ.update(self._variables)
                return self._client.log_once(
                    f"warning: the init_process_group behind {line} asks for {refusal}, so the wrapper's group "
                    "stays.\nfix: to have that call run, pass --no-dist-init"
                )
            if self._options.backend:  # the wrapper's group has it already, so there is nothing to announce
                self._overruled = str(call.pop("backend", None) or "").lower()
                call.pop("pg_options", None)
            if self._changes_nothing(call):
                return None
            if call.get("store") is None:  # its own address has never had to work under the wrapper
                store = self._dist.PrefixStore("guarded", torch_compat.default_store())
                call.update(store=store, init_method=None, rank=self._config.rank, world_size=self._config.size)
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
                and call.get("world_size", -1) in (-1, self._config.size)
            ):
                raise LaunchError(self._unusable_reason)
            if self._dist.get_backend() == "smddp" and backend in ("", "smddp"):
                return None  # it cannot be started a second time
            self.drop_group()
        with self._announced(call):
            return self._real["init_process_group"](**self._adjusted(call))

    def _refusal(self, call: dict[str, Any]) -> str:
        """What a guarded call asks for that would break a job which runs while the call is skipped."""
        backend = self._options.backend or str(call.get("backend") or "").lower()
        try:
            if backend:
                self._registry.resolve(backend)
        except (LaunchError, MpiMismatch):
            return f"the backend {backend}, which is not available"
        if backend != "mpi" and _world_of(call) != (str(self._config.rank), str(self._config.size)):
            return "another rank or world size"
        return ""

    def _changes_nothing(self, call: dict[str, Any]) -> bool:
        same_backend = str(call.get("backend") or "").lower() in ("", self._dist.get_backend())
        return same_backend and all(call.get(name) is None for name in ("timeout", "store", "device_id", "pg_options"))

    @contextmanager
    def _announced(self, call: dict[str, Any]) -> Iterator[None]:
        """The coordinator compares where the ranks wait for each other."""
        config, method = self._config, urlsplit(call.get("init_method") or "env://")
        in_world = _world_of(call) == (str(config.rank), str(config.size)) and config.size > 1
        with suppress(KeyError, ValueError):
            if in_world and call.get("store") is None and method.scheme in ("env", "tcp"):
                host, port = method.hostname or os.environ["MASTER_ADDR"], method.port or os.environ["MASTER_PORT"]
                self._client.send(Initializing(config.rank, host[:200], int(port), network.is_local(host)))
        try:
            yield
        finally:
            self._client.send(Initialized(config.rank))

    def _destroy(self, call: dict[str, Any]) -> None:
        self._real["destroy_process_group"](**call)
        if not self._dist.is_initialized():  # else other groups may be at work
            group_threads.wait_until_idle()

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
        from ...backends.composite import on_member

        return self._real["batch_isend_irecv"](list(map(on_member, call["p2p_op_list"])))

    def _adjusted(self, call: dict[str, Any]) -> dict[str, Any]:
        if "timeout" in self._options.typed or self._config.tool:
            typed = timedelta(seconds=self._options.timeout)
            if call.get("timeout") in (None, timedelta(seconds=Options.timeout)):  # frameworks pass torch's default
                call["timeout"] = typed
            elif call["timeout"] != typed:
                self._client.log_once(
                    f"the program asks for a timeout of {call['timeout']}, which overrules --timeout."
                )
        if call.get("backend") != self._registry.public(call.get("backend")):
            call.pop("device_id", None)  # torch binds only its own groups to a device
        return call

    def _forked(self) -> None:
        """As in torch, a child knows its parent's rank. It may also make a group of its own."""
        if self._is_still_ours():
            torch_compat.leak_groups(*group.stores)
            self._is_forked, self._when_unused, self._guard = True, True, None


def _world_of(call: dict[str, Any]) -> tuple[str, ...]:
    """The rank and world size that a call asks for: by argument, in its URL, or through the variables."""
    query = dict(parse_qsl(urlsplit(call.get("init_method") or "").query))
    given = {name: value for name in ("rank", "world_size") if (value := call.get(name)) not in (None, -1)}
    found = {name: os.environ.get(name.upper(), "") for name in ("rank", "world_size")} | query | given
    return str(found["rank"]).strip(), str(found["world_size"]).strip()


def _by_keyword(real: Callable[..., Any], handler: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """A stand-in for `real`, which gives `handler` all arguments by name."""
    signature = inspect.signature(real)

    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return handler(dict(signature.bind(*args, **kwargs).arguments))

    return stand_in
