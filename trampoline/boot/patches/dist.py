"""The functions of `torch.distributed`, as the program sees them.

Until a default group exists, they answer as groups/answers.py says, and make the wrapper's at its first use. They also
put `--backend` and `--timeout` into the program's own calls, and let it name the wrapper's backends. `torch.compile`
traces torch's own functions, and never ours.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from ... import torch_compat
from ...options import Options

if TYPE_CHECKING:
    from ..groups.calls import RankGroups


originals: dict[str, Callable[..., Any]] = {}  # torch's own functions


class DistPatches:
    """Makes and installs the patches. A template does that before it forks, and so before there is a rank."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def answer_from(self, groups: Callable[[], "RankGroups"]) -> None:
        """`groups` gives the object that takes the rank's side of each call."""
        self._groups = groups

    def install(self) -> None:
        """Replaces the functions. Call it once `distributed_c10d` has run, before its names are copied or compiled."""
        c10d = torch_compat.c10d()
        patches = {
            "is_initialized": self._is_initialized(),
            "get_rank": self._from_plan(c10d.get_rank, lambda groups: groups.rank),
            "get_world_size": self._from_plan(c10d.get_world_size, lambda groups: groups.size),
            torch_compat.GROUP_SIZE: self._from_plan(vars(c10d)[torch_compat.GROUP_SIZE], lambda groups: groups.size),
            "get_backend": self._get_backend(c10d.get_backend),
        }
        handled = ["init_process_group", "destroy_process_group", "new_group", "barrier"]
        if self._options.round_robin > 1 or ":" in (self._options.backend or ""):
            handled.append("batch_isend_irecv")
        patches.update({name: self._handled_by_rank(name, vars(c10d)[name]) for name in handled})
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch.distributed")]
        for name, patch in patches.items():
            real = originals[name] = vars(c10d)[name]
            functools.update_wrapper(patch, real)
            torch_compat.run_eagerly(patch)
            for module in modules:
                if getattr(module, "__dict__", {}).get(name) is real:
                    vars(module)[name] = patch
        torch_compat.run_eagerly(self._get_world)
        torch_compat.replace_world_getter(self._get_world)

    def _is_initialized(self) -> Callable[..., Any]:
        def is_initialized() -> bool:
            if torch_compat.default_group() is not None:
                return True
            default, caller = self._groups().default, sys._getframe(1)
            module = caller.f_globals.get("__name__")
            if not default.is_pending or module == torch_compat.ERROR_LOGGER:
                return False
            if module == torch_compat.C10D:  # it raises on False
                return default.steps_in(caller)
            shows_group = default.answers.shows_group(caller)
            if shows_group and module == "torch.distributed.device_mesh":
                default.start()  # before the mesh picks a GPU
            return shows_group

        return is_initialized

    def _get_world(self, _: type) -> Any:
        """`group.WORLD`. torch's `_get_default_group` reads it too, so every use of the group comes here."""
        if torch_compat.default_group() is None:
            reader = sys._getframe(1)
            if torch_compat.needs_default_group(reader) or self._is_first_use(reader):
                self._groups().default.start()
        return torch_compat.default_group()

    def _is_first_use(self, reader: FrameType) -> bool:
        """Whether this read of WORLD needs the group. That of a module which is being imported does not."""
        if _is_importing(reader):
            return False
        default = self._groups().default
        return default.is_pending and not default.is_inherited and default.answers.makes_group_for_world(reader)

    def _from_plan(self, real: Callable[..., int], answer: Callable[["RankGroups"], int]) -> Callable[..., Any]:
        """A function such as `get_rank` that answers for the wrapper's group without making it."""
        torch = sys.modules["torch"]

        def ask(group: Any = None) -> int:
            if torch.compiler.is_dynamo_compiling() or not self._is_about_pending(group):
                return real(group)
            return answer(self._groups())

        return ask

    def _get_backend(self, real: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"]

        def get_backend(group: Any = None) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return real(group)
            if self._is_about_pending(group):
                return torch_compat.c10d().Backend(self._groups().default.backend())
            return self._groups().registry.public(real(group))

        return get_backend

    def _is_about_pending(self, group: Any) -> bool:
        return (
            group is None and torch_compat.default_group() is None and self._groups().default.steps_in(sys._getframe())
        )

    def _handled_by_rank(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        """The method of that name in RankGroups gets torch's function and the call."""
        signature = inspect.signature(real)

        def patched(*args: Any, **kwargs: Any) -> Any:
            return getattr(self._groups(), name)(real, dict(signature.bind(*args, **kwargs).arguments))

        return torch_compat.hide_from_dynamo(patched)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
