"""Blocking collectives on tensors, over one MPI communicator."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

PIECE = 1 << 30  # bytes in one call; MPI counts in 32-bit integers

# MPI has no 16-bit floats, so they are reduced in 32 bits and rounded once.
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int8}
_TYPES = {
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
    torch.int8: "INT8_T",
    torch.uint8: "UINT8_T",
    torch.int16: "INT16_T",
    torch.int32: "INT32_T",
    torch.int64: "INT64_T",
    torch.complex64: "C_FLOAT_COMPLEX",
    torch.complex128: "C_DOUBLE_COMPLEX",
}
_OPS = {"SUM": "SUM", "AVG": "SUM", "PREMUL_SUM": "SUM", "PRODUCT": "PROD"}
_BOOL_OPS = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"}


class Collectives:
    def __init__(self, module: Any, comm: Any) -> None:
        self.mpi, self.comm = module, comm
        self.rank, self.size = comm.rank, comm.size
        self._gpu_aware = _is_gpu_aware(module)
        self._buffer = module.buffer.fromaddress
        self._recipes: dict[tuple[Any, int | None], tuple[Any, Any, Any, str]] = {}

    def stage(self, tensor: Tensor, dtype: Any = None) -> Tensor:
        """The tensor itself where MPI can use its memory, or else a dense copy."""
        if tensor.is_cpu and tensor.is_contiguous() and (dtype is None or dtype is tensor.dtype):
            return tensor
        if tensor.layout is not torch.strided:
            raise RuntimeError("the mpi backend takes dense tensors only")
        _synchronize(tensor)
        device = tensor.device if self._gpu_aware and tensor.is_cuda else "cpu"
        staged = tensor.detach().to(device, dtype).contiguous()
        _synchronize(staged)
        return staged

    def unstage(self, tensor: Tensor, staged: Tensor) -> None:
        if staged is not tensor and staged.data_ptr() != tensor.data_ptr():
            with torch.inference_mode():
                tensor.data.copy_(staged.view(tensor.shape))
            _synchronize(tensor)

    def message(self, staged: Tensor) -> tuple[list[Any], Any]:
        """A tensor of any size as one message, and the datatype to free once the call is made."""
        size = staged.nbytes
        if size <= PIECE:
            return self._bytes(staged), None
        whole, rest = divmod(size, PIECE)
        piece = self.mpi.BYTE.Create_contiguous(PIECE)
        datatype = self.mpi.Datatype.Create_struct([whole, rest], [0, size - rest], [piece, self.mpi.BYTE]).Commit()
        piece.Free()
        return [self._buffer(staged.data_ptr(), size), 1, datatype], datatype

    def post(self, call: Any, staged: Tensor, peer: int, tag: int = 0) -> Any:
        """`call` is a communicator's Isend or Irecv."""
        message, datatype = self.message(staged)
        request = call(message, peer, tag)
        if datatype:
            datatype.Free()
        return request

    def all_reduce(self, tensor: Tensor, op: Any, root: int | None = None) -> None:
        """With a `root`, only that rank's tensor changes."""
        dtype, datatype, operation, name = self._recipe(tensor.dtype, op)
        data = self.stage(tensor, dtype)
        if name == "PREMUL_SUM":
            data = self.stage(data.detach() * _factor(op, data), dtype)
        address, size, in_place = data.data_ptr(), data.nbytes, self.mpi.IN_PLACE
        for offset in range(0, size, PIECE):
            piece = [self._buffer(address + offset, min(PIECE, size - offset)), datatype]
            if root is None:
                self.comm.Allreduce(in_place, piece, operation)
            else:
                self.comm.Reduce(*((in_place, piece) if root == self.rank else (piece, None)), operation, root)
        if root is None or root == self.rank:
            if name == "AVG":
                data = self._averaged(data)
            if data is not tensor:
                self.unstage(tensor, data)

    def reduce_scatter(self, output: Tensor, parts: Sequence[Tensor] | Tensor, op: Any) -> None:
        dtype, datatype, operation, name = self._recipe(output.dtype, op)
        whole = isinstance(parts, Tensor)
        if whole:
            self._check_whole(parts, output)
        if whole and name != "PREMUL_SUM" and output.numel() * dtype.itemsize * self.size <= PIECE:
            source, target = self.stage(parts, dtype), self.stage(output, dtype)
            if _overlap(source, target):
                source = self.stage(source.clone())
            self.comm.Reduce_scatter_block(self._bytes(source, datatype), self._bytes(target, datatype), operation)
            return self.unstage(output, self._averaged(target) if name == "AVG" else target)
        pieces = self.split(self.stage(parts)) if whole else self._check_list(parts)
        own = pieces[self.rank].detach().clone(memory_format=torch.contiguous_format)
        for root, piece in enumerate(pieces):
            self.all_reduce(own if root == self.rank else piece, op, root)
        self.unstage(output, own)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = self.stage(tensor)
        for offset in range(0, data.nbytes, PIECE):
            piece = self._buffer(data.data_ptr() + offset, min(PIECE, data.nbytes - offset))
            self.comm.Bcast([piece, self.mpi.BYTE], root)
        if root != self.rank:
            self.unstage(tensor, data)

    def all_gather(self, output: Tensor, tensor: Tensor) -> None:
        self._check_whole(output, tensor)
        source, target = self.stage(tensor), self.stage(output)
        if _overlap(source, target):  # FSDP gathers into the tensor that holds its shard
            source = self.stage(source.clone())
        if target.nbytes <= PIECE:
            self.comm.Allgather(self._bytes(source), self._bytes(target))
        else:
            self.exchange([source] * self.size, self.split(target))
        self.unstage(output, target)

    def all_gather_list(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        if any(output.numel() != tensor.numel() for output in self._check_list(outputs)):
            return self.exchange([tensor] * self.size, outputs)
        whole = tensor.new_empty(self.size * tensor.numel())
        self.all_gather(whole, tensor)
        for output, part in zip(outputs, self.split(whole), strict=True):
            self.unstage(output, part)

    def all_to_all(self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]) -> None:
        source, target = self.stage(tensor), self.stage(output)
        if _overlap(source, target):
            source = self.stage(source.clone())
        if output_rows or input_rows or source.nbytes > PIECE:
            self.exchange(self.split(source, input_rows), self.split(target, output_rows))
        elif source.nbytes != target.nbytes or source.numel() % self.size:
            raise ValueError(f"all_to_all needs two tensors of one size that divides by {self.size}")
        else:
            self.comm.Alltoall(self._bytes(source), self._bytes(target))
        self.unstage(output, target)

    def exchange(
        self,
        sends: Sequence[Tensor] | Mapping[int, Tensor],
        receives: Sequence[Tensor] | Mapping[int, Tensor],
    ) -> None:
        """Each is a tensor for every rank, or for some by their number. It serves all uneven collectives."""
        sources = {peer: self.stage(tensor) for peer, tensor in self._by_peer(sends).items()}
        outputs = self._by_peer(receives)
        targets = {peer: self.stage(tensor) for peer, tensor in outputs.items()}
        requests = [self.post(self.comm.Irecv, target, peer) for peer, target in targets.items()]
        requests += [self.post(self.comm.Isend, source, peer) for peer, source in sources.items()]
        self.mpi.Request.Waitall(requests)
        for peer, target in targets.items():
            self.unstage(outputs[peer], target)

    def split(self, staged: Tensor, rows: Sequence[int] = ()) -> Sequence[Tensor]:
        if rows:
            return self._check_list(staged.detach().split(list(rows)))
        return staged.detach().view(self.size, staged.numel() // self.size).unbind()

    def _by_peer(self, tensors: Sequence[Tensor] | Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        return tensors if isinstance(tensors, Mapping) else dict(enumerate(self._check_list(tensors)))

    def _bytes(self, staged: Tensor, datatype: Any = None) -> list[Any]:
        return [self._buffer(staged.data_ptr(), staged.nbytes), datatype or self.mpi.BYTE]

    def _averaged(self, total: Tensor) -> Tensor:
        exact = total.is_floating_point() or total.is_complex()
        return total.detach().div(self.size, rounding_mode=None if exact else "trunc")

    def _recipe(self, dtype: Any, op: Any) -> tuple[Any, Any, Any, str]:
        """The dtype to reduce in, its MPI datatype, the MPI operation, and torch's name for the operation."""
        key = dtype, None if op == ReduceOp.SUM else int(op.op)  # reading `op.op` costs as much as a small message
        if key not in self._recipes:
            name, wide = op.op.name, _WIDER.get(dtype, dtype)
            if wide not in _TYPES or (name[0] == "B" and (wide.is_floating_point or wide.is_complex)):
                raise RuntimeError(f"the mpi backend cannot apply {name} to {dtype}")
            operation = (_BOOL_OPS if dtype is torch.bool else _OPS).get(name, name)
            self._recipes[key] = wide, getattr(self.mpi, _TYPES[wide]), getattr(self.mpi, operation), name
        return self._recipes[key]

    def _check_list(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.size:
            raise ValueError(f"expected a tensor for each of {self.size} ranks, but got {len(tensors)}")
        return tensors

    def _check_whole(self, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != part.numel() * self.size or whole.dtype != part.dtype:
            raise ValueError(
                f"expected {self.size} x {part.numel()} of {part.dtype}, got {whole.numel()} of {whole.dtype}"
            )


def _factor(op: Any, data: Tensor) -> Any:
    factor = op.__getstate__()[1]
    return factor.to(data.device) if isinstance(factor, Tensor) else factor


def _overlap(one: Tensor, other: Tensor) -> bool:
    return bool(one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes)


def _synchronize(tensor: Tensor) -> None:
    """MPI knows nothing of streams."""
    if not tensor.is_cpu:
        torch.get_device_module(tensor.device).synchronize(tensor.device)


def _is_gpu_aware(module: Any) -> bool:
    if "CRAY MPICH" in module.Get_library_version():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    kinds = ("rocm", "hip") if torch.version.hip else ("cuda",) if torch.version.cuda else ()
    library = ctypes.CDLL(module.__file__)
    return any(getattr(library, f"MPIX_Query_{kind}_support", lambda: 0)() == 1 for kind in kinds)
