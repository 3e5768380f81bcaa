"""`os.putenv`: a variable that torch or CUDA has already read would be ignored without a word."""

import os
from collections.abc import Callable

READ_BY_TORCH = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "OMP_NUM_THREADS")
READ_BY_CUDA = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_ORDER")


def warn_of(names: tuple[str, ...], warn: Callable[[str], None]) -> None:
    in_effect = {name: os.environ.get(name) for name in names}
    putenv, pid = os.putenv, os.getpid()

    def checked_putenv(key: str | bytes, value: str | bytes) -> None:
        putenv(key, value)
        name = os.fsdecode(key)
        if in_effect.get(name, os.fsdecode(value)) != os.fsdecode(value) and os.getpid() == pid:
            os.putenv = putenv
            warn(
                f"warning: the program sets {name}, but torch has already started with the old value.\n"
                "fix: set it before the wrapper, or pass --no-dist-init"
            )

    os.putenv = checked_putenv  # type: ignore[assignment]  # os.environ calls it by this name
