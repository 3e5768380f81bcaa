"""From tensors to memory that MPI can use, and back."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from .base import BadCall

PIECE = 1 << 30  # bytes in one call; MPI counts in 32-bit integers

_STRIDED, _PLAIN = torch.strided, (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory is on the CPU and holds just its values, in order."""
    dense = type(tensor) in _PLAIN and tensor.layout is _STRIDED and tensor.is_cpu and tensor.is_contiguous()
    return bool(dense and not (tensor.is_neg() or tensor.is_conj()))


class Staging:
    """`stage` gives MPI a tensor's memory or a copy, and `unstage` puts a result back."""

    def __init__(self, module: Any) -> None:
        self._mpi, self._gpu_aware = module, _is_gpu_aware(module)
        self._buffer = module.buffer.fromaddress

    def stage(self, tensor: Tensor, dtype: Any = None) -> Tensor:
        """The tensor itself where MPI can use its memory, or else a dense copy."""
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
            raise BadCall("only all_reduce takes a tensor that is not dense, and only a sparse COO one")
        if tensor.numel() and tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize:
            raise BadCall(f"this {type(tensor).__name__} on {tensor.device} has no memory of its own")
        if _is_plain(tensor) and dtype in (None, tensor.dtype):
            return tensor
        _synchronize(tensor)
        device = tensor.device if self._gpu_aware and tensor.is_cuda else "cpu"
        staged = tensor.detach().to(device, dtype).resolve_conj().resolve_neg().contiguous()
        _synchronize(staged)
        return staged

    def stage_output(self, tensor: Tensor, dtype: Any = None) -> Tensor:
        """As `stage`, for a tensor that takes a result."""
        staged = self.stage(tensor, dtype)
        if staged is not tensor and any(not step and size > 1 for size, step in zip(tensor.shape, tensor.stride())):  # noqa: B905
            raise BadCall("an expanded tensor cannot take a result, since its elements share memory")
        return staged

    def apart(self, source: Tensor, *targets: Tensor) -> Tensor:
        """The source, copied if it overlaps a target. MPI forbids that, and FSDP gathers into its shard's tensor."""
        start, end = source.data_ptr(), source.data_ptr() + source.nbytes
        overlaps = any(start < other.data_ptr() + other.nbytes and other.data_ptr() < end for other in targets)
        return self.stage(source.detach().clone()) if overlaps else source

    def unstage(self, tensor: Tensor, staged: Tensor) -> None:
        if staged is not tensor and staged.data_ptr() != tensor.data_ptr():
            with torch.inference_mode():
                # A copy that also converts gets the sign of a negative view wrong.
                tensor.data.copy_(staged.view(tensor.shape).to(tensor.device, tensor.dtype))
            _synchronize(tensor)

    def whole(self, staged: Tensor, datatype: Any = None) -> list[Any]:
        return [self._buffer(staged.data_ptr(), staged.nbytes), datatype or self._mpi.BYTE]

    def pieces(self, staged: Tensor, datatype: Any = None) -> list[list[Any]]:
        address, size, datatype = staged.data_ptr(), staged.nbytes, datatype or self._mpi.BYTE
        return [[self._buffer(address + start, min(PIECE, size - start)), datatype] for start in range(0, size, PIECE)]

    def post(self, call: Any, staged: Tensor, *address: int) -> Any:
        """Start an Isend or Irecv of a tensor of any size, as one message."""
        if (size := staged.nbytes) <= PIECE:
            return call(self.whole(staged), *address)
        count, rest = divmod(size, PIECE)
        piece = self._mpi.BYTE.Create_contiguous(PIECE)
        datatype = self._mpi.Datatype.Create_struct([count, rest], [0, size - rest], [piece, self._mpi.BYTE]).Commit()
        try:
            return call([self._buffer(staged.data_ptr(), size), 1, datatype], *address)
        finally:
            piece.Free()
            datatype.Free()


def _synchronize(tensor: Tensor) -> None:
    """Waits for the tensor's GPU, since MPI knows nothing of streams."""
    if not tensor.is_cpu:
        torch.get_device_module(tensor.device).synchronize(tensor.device)


def _is_gpu_aware(module: Any) -> bool:
    if "CRAY MPICH" in module.Get_library_version():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    if not (torch.version.hip or torch.version.cuda):
        return False
    kinds = ("rocm", "hip") if torch.version.hip else ("cuda",)
    library = ctypes.CDLL(module.__file__)
    return any(getattr(library, f"MPIX_Query_{kind}_support", lambda: 0)() == 1 for kind in kinds)
