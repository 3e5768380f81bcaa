"""From the backend that a user names to the name that torch knows it by."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .. import torch_compat
from ..errors import LaunchError
from ..options import Options
from .mpi_handle import MpiHandle

# Backends that register themselves on import.
_MODULES = {
    "smddp": "smdistributed.dataparallel.torch.torch_smddp",
    "ccl": "oneccl_bindings_for_pytorch",
    "ucc": "torch_ucc",
}


class BackendRegistry:
    """Registers the wrapper's backends with torch when they are first named. `abort` ends a rank that is stuck."""

    def __init__(self, options: Options, mpi: MpiHandle, abort: Callable[[LaunchError], object]) -> None:
        self._options, self._mpi, self._abort = options, mpi, abort
        self._public: dict[str, str] = {}  # torch refuses "mpi" where it lacks its own, so ours has another name

    def public(self, name: Any) -> Any:
        """The name that the program knows a backend by."""
        return self._public.get(name, name)

    def has_groups(self, backends: Iterable[str]) -> bool:
        """Whether any of these names of torch's stands for a backend of ours."""
        return any(name in self._public for name in backends)

    def for_default_group(self, backend: str) -> str:
        """torch's name for the default group's backend, with --import and --round-robin applied."""
        for module in self._options.imports:
            _load(module, f"--import {module}")
        name, count = self.resolve(backend) if backend else "", self._options.round_robin
        if count == 1:
            return name
        if backend == "smddp":
            raise LaunchError("smddp allows no second group beside its own.", "leave out --round-robin")
        from .round_robin import create

        return self._register(f"round_robin_{len(self._public)}", backend, partial(create, name, backend, count))

    def unusable(self, backend: str, unusable_reason: str) -> str:
        from .unusable import Unusable

        return self._register("unusable", backend, partial(Unusable, unusable_reason))

    def resolve(self, backend: str) -> str:
        """torch's name for a backend, or for a device map such as "cpu:gloo,cuda:nccl"."""
        parts = {part.rpartition(":")[2] for part in backend.split(",")}
        ours = [name for name in sorted(parts) if not self._is_torchs(name)]
        if not ours:
            return backend
        if absent := [name for name in ours if name not in ("mpi", "ucc")]:
            raise self._absent(absent[0])
        if len(parts) == 1:
            return self._over_mpi(ours[0])
        from .device_map import create

        pairs = (part.partition(":")[::2] for part in backend.split(","))
        names = {device: self._over_mpi(name) if name in ours else name for device, name in pairs}
        return self._register(f"map_{len(self._public)}", backend, partial(create, backend, names))

    def _is_torchs(self, name: str) -> bool:
        """Whether torch or a plug-in has a backend of that name that works here."""
        import torch
        import torch.distributed as dist

        if name == "nccl":
            return bool(dist.is_nccl_available() and torch.cuda.is_available())
        built_in = getattr(dist, f"is_{name}_available", None) if name in dist.Backend.backend_list else None
        if built_in and built_in():
            return True
        module = _MODULES.get(name)
        if module and not torch_compat.is_plugin(name) and _is_installed(module):
            _load(module, f"the backend {name}")
        return torch_compat.is_plugin(name) or (not built_in and name in dist.Backend.backend_list)

    def _over_mpi(self, name: str) -> str:
        if f"trampoline_{name}" in self._public:
            return f"trampoline_{name}"
        if name == "ucc":
            from . import ucc

            ucc.check_library(self._mpi)
        module = self._mpi.require()
        from .mpi_group import create

        scope = ucc.start(module) if name == "ucc" else None
        return self._register(name, name, partial(create, module, name, scope, self._abort))

    def _register(self, label: str, public: str, create: Callable[..., object]) -> str:
        import torch.distributed as dist

        name = f"trampoline_{label}"
        defaults = dict(dist.Backend.default_device_backend_map)
        dist.Backend.register_backend(name, create, devices=["cpu", "cuda", "xpu"])
        dist.Backend.default_device_backend_map.update(defaults)
        torch_compat.skip_flight_recorder(name)
        self._public[name] = public
        return name

    def _absent(self, name: str) -> LaunchError:
        """The error for a backend that is not available, with those that are."""
        import torch.distributed as dist

        known = dict.fromkeys([*dist.Backend.backend_list, *_MODULES])
        here = [one for one in known if one not in ("undefined", "fake", *self._public) and self._is_torchs(one)]
        if _is_installed("mpi4py") and "mpi" not in here:
            here.append("mpi")
        if "ucc" not in here and self._mpi.started:
            from .ucc import is_built_in

            if is_built_in(self._mpi.load()):
                here.append("ucc")
        needs = f"install {_MODULES[name]}" if name in _MODULES else "--import the module that registers it"
        if name in ("nccl", "xccl"):
            needs = "give the job a GPU, and a torch built for it"
        return LaunchError(
            f"the backend {name!r} is not available here. These are: {', '.join(here)}.",
            f"pick one, or {needs}",
        )


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _load(module: str, needed_for: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        cause = f"{needed_for}: cannot import {module} ({error})."
        raise LaunchError(cause, "install it for the program's Python, or add its directory to PYTHONPATH") from None
