"""An optimizer hook, for a program that was told that it has no group: it must not train until it has made one."""

import sys
from collections.abc import Callable
from typing import Any


def call(check: Callable[[], None]) -> Any:
    """Returns torch's handle for the hook."""
    torch = sys.modules["torch"]

    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():
            check()

    return sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(hook)
