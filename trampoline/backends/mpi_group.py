"""torch's ProcessGroup interface over mpi4py."""

from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import LaunchError
from .base import PythonGroup
from .mpi_tensors import Collectives
from .transfer import Transfer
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
    """Only a group's members get here. `scope` is entered while its communicator is made."""
    world = module.COMM_WORLD
    if size > world.size:
        cause = f"the {backend} backend needs {size} MPI ranks, but MPI sees {world.size}."
        raise LaunchError(cause, "start the job with srun --mpi=... or the mpirun of mpi4py's library")
    if size == world.size:
        pairs = world.Split(0, rank)
    else:
        store.set(str(rank), str(world.rank))
        everyone = world.Get_group()
        members = everyone.Incl([int(store.get(str(other))) for other in range(size)])
        pairs = world.Create_group(members)
        members.Free()
        everyone.Free()
    pairs.Set_errhandler(module.ERRORS_RETURN)
    with (scope or nullcontext)():
        collectives = Collectives(module, pairs.Dup())
    runner = Runner(timeout, module.Query_thread() == module.THREAD_MULTIPLE, abort)
    return MpiGroup(backend, collectives, pairs, runner)


class MpiGroup(PythonGroup):
    """Collectives and the program's sends each have a communicator, so neither can match the other's messages."""

    def __init__(self, backend: str, collectives: Collectives, pairs: Any, runner: Runner) -> None:
        super().__init__(backend, collectives.rank, collectives.size)
        self._ops, self._pairs, self._runner = collectives, pairs, runner
        self._run = runner.run
        self._transfers: list[Transfer] = []  # MPI uses their memory, whether or not the program keeps them

    def completed(self) -> int:
        return self._runner.completed

    def _get_backend(self, device: Any) -> Any:
        """torch asks this for optional features, as in batch_isend_irecv."""
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        opts = opts or dist.AllreduceOptions()
        return self._run(opts.asyncOp, tensors, self._ops.all_reduce, _only(tensors), opts.reduceOp)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        return self._each(opts, tensors, self._ops.all_reduce, [(one, opts.reduceOp) for one in tensors])

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._run(opts.asyncOp, tensors, self._ops.all_reduce, _only(tensors), opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        return self._run(opts.asyncOp, tensors, self._ops.broadcast, _only(tensors), opts.rootRank)

    def allgather(self, outputs: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        return self._run(_is_async(opts), outputs[0], self._ops.all_gather_list, _only(outputs), _only(tensors))

    def allgather_coalesced(self, outputs: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        calls = [([ranks[index] for ranks in outputs], tensor) for index, tensor in enumerate(tensors)]
        return self._each(opts, sum(outputs, []), self._ops.all_gather_list, calls)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self._run(_is_async(opts), [output], self._ops.all_gather, output, tensor)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._each(opts, outputs, self._ops.all_gather, list(zip(outputs, tensors, strict=True)))

    def reduce_scatter(self, outputs: Tensors, parts: list[Tensors], opts: Any) -> Any:
        return self._run(opts.asyncOp, outputs, self._ops.reduce_scatter, _only(outputs), _only(parts), opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self._run(opts.asyncOp, [output], self._ops.reduce_scatter, output, tensor, opts.reduceOp)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Any:
        calls = [(output, tensor, opts.reduceOp) for output, tensor in zip(outputs, tensors, strict=True)]
        return self._each(opts, outputs, self._ops.reduce_scatter, calls)

    def gather(self, outputs: list[Tensors], tensors: Tensors, opts: Any) -> Any:
        receives = _only(outputs) if opts.rootRank == self._ops.rank else {}
        return self._run(opts.asyncOp, list(receives), self._ops.exchange, {opts.rootRank: _only(tensors)}, receives)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        parts = list(self._ops.split(output)) if opts.rootRank == self._ops.rank else []
        return self.gather([parts], [tensor], opts)

    def scatter(self, outputs: Tensors, parts: list[Tensors], opts: Any) -> Any:
        sends = _only(parts) if opts.rootRank == self._ops.rank else {}
        return self._run(opts.asyncOp, outputs, self._ops.exchange, sends, {opts.rootRank: _only(outputs)})

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Any:
        return self._run(_is_async(opts), outputs, self._ops.exchange, tensors, outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Any:
        return self._run(_is_async(opts), [output], self._ops.all_to_all, output, tensor, output_rows, input_rows)

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Any:
        return self._run(_is_async(opts), [], self._ops.comm.Barrier)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Transfer:
        return self._transfer(partial(self._ops.post, self._pairs.Isend, peer=peer, tag=tag), tensors, False)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Transfer:
        return self._transfer(partial(self._ops.post, self._pairs.Irecv, peer=peer, tag=tag), tensors, True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Transfer:
        def post_for_a_sender(staged: Tensor) -> Any:
            peer = next((peer for peer in range(self._ops.size) if self._pairs.Iprobe(peer, tag)), None)
            return None if peer is None else self._ops.post(self._pairs.Irecv, staged, peer, tag)

        # MPICH 5.0.2 over UCX never matches MPI_ANY_SOURCE with a message from another node.
        if "ch4:ucx" in self._ops.mpi.Get_library_version():
            return self._transfer(post_for_a_sender, tensors, True)
        return self.recv(tensors, self._ops.mpi.ANY_SOURCE, tag)

    def shutdown(self) -> None:
        self._runner.close()
        if self._pairs and not self._ops.mpi.Is_finalized():
            self._ops.comm.Free()
            self._pairs.Free()

    def _each(self, opts: Any, result: Tensors, operation: Callable[..., object], calls: list[Any]) -> Any:
        return self._run(_is_async(opts), result, lambda: [operation(*args) for args in calls])

    def _transfer(self, post: Callable[[Tensor], Any], tensors: Tensors, receiving: bool) -> Transfer:
        transfer = Transfer(self._ops, self._runner, post, _only(tensors), receiving)
        while self._transfers and self._transfers[0].is_completed():
            del self._transfers[0]
        self._transfers.append(transfer)
        return transfer


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the mpi backend takes one tensor for each rank, but got {len(items)}")
    return items[0]


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))
