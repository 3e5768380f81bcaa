"""A blocking all_reduce like an earlier one, in one function: for a small tensor, Python's calls are the cost."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from .mpi_collectives import Collectives
from .work import Runner


def all_reduce_shortcut(ops: Collectives, runner: Runner) -> Callable[[Any, Any], bool]:
    """Makes a function that does a plain all_reduce as `Runner.run` would, and returns False for any other."""
    plans, queued, turn, agree = ops.plans, runner.queued, runner.turn, runner.agreement.reach
    strided, buffer, allreduce, in_place = (
        torch.strided,
        ops.mpi.buffer.fromaddress,
        ops.comm.Allreduce,
        ops.mpi.IN_PLACE,
    )

    def all_reduce(tensor: Any, opts: Any) -> bool:
        if opts.asyncOp or queued or profiler._is_profiler_enabled or type(tensor) is not Tensor:
            return False
        if not (tensor.layout is strided and tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
            return False
        plan = plans.get((tensor.dtype, hash(opts.reduceOp), size := tensor.nbytes))
        if not (plan and (address := tensor.data_ptr())):
            return False
        call, datatype, operation, carried, add = plan
        memory = buffer(address, size)
        with turn:
            runner.entered += 1
            runner.last, runner.opts = "all_reduce", opts
            try:
                if add:
                    carried[:] = memory
                    agree(call, add)
                    memory[:] = carried
                else:
                    agree(call)
                    allreduce(in_place, (memory, datatype), operation)
            finally:
                runner.opts = None
                runner.completed += 1
        return True

    return all_reduce
