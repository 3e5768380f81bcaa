"""A rank's process groups: what happens when the program makes, uses or destroys one, and when it ends."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from ... import torch_compat
from ...backends.registry import BackendRegistry
from ...errors import LaunchError
from ...options import Options
from ...protocol.messages import (
    BootConfig,
    GroupDestroyed,
    Initialized,
    Initializing,
    Plan,
    RankClaimed,
    Reinitializing,
)
from ..client import SupervisorClient
from ..monitor import progress
from ..mpi.world import Mpi
from ..patches.dist import originals
from ..process import gpu
from ..program import Program
from ..stdlib import _thread, os
from . import store_probe, workers, wrappers
from .answers import Answers
from .default import DefaultGroup
from .store_keeper import StoreKeeper

Real = Callable[..., Any]  # torch's own function
Call = dict[str, Any]  # its arguments, all by name

_ON_A_GPU = ("nccl", "xccl")
_DESTROY_WAIT = 2.0  # seconds for which rank 0 waits for the others to destroy their groups, to free MASTER_PORT


class RankGroups:
    """Stands in for torch's functions: patches/dist.py sends their calls to the methods of the same name."""

    def __init__(
        self,
        config: BootConfig,
        plan: Plan,
        program: Program,
        client: SupervisorClient,
        mpi: Mpi,
        abort: Callable[[LaunchError], object],
    ) -> None:
        self.rank, self.size = config.rank, config.size
        self.registry = BackendRegistry(config.options, mpi, abort)
        self.default = DefaultGroup(config, plan, client, Answers(config, client, program), self._create_default)
        self.store_keeper = StoreKeeper(client)
        self._config, self._options, self._plan, self._client = config, config.options, plan, client
        self._overruled: str | None = None  # the program's backend, where --backend won
        self._has_had_group = False
        self._hosts_store = False  # of the default group, for the other ranks
        self._has_called_init = False  # for the whole job
        self._inits = 0  # how many of those calls have succeeded
        os.register_at_fork(after_in_child=self._after_fork)

    # The program's calls.

    def init_process_group(self, real: Real, call: Call) -> Any:
        """The program's own call. Its group takes the place of the wrapper's."""
        if self.default.is_pending or self.default.is_started:
            self.default.answers.allow_init(sys._getframe())
        self._choose_backend(call)
        if self.default.is_started and self._dist.get_backend() == "smddp" and call["backend"] in (None, "smddp"):
            return None  # it cannot be started a second time
        self.default.withdraw()
        if torch_compat.default_group() is not None:
            return real(**call)  # torch refuses a second one
        self.store_keeper.release()
        call = self._adjusted(call)
        with self._announced(call) as in_world:
            result = wrappers.init_for_program(real, call)
        self._hosts_store = in_world and call.get("store") is None and self.rank == 0
        self._default_group_made()
        self._keep_mesh_on_own_gpu()
        return result

    def destroy_process_group(self, real: Real, call: Call) -> None:
        if call.get("group") is None:
            self.default.start_if_wanted()
            if self.default.is_pending or (self.default.is_started and self.default.is_inherited):
                return self.default.withdraw()
        real(**call)
        if torch_compat.default_group() is None:  # else other groups may be at work
            self.default.withdraw()
            self._client.send(GroupDestroyed(self.rank))
            workers.wait_until_idle()
            if self._inits and not sys.exc_info()[0]:  # a failure is not held up
                self.store_keeper.release_if_unused(within=_DESTROY_WAIT)

    def new_group(self, real: Real, call: Call) -> Any:
        """Makes the default group first if need be, and knows the wrapper's backends."""
        self._start_default()
        if asked := str(call.get("backend") or "").lower():
            if asked == self._overruled:
                call.update(backend=None, pg_options=None)
            else:
                call["backend"] = self.registry.resolve(asked)
        made = real(**self._adjusted(call))
        self._keep_store_for_nccl()
        return made

    def barrier(self, real: Real, call: Call) -> Any:
        """Gives the wrapper's group its device. torch's guess from the global rank is wrong on uneven layouts.

        Binding the group to a device would connect it at once, and forbid the program any other device.
        """
        self._start_default()
        on = call.get("group")
        if (
            self.default.is_started
            and call.get("device_ids") is None
            and on != self._dist.GroupMember.NON_GROUP_MEMBER
            and self._dist.get_backend(on) in _ON_A_GPU
        ):
            torch = sys.modules["torch"]
            index = torch.accelerator.current_device_index()
            if index == 0 and _thread.get_native_id() != os.getpid():  # every new thread starts on device 0
                index = gpu.own_device(torch, self._plan.gpu_slot).index
            call["device_ids"] = [index]
        return real(**call)

    def batch_isend_irecv(self, real: Real, call: Call) -> Any:
        from ...backends.composite import on_member

        return real(list(map(on_member, call["p2p_op_list"])))

    # The rank's end.

    def join_if_wanted(self) -> None:
        """Call it when the program has ended well."""
        if torch_compat.is_loaded():
            self.default.start_if_wanted()

    def tear_down(self) -> None:
        """At a clean exit. The program's own groups are left as they are, unless they run on the wrapper's backends."""
        if torch_compat.default_group() is not None:
            if self.default.is_started and _has_live_cuda_graph():  # NCCL's teardown would wait for it to be freed
                sys.modules["torch"].cuda.synchronize()
                wrappers.leak_all()
            elif self.default.is_started or self.registry.has_groups(torch_compat.backend_names()):
                self._dist.destroy_process_group()
        self.store_keeper.wait_after_shutdown()

    @property
    def _shares_task(self) -> bool:
        """Whether other ranks of the same world can have this one's SLURM_PROCID."""
        return bool(self._options.nproc_per_node) and self.size > 1 and not self.default.is_inherited

    @property
    def _dist(self) -> Any:
        return sys.modules["torch.distributed"]

    def _start_default(self) -> None:
        if self.default.steps_in(sys._getframe()):
            self.default.start()

    def _create_default(self, backend: str, store: Any, unusable_reason: str) -> None:
        """Calls torch's own `init_process_group`. Given an `unusable_reason`, any use of the group raises it."""
        name = self.registry.for_default_group(backend)
        if unusable_reason:
            name = self.registry.unusable(backend, unusable_reason)
        hook = sys.excepthook  # torch's would put "[rank0]:" before each line of a traceback
        timeout = timedelta(seconds=self._options.timeout)
        originals["init_process_group"](name, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        sys.excepthook = hook
        self._hosts_store = self.rank == 0 and self.size > 1
        self._default_group_made()

    def _default_group_made(self) -> None:
        if self._has_had_group:
            torch_compat.list_all_ranks_for_nccl()
        self._has_had_group = True
        self._keep_store_for_nccl()

    def _keep_store_for_nccl(self) -> None:
        if self._hosts_store and self._config.watched and torch_compat.nccl_backends():
            self.store_keeper.keep(torch_compat.default_store())

    def _keep_mesh_on_own_gpu(self) -> None:
        """Starts CUDA where a device mesh would otherwise select device LOCAL_RANK, and that is not this rank's."""
        if self._options.dist_init is not False and torch_compat.nccl_backends():
            cuda = sys.modules["torch"].cuda
            if str(self._plan.gpu_slot % cuda.device_count()) != os.environ.get("LOCAL_RANK"):
                cuda.init()

    def _choose_backend(self, call: Call) -> None:
        """Puts torch's name for the backend that the program gets into its call."""
        asked = str(call.get("backend") or "").lower()
        backend = asked if asked and "backend" in self._options.defaulted else self._options.backend or asked
        if asked and asked != backend:
            if not self.default.answers.was_asked:  # one that asks before its init would have taken any group
                self._client.log_once(f"the program asks for the backend {asked}, and gets {backend} (--backend).")
            self._overruled = asked
            call.pop("pg_options", None)
        if self._options.round_robin > 1 and not backend:
            backend = self.default.backend()
        call["backend"] = self.registry.for_default_group(backend) or None
        if "mpi" in (asked, backend) and call.get("store") is None and call.get("world_size", 1) < 1:
            call.update(rank=-1, world_size=-1)  # torch's own mpi ignores both, so programs pass zeros

    @contextmanager
    def _announced(self, call: Call) -> Iterator[bool]:
        """Tells the coordinator where this rank waits for the others. Yields whether the call is for the whole job."""
        address, (rank, size) = _store_address(call), _world_of(call)
        if address and self._shares_task and rank == os.environ.get("SLURM_PROCID") and rank.isdecimal():
            self._client.send(RankClaimed(self.rank, int(rank), *address))
        if self.size == 1 or self.default.is_inherited or (rank, size) != (str(self.rank), str(self.size)):
            yield False
            return
        if self.rank == 0 and self._has_called_init:
            self._client.send(Reinitializing())
        self._has_called_init = True
        try:
            with progress.starting_group(self.size):
                if address:
                    self._wait_for_store(*address, call.get("timeout"))
                yield True
            self._inits += 1
        finally:
            self._client.send(Initialized(self.rank))

    def _wait_for_store(self, host: str, port: int, timeout: object) -> None:
        """Tells the coordinator the address, and waits until rank 0 opens this group's store there.

        Until rank 0 makes its own call, the port may lead to the last group's store, which has stale keys.
        """
        from ...system import network

        self._client.send(Initializing(self.rank, host, port, network.is_local(host)))
        if self.rank:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else Options.timeout
            self._client.wait_for_reinit(self._inits, seconds)
            store_probe.wait_for_listener(host, port, self.size)

    def _adjusted(self, call: Call) -> Call:
        """The call with --timeout in it if that is set, and without what the wrapper's backends cannot take."""
        if self._options.is_set("timeout") or self._config.tool:
            typed = timedelta(seconds=self._options.timeout)
            if call.get("timeout") in (None, timedelta(seconds=Options.timeout)):  # frameworks pass torch's default
                call["timeout"] = typed
            elif call["timeout"] != typed and "timeout" not in self._options.defaulted:
                self._client.log_once(
                    f"the program asks for a timeout of {call['timeout']}, which overrules --timeout."
                )
        if call.get("backend") != self.registry.public(call.get("backend")):
            call.pop("device_id", None)  # torch binds only its own groups to a device
        return call

    def _after_fork(self) -> None:
        """Keeps a forked child from destroying groups and stores. It lacks the threads that they would wait for."""
        self._hosts_store = False
        if self.default.is_started:
            wrappers.leak_all()
        self.store_keeper.forget()


def _store_address(call: Call) -> tuple[str, int] | None:
    """The host and port at which a call looks for rank 0, unless it has another way to meet the others."""
    from urllib.parse import urlsplit

    with suppress(KeyError, ValueError):
        method = urlsplit(call.get("init_method") or "env://")
        if call.get("store") is None and method.scheme in ("env", "tcp"):
            return (method.hostname or os.environ["MASTER_ADDR"])[:200], int(method.port or os.environ["MASTER_PORT"])
    return None


def _world_of(call: Call) -> tuple[str, ...]:
    """The rank and world size that a call asks for: by argument, in its URL, or through the variables."""
    from urllib.parse import parse_qsl, urlsplit

    query = dict(parse_qsl(urlsplit(call.get("init_method") or "").query))
    given = {name: value for name in ("rank", "world_size") if (value := call.get(name)) not in (None, -1)}
    found = {name: os.environ.get(name.upper(), "") for name in ("rank", "world_size")} | query | given
    return str(found["rank"]).strip(), str(found["world_size"]).strip()


def _has_live_cuda_graph() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized()) and any(issubclass(type(one), cuda.CUDAGraph) for one in gc.get_objects())
