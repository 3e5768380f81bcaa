"""How MPI carries out each of torch's reductions on each dtype."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import BadCall

# MPI has no 16-bit floats, so they are reduced in 32 bits and rounded once.
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int8}
_SATURATING = (torch.int8, torch.uint8, torch.int16)  # Open MPI's AVX code clamps their sums, where torch wraps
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
_OF_COMPLEX = {"SUM": "SUM", "AVG": "SUM", "PREMUL_SUM": "SUM", "PRODUCT": "PROD"}
_OF_FLOATS = _OF_COMPLEX | {"MIN": "MIN", "MAX": "MAX"}
_BITWISE = {name: name for name in ("BAND", "BOR", "BXOR")}
_OF_BOOLS = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"} | _BITWISE


@dataclass(frozen=True)
class Reduction:
    """One reduction on one dtype: MPI's part, and what comes before and after it."""

    name: str  # torch's
    dtype: Any  # the one to reduce in
    datatype: Any
    operation: Any

    def prepared(self, data: Tensor, op: Any) -> Tensor:
        if self.name != "PREMUL_SUM":
            return data
        factor = op.__getstate__()[1]
        return (data.detach() * (factor.to(data.device) if isinstance(factor, Tensor) else factor)).to(data.dtype)

    def finished(self, total: Tensor, ranks: int) -> Tensor:
        if self.name != "AVG":
            return total
        exact = total.is_floating_point() or total.is_complex()
        return total.detach().div(ranks, rounding_mode=None if exact else "trunc")


def reduction(module: Any, dtype: Any, op: Any) -> Reduction:
    name, wide = op.op.name, _WIDER.get(dtype, dtype)
    if dtype is torch.bool or dtype.is_complex:
        operations = _OF_BOOLS if dtype is torch.bool else _OF_COMPLEX
    else:
        operations = _OF_FLOATS if dtype.is_floating_point else _OF_FLOATS | _BITWISE
    if wide not in _TYPES or name not in operations:
        raise BadCall(f"cannot apply {name} to {dtype}")
    if dtype in _SATURATING and operations[name] == "SUM":
        wide = torch.int32
    return Reduction(name, wide, getattr(module, _TYPES[wide]), getattr(module, operations[name]))
