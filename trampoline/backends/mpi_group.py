"""torch's ProcessGroup interface over mpi4py."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import AllreduceOptions

from ..errors import LaunchError
from .base import BadCall, PythonGroup
from .mpi_collectives import Collectives
from .shortcut import all_reduce_shortcut
from .transfer import Transfer, Transfers
from .work import Runner

Tensors = list[Tensor]


def create(
    module: Any,
    backend: str,
    scope: Any,
    abort: Callable[[LaunchError], object],
    store: Any,
    rank: int,
    size: int,
    timeout: timedelta,
) -> "MpiGroup":
    """Makes a group; only its members call this. `scope` is entered while its communicator is made."""
    world = module.COMM_WORLD
    if size > world.size:
        cause = f"the {backend} backend needs {size} MPI ranks, but MPI sees {world.size}."
        raise LaunchError(cause, "start the job with srun --mpi=... or the mpirun of mpi4py's library")
    # The wait for a late member is in the store, which has a timeout. An earlier group may have had the same keys.
    use, place = divmod(store.add("arrived", 1) - 1, size)
    store.set(f"{use}/{rank}", str(world.rank))
    if place == size - 1:
        store.set(f"{use}/all", "")
    store.wait([f"{use}/all"], timeout)
    if size == world.size:
        pairs = world.Split(0, rank)
    else:
        everyone = world.Get_group()
        members = everyone.Incl([int(store.get(f"{use}/{other}")) for other in range(size)])
        pairs = world.Create_group(members)
        members.Free()
        everyone.Free()
    pairs.Set_errhandler(module.ERRORS_RETURN)
    with (scope or nullcontext)():
        comm = pairs.Dup()
    runner = Runner(backend, module, comm, timeout, abort)
    return MpiGroup(backend, Collectives(backend, module, comm, runner.agreement), pairs, runner)


class MpiGroup(PythonGroup):
    """A group over two communicators, so that a collective and the program's sends never match each other.

    Each collective takes torch's two forms: lists of tensors with options, or single tensors with plain values.
    """

    def __init__(self, backend: str, collectives: Collectives, pairs: Any, runner: Runner) -> None:
        super().__init__(backend, collectives.rank, collectives.size)
        self._ops, self._pairs, self.runner, self._run = collectives, pairs, runner, runner.run
        self.transfers = Transfers(collectives.mpi, pairs, lambda: runner.timeout)
        self._shortcut = all_reduce_shortcut(collectives, runner)
        self._pid = os.getpid()

    def allreduce(self, tensors: Any, opts: Any = None, *rest: Any, **named: Any) -> Any:
        if type(opts) is not AllreduceOptions:
            tensors, opts = _listed(tensors), _options(opts, *rest, **named)
        elif len(tensors) == 1 and self._shortcut(tensors[0], opts):
            return self.runner.finished
        return self._run("all_reduce", opts, tensors, self._ops.all_reduce, tensors, opts.reduceOp)

    def allreduce_coalesced(self, tensors: Tensors, *rest: Any, **named: Any) -> Any:
        opts = _options(*rest, **named)
        return self._each(
            "all_reduce", opts, tensors, self._ops.all_reduce, [([one], opts.reduceOp) for one in tensors]
        )

    def reduce(self, tensors: Any, *rest: Any, **named: Any) -> Any:
        tensors, opts = _listed(tensors), _options(*rest, **named)
        return self._run("reduce", opts, tensors, self._ops.reduce, tensors, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Any, *rest: Any, **named: Any) -> Any:
        tensors, opts = _listed(tensors), _options(*rest, **named)
        return self._run("broadcast", opts, tensors, self._ops.broadcast, tensors, opts.rootRank)

    def allgather(self, output_tensors: Any, input_tensors: Any, *rest: Any, **named: Any) -> Any:
        lists, opts = _nested(output_tensors), _options(*rest, **named)
        return self._run("all_gather", opts, sum(lists, []), self._ops.all_gather, lists, _listed(input_tensors))

    def allgather_coalesced(self, outputs: list[Tensors], tensors: Tensors, *rest: Any, **named: Any) -> Any:
        calls = [([[ranks[index] for ranks in outputs]], [tensor]) for index, tensor in enumerate(tensors)]
        return self._each("all_gather", _options(*rest, **named), sum(outputs, []), self._ops.all_gather, calls)

    def all_gather_single(self, output: Tensor, input: Tensor, *rest: Any, **named: Any) -> Any:
        return self._run("all_gather", _options(*rest, **named), [output], self._ops.all_gather_single, output, input)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any) -> Any:
        calls = list(zip(outputs, inputs, strict=True))
        return self._each("all_gather", _options(*rest, **named), outputs, self._ops.all_gather_single, calls)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, *rest: Any, **named: Any) -> Any:
        outputs, lists, opts = _listed(output_tensors), _nested(input_tensors), _options(*rest, **named)
        return self._run("reduce_scatter", opts, outputs, self._ops.reduce_scatter, outputs, lists, opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *rest: Any, **named: Any) -> Any:
        opts = _options(*rest, **named)
        return self._run(
            "reduce_scatter", opts, [output], self._ops.reduce_scatter_single, output, input, opts.reduceOp
        )

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any) -> Any:
        opts = _options(*rest, **named)
        calls = [(output, tensor, opts.reduceOp) for output, tensor in zip(outputs, inputs, strict=True)]
        return self._each("reduce_scatter", opts, outputs, self._ops.reduce_scatter_single, calls)

    def gather(self, output_tensors: Any, input_tensors: Any, *rest: Any, **named: Any) -> Any:
        lists, opts = _nested(output_tensors), _options(*rest, **named)
        return self._run("gather", opts, sum(lists, []), self._ops.gather, lists, _listed(input_tensors), opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, *rest: Any, **named: Any) -> Any:
        opts = _options(*rest, **named)
        return self._run("gather", opts, [output], self._ops.gather_single, output, input, opts.rootRank)

    def scatter(self, output_tensors: Any, input_tensors: Any, *rest: Any, **named: Any) -> Any:
        outputs, opts = _listed(output_tensors), _options(*rest, **named)
        return self._run("scatter", opts, outputs, self._ops.scatter, outputs, _nested(input_tensors), opts.rootRank)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, *rest: Any, **named: Any) -> Any:
        outputs, opts = list(output_tensors), _options(*rest, **named)
        return self._run("all_to_all", opts, outputs, self._ops.all_to_all, outputs, list(input_tensors))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, *rest: Any, **named: Any
    ) -> Any:
        call = self._ops.all_to_all_single, output, input, list(output_split_sizes), list(input_split_sizes)
        return self._run("all_to_all", _options(*rest, **named), [output], *call)

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, *rest: Any, **named: Any) -> Any:
        return self._run("barrier", _options(*rest, **named), [], self._ops.barrier)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Transfer:
        return self._transfer("send", self.transfers.send, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Transfer:
        return self._transfer("recv", self.transfers.receive, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Transfer:
        return self._transfer("recvAnySource", self.transfers.receive, tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self.runner.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        if os.getpid() == self._pid:  # a forked child has neither the threads nor MPI
            self.runner.close()
            self.transfers.close()
            if self._pairs and not (self._ops.mpi.Is_finalized() or self.runner.agreement.broken):
                self.runner.agreement.free()
                self._ops.comm.Free()
                self._pairs.Free()
            self.runner.agreement.broken = "it was destroyed"

    @property
    def _device_types(self) -> list[Any]:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return [torch.device("cpu"), accelerator] if accelerator else [torch.device("cpu")]

    def _get_backend(self, device: Any) -> Any:
        """torch asks this for optional features, as in batch_isend_irecv."""
        features = ("coalescing", "splitting", "time_estimate", "shrinking")
        return SimpleNamespace(name=self.name, **{f"supports_{feature}": False for feature in features})

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.entered + self.transfers.completed + len(self.transfers.open)

    def _each(self, name: str, opts: Any, result: Tensors, operation: Callable[..., object], calls: list[Any]) -> Any:
        def each() -> None:
            for args in calls:
                self.runner.agreement.is_due = True
                operation(*args)

        return self._run(name, opts, result, each)

    def _transfer(self, name: str, start: Callable[..., Transfer], tensors: Tensors, peer: Any, tag: int) -> Transfer:
        if len(tensors) != 1:
            raise BadCall(f"expected one tensor, but got {len(tensors)}")
        with profiler.record_function(f"{self.name()}:{name}") if profiler._is_profiler_enabled else nullcontext():
            return start(tensors[0], peer, tag)


def _options(*values: Any, **named: Any) -> Any:
    """torch's options as they are, or their like from the root, reduction and timeout of the short form."""
    opts = SimpleNamespace(rootRank=0, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM), timeout=timedelta(), asyncOp=True)
    for value in (*values, *named.values()):
        if hasattr(value, "timeout"):
            return value
        if isinstance(value, timedelta):
            opts.timeout = value
        elif isinstance(value, int):
            opts.rootRank = value
        elif value is not None:
            opts.reduceOp = value if type(value) is dist.ReduceOp else dist.ReduceOp(value)
    return opts


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _nested(tensors: Any) -> list[Tensors]:
    """The tensors as new lists of lists, since the caller may change its own while the call is queued."""
    return [list(tensors)] if tensors and isinstance(tensors[0], Tensor) else [list(one) for one in tensors]
