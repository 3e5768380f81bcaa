"""Blocking collectives on tensors, over one MPI communicator. Each checks and stages, then agrees, then moves data."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .agreement import Agreement, header
from .base import BadCall
from .reductions import Reduction, reduction
from .staging import PIECE, Staging

Tensors = Sequence[Tensor]

_BARRIER = header("barrier")
_MAX_PLANS = 1024
_MAX_WIDENED = 1 << 24  # elements at a time, since a wider copy of a large tensor might not fit in memory


class Collectives:
    """One group's collectives, as torch names them."""

    def __init__(self, backend: str, module: Any, comm: Any, agreement: Agreement) -> None:
        self.mpi, self.comm = module, comm
        self.rank, self.size = comm.rank, comm.size
        self._agreement, self._agree, self._memory = agreement, agreement.reach, Staging(module)
        self._reductions: dict[tuple[Any, int], Reduction] = {}
        self.plans: dict[tuple[Any, int, int], tuple[Any, ...]] = {}  # by dtype, operation and bytes
        self._in_place = module.IN_PLACE
        self._room = agreement.room if backend == "mpi" else 0  # under ucc, all data goes through UCC

    def barrier(self) -> None:
        self._agree(_BARRIER)

    def all_reduce(self, tensors: Tensors, op: Any) -> None:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._sparse_all_reduce(tensor, op)
        how = self._reduction(tensor.dtype, op)
        is_direct = how.dtype is tensor.dtype and how.name not in ("AVG", "PREMUL_SUM") and not how.dtype.is_complex
        if is_direct and 0 < tensor.numel() * tensor.itemsize <= PIECE:
            call, _, _, carried, add = self._plan(tensor, op, how)
            if add:
                data = self._memory.stage_output(tensor).cpu()
                carried[:] = memory = self._memory.whole(data)[0]
                self._agree(call, add)
                memory[:] = carried
                return self._memory.unstage(tensor, data)
        self.reduce(tensors, op, None)

    def reduce(self, tensors: Tensors, op: Any, root: int | None) -> None:
        """With a `root`, only that rank's tensor changes."""
        self._agreement.is_due = True  # also where this is one step of another collective
        tensor = _only(tensors)
        how, changes = self._reduction(tensor.dtype, op), root is None or self._is_root(root)
        stage = self._memory.stage_output if changes else self._memory.stage
        in_parts = how.dtype is not tensor.dtype and tensor.numel() > _MAX_WIDENED
        data = stage(tensor) if in_parts else how.prepared(stage(tensor, how.dtype), op)
        self._agree(_header(f"{'all_reduce' if root is None else f'reduce to {root}'} ({how.name})", tensor))
        if in_parts:
            for part in data.detach().view(-1).split(_MAX_WIDENED):
                self.reduce([part], op, root)
        else:
            self._reduce(data, how, root)
        if changes:
            self._memory.unstage(tensor, data if in_parts else how.finished(data, self.size))

    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], op: Any) -> None:
        output, parts = _only(outputs), self._one_for_each(_only(lists))
        how = self._reduction(output.dtype, op)
        _check(parts[self.rank], output, others=parts)
        self._memory.stage_output(output)
        own = self._memory.stage(self._memory.stage(parts[self.rank]).detach().clone())
        self._agree(_header(f"reduce_scatter ({how.name})", *parts))
        for root, part in enumerate(parts):
            self.reduce([own if root == self.rank else part], op, root)
        self._memory.unstage(output, own)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Any) -> None:
        how, memory = self._reduction(output.dtype, op), self._memory
        _check(tensor, output, self.size)
        if tensor.numel() * how.dtype.itemsize > PIECE:
            return self.reduce_scatter([output], [self._split(memory.stage(tensor))], op)
        target = memory.stage_output(output, how.dtype)
        source = memory.apart(how.prepared(memory.stage(tensor, how.dtype), op), target)
        self._agree(_header(f"reduce_scatter_tensor ({how.name})", tensor))
        self.comm.Reduce_scatter_block(
            memory.whole(source, how.datatype), memory.whole(target, how.datatype), how.operation
        )
        memory.unstage(output, how.finished(target, self.size))

    def broadcast(self, tensors: Tensors, root: int) -> None:
        tensor = _only(tensors)
        data = self._memory.stage(tensor) if self._is_root(root) else self._memory.stage_output(tensor)
        self._agree(_header(f"broadcast from {root}", tensor))
        for piece in self._memory.pieces(data):
            self.comm.Bcast(piece, root)
        if root != self.rank:
            self._memory.unstage(tensor, data)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> None:
        _check(output, tensor, self.size)
        target = self._memory.stage_output(output)
        source = self._memory.apart(self._memory.stage(tensor), target)
        self._agree(_header("all_gather_into_tensor", tensor))
        if target.nbytes <= PIECE:
            self.comm.Allgather(self._memory.whole(source), self._memory.whole(target))
        else:
            self._move(dict.fromkeys(range(self.size), source), dict(enumerate(self._split(target))))
        self._memory.unstage(output, target)

    def all_gather(self, lists: Sequence[Tensors], tensors: Tensors) -> None:
        outputs, tensor = self._one_for_each(_only(lists)), _only(tensors)
        _check(outputs[self.rank], tensor, others=outputs)
        if any(output.numel() != tensor.numel() for output in outputs) or tensor.nbytes * self.size > PIECE:
            everyone = dict.fromkeys(range(self.size), tensor)
            return self._exchange(_header("all_gather", *outputs), everyone, dict(enumerate(outputs)))
        source = self._memory.stage(tensor)
        for output in outputs:
            self._memory.stage_output(output)
        whole = source.new_empty(self.size * source.numel())
        self._agree(_header("all_gather", tensor))
        self.comm.Allgather(self._memory.whole(source), self._memory.whole(whole))
        for output, part in zip(outputs, self._split(whole), strict=True):
            self._memory.unstage(output, part)

    def gather(self, lists: Sequence[Tensors], tensors: Tensors, root: int) -> None:
        tensor = _only(tensors)
        self._exchange(_header(f"gather to {root}", tensor), {root: tensor}, self._roots_parts(lists, tensor, root))

    def gather_single(self, output: Tensor, tensor: Tensor, root: int) -> None:
        if not self._is_root(root):
            return self.gather([], [tensor], root)
        _check(output, tensor, self.size)
        target = self._memory.stage_output(output)
        self.gather([self._split(target)], [tensor], root)
        self._memory.unstage(output, target)

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], root: int) -> None:
        output = _only(outputs)
        self._exchange(_header(f"scatter from {root}", output), self._roots_parts(lists, output, root), {root: output})

    def all_to_all(self, outputs: Tensors, tensors: Tensors) -> None:
        """Each rank first learns what the others will send it, since no header could hold every pair's size."""
        sizes, coming = (array("q", [one.numel() for one in self._one_for_each(some)]) for some in (tensors, outputs))
        _check(tensors[0], tensors[0], others=[*tensors, *outputs])
        self._agree(header(f"all_to_all of {tensors[0].dtype}"))
        self.comm.Alltoall(sizes, coming)
        wrong = [peer for peer, output in enumerate(outputs) if output.numel() != coming[peer]]
        self._agreement.is_due = True
        if wrong:
            raise BadCall(
                f"rank {wrong[0]} sends {coming[wrong[0]]} elements, for an output of {outputs[wrong[0]].numel()}"
            )
        self._exchange(header("all_to_all"), dict(enumerate(tensors)), dict(enumerate(outputs)))

    def all_to_all_single(self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]) -> None:
        target = self._memory.stage_output(output)
        source = self._memory.apart(self._memory.stage(tensor), target)
        parts = self._split(target, output_rows), self._split(source, input_rows)
        if output_rows or input_rows or source.nbytes > PIECE:
            self.all_to_all(*parts)
        else:
            _check(output, tensor)
            self._agree(_header("all_to_all_single", tensor))
            self.comm.Alltoall(self._memory.whole(source), self._memory.whole(target))
        self._memory.unstage(output, target)

    def _sparse_all_reduce(self, tensor: Tensor, op: Any) -> None:
        if op.op.name != "SUM":
            raise BadCall(f"cannot apply {op.op.name} to a sparse tensor")
        own = tensor.detach().coalesce()
        indices, values, counts = own.indices().cpu(), own.values().cpu(), array("q", [0] * self.size)
        self._agree(header(f"all_reduce of a sparse {list(own.shape)} {own.dtype}, {own.sparse_dim()} sparse dims"))
        self.comm.Allgather(array("q", [len(values)]), counts)
        gathered = []
        for rows in map(self._memory.stage, (indices.t(), values)):
            gathered.append(rows.new_empty((sum(counts), *rows.shape[1:])))
            self._move(dict.fromkeys(range(self.size), rows), dict(enumerate(gathered[-1].split(counts.tolist()))))
        total = torch.sparse_coo_tensor(
            gathered[0].t(), gathered[1], own.shape, device=own.device, check_invariants=False
        )
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.coalesce())

    def _plan(self, tensor: Tensor, op: Any, how: Reduction) -> tuple[Any, ...]:
        """The header, datatype and operation; and for a sum that travels with the header, its carrier."""
        if (key := (tensor.dtype, hash(op), size := tensor.numel() * tensor.itemsize)) not in self.plans:
            if len(self.plans) > _MAX_PLANS:
                self.plans.clear()
            is_carried = how.name == "SUM" and size <= self._room
            carrier = self._agreement.carrier(size, how.datatype) if is_carried else (None, None)
            self.plans[key] = _header(f"all_reduce ({how.name})", tensor), how.datatype, how.operation, *carrier
        return self.plans[key]

    def _reduction(self, dtype: Any, op: Any) -> Reduction:
        if (key := (dtype, hash(op))) not in self._reductions:
            self._reductions[key] = reduction(self.mpi, dtype, op)
        return self._reductions[key]

    def _reduce(self, data: Tensor, how: Reduction, root: int | None) -> None:
        for piece in self._memory.pieces(data, how.datatype):
            if root is None:
                self.comm.Allreduce(self._in_place, piece, how.operation)
            elif root == self.rank:
                self.comm.Ireduce(self._in_place, piece, how.operation, root).Wait()
            else:  # Intel MPI's blocking Reduce crashes unless the root is 0
                self.comm.Ireduce(piece, None, how.operation, root).Wait()

    def _exchange(self, call: bytes, sends: Mapping[int, Tensor], outputs: Mapping[int, Tensor]) -> None:
        """Sends and receives tensors, by peer. All collectives with parts of unequal size are made of this."""
        targets = {peer: self._memory.stage_output(output) for peer, output in outputs.items()}
        storages = {target.untyped_storage().data_ptr() for target in targets.values()}
        sources = {id(tensor): self._memory.stage(tensor) for tensor in sends.values()}
        for key, source in sources.items():
            if source.untyped_storage().data_ptr() in storages:
                sources[key] = self._memory.apart(source, *targets.values())
        self._agree(call)
        self._move({peer: sources[id(tensor)] for peer, tensor in sends.items()}, targets)
        for peer, target in targets.items():
            self._memory.unstage(outputs[peer], target)

    def _move(self, sources: Mapping[int, Tensor], targets: Mapping[int, Tensor]) -> None:
        requests = [self._memory.post(self.comm.Irecv, target, peer, 0) for peer, target in targets.items()]
        requests += [self._memory.post(self.comm.Isend, source, peer, 0) for peer, source in sources.items()]
        self.mpi.Request.Waitall(requests)

    def _split(self, staged: Tensor, rows: Sequence[int] = ()) -> Tensors:
        if rows:
            return self._one_for_each(staged.detach().split(list(rows)))
        if staged.numel() % self.size:
            raise BadCall(f"{staged.numel()} elements do not divide among {self.size} ranks")
        return tuple(staged.detach().view(self.size, staged.numel() // self.size).unbind())

    def _roots_parts(self, lists: Sequence[Tensors], own: Tensor, root: int) -> dict[int, Tensor]:
        parts = self._one_for_each(_only(lists)) if self._is_root(root) else ()
        for part in parts:
            _check(part, own)
        return dict(enumerate(parts))

    def _is_root(self, root: int) -> bool:
        if not 0 <= root < self.size:
            raise BadCall(f"there is no rank {root} in a group of {self.size}")
        return bool(root == self.rank)

    def _one_for_each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self.size:
            raise BadCall(f"expected a tensor for each of {self.size} ranks, but got {len(tensors)}")
        return tensors


def _header(name: str, *tensors: Tensor) -> bytes:
    return header(f"{name} of {'+'.join(str(tensor.numel()) for tensor in tensors)} {tensors[0].dtype}")


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise BadCall(f"expected one tensor for each rank, but got {len(items)}")
    return items[0]


def _check(whole: Tensor, part: Tensor, times: int = 1, others: Tensors = ()) -> None:
    """`whole` must hold `part` so many times, and all must have one dtype."""
    if whole.numel() != part.numel() * times:
        raise BadCall(f"expected a tensor of {part.numel() * times} elements, but got one of {whole.numel()}")
    if odd := [tensor.dtype for tensor in (whole, *others) if tensor.dtype != part.dtype]:
        raise BadCall(f"expected a tensor of {part.dtype}, but got one of {odd[0]}")
