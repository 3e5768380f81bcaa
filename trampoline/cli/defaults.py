"""Adding the files' defaults to what the user has typed. One that cannot apply to this launch is passed over."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import LaunchError
from ..launchers import slurm
from ..options import Options
from ..plan import command as commands
from ..plan import gpus, ignored_options
from . import combine
from .config import Defaults


def export(defaults: Defaults) -> dict[str, str]:
    """Sets the variables of the [env] tables that the user has not. Returns where each has its value from."""
    sources = {name: "environment" if name in os.environ else one.source for name, one in defaults.variables.items()}
    for name, one in defaults.variables.items():
        os.environ.setdefault(name, one.value)
    return sources


def nproc_per_node(defaults: Defaults, given: Mapping[str, Any], argv: list[str], after_dashes: bool) -> str | None:
    """The default for a line in torchrun's form, `trampoline train.py`. It must be known before that is translated."""
    default = defaults.options.get("nproc_per_node")
    is_script = given["module"] or (argv[0].endswith(".py") and not after_dashes)
    if not (default and is_script) or given["watch"] is False or given["rdzv_backend"] == "mpi":
        return None
    if "TORCHELASTIC_RUN_ID" in os.environ or (default.value in ("gpu", "xpu") and not gpus.count(os.environ)):
        return None
    return str(default.value)


def apply(defaults: Defaults, options: Options, argv: list[str]) -> Options:
    """Where two defaults rule each other out, the one that was set later holds."""
    names = [name for name in reversed(defaults.options) if name != "nproc_per_node" and name not in options.typed]
    if not names:
        return options
    try:
        command = commands.find(argv)
    except LaunchError:  # the launch reports that
        return options
    for name in sorted(names, key=lambda name: name == "log_dir"):  # that one depends on `watch`
        fields = combine.fields(name, defaults.options[name].value, is_typed=False)
        candidate = replace(options, **fields, defaulted=(*options.defaulted, name))
        if _can_apply(name, candidate, command) and not combine.conflict(candidate):
            options = candidate
    return options


def _can_apply(name: str, options: Options, command: commands.Command) -> bool:
    """Whether this node, job and command allow the value that `options` has. boot/defaults.py judges the Python."""
    match name:
        case "interface":
            return bool(options.interface) and not options.local_addr
        case "bind":
            return options.bind != "gpu" or bool(gpus.nearby_cpus(os.environ))
        case "virtual_local_rank":
            return gpus.count(os.environ) != 0 and not command.launcher
        case "backend":
            return command.boots and ("nccl" not in (options.backend or "") or gpus.has_any(os.environ))
        case "watch":
            return bool(options.watch) or set(options.typed).isdisjoint(ignored_options.NEED_SUPERVISOR)
        case "dist_init" | "mpi_init" | "max_restarts" | "resume_args":
            return command.boots
        case "max_requeues" | "save_signal":
            return command.boots and slurm.is_batch_job(os.environ) and bool(shutil.which("scontrol"))
        case "health_check" | "wrap":
            return command.boots and bool(shutil.which(getattr(options, name)[0]))
        case "log_dir" | "report" | "tee" | "redirects" | "show_ranks" | "local_ranks_filter":
            return command.boots and options.watch is not False
    return True
