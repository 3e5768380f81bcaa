"""Prints what NVML says of this node's GPUs, as JSON. It runs as a script, since a call to a failing driver can hang.

PyPI's binding is not used: wherever that is installed, torch imports it in every rank.
"""

import ctypes
import json
from typing import Any

_MAX_PROCESSES = 256


class _Process(ctypes.Structure):
    _fields_ = [("pid", ctypes.c_uint), ("memory_bytes", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2)]


def _succeeds(nvml: ctypes.CDLL, function: str, *arguments: object) -> bool:
    return hasattr(nvml, function) and getattr(nvml, function)(*arguments) == 0


def _describe(nvml: ctypes.CDLL, index: int) -> dict[str, Any]:
    """One GPU. A figure that the driver does not give is None."""
    gpu, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    memory, rates = (ctypes.c_ulonglong * 3)(), (ctypes.c_uint * 2)()  # total, free and used; cores and memory
    count, users = ctypes.c_uint(_MAX_PROCESSES), (_Process * _MAX_PROCESSES)()
    _succeeds(nvml, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(gpu))
    _succeeds(nvml, "nvmlDeviceGetUUID", gpu, uuid, len(uuid))
    has_memory = _succeeds(nvml, "nvmlDeviceGetMemoryInfo", gpu, memory)
    has_rates = _succeeds(nvml, "nvmlDeviceGetUtilizationRates", gpu, rates)
    has_users = _succeeds(nvml, "nvmlDeviceGetComputeRunningProcesses_v3", gpu, ctypes.byref(count), users)
    return {
        "uuid": uuid.value.decode(),
        "memory_bytes": memory[2] if has_memory else None,
        "total_memory_bytes": memory[0] if has_memory else None,
        "percent": rates[0] if has_rates else None,
        "users": [(one.pid, one.memory_bytes) for one in users[: count.value]] if has_users else [],
    }


def main() -> None:
    nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    if _succeeds(nvml, "nvmlInit_v2") and _succeeds(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count)):
        print(json.dumps([_describe(nvml, index) for index in range(count.value)]))


if __name__ == "__main__":
    main()
