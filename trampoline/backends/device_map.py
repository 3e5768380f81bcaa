"""A device map such as `cpu:mpi,cuda:nccl`. torch's own takes no backend that is written in Python."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

from .composite import Composite, new_members


class ByDevice(Composite):
    """Gives each call to the member for its first tensor's type of device."""

    def __init__(self, backend: str, members: Mapping[str, Any], rank: int, size: int) -> None:
        super().__init__(backend, list(members.values()), rank, size)
        self._by_type = members

    def for_collective(self, arguments: Any) -> Any:
        return self._get_backend_group(_device_type(arguments) or "cpu")

    for_transfer = for_collective

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kinds = [kind for kind in (accelerator and accelerator.type, "cpu") if kind in self._by_type]
        return self.barrier_on([self._by_type[kind] for kind in kinds], *args, **kwargs)

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(kind) for kind in self._by_type]

    def _get_backend(self, device: Any) -> Any:
        return self._get_backend_group(device.type)._get_backend(device)

    def _get_backend_group(self, kind: str) -> Any:
        if kind not in self._by_type:
            raise RuntimeError(f"{self.name()} has no backend for the device type {kind}")
        return self._by_type[kind]


def _device_type(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return str(value.device.type)
    return next(filter(None, map(_device_type, value)), None) if isinstance(value, list | tuple) else None


def create(backend: str, names: Mapping[str, str], store: Any, rank: int, size: int, timeout: timedelta) -> ByDevice:
    """`names` has torch's name for each device type's backend."""
    members = new_members([f"{kind}:{name}" for kind, name in names.items()], store, rank, size, timeout)
    return ByDevice(backend, dict(zip(names, members, strict=True)), rank, size)
