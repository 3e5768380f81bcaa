"""What torchrun's command line means, where it is more than another name for an option of ours."""

import os
import shutil
from contextlib import suppress
from typing import Any

from ..errors import LaunchError
from ..plan import command as commands

_STARTS_RANKS = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "standalone")
_UNSUPPORTED = {  # the value that asks for nothing, and what happens to any other
    "event_log_handler": ("null", "no events are logged; see --report"),
    "logs_specs": ("default", "logs keep the wrapper's layout"),
    "duplicate_stdout_filters": ("", "no filtered copy is written"),
    "duplicate_stderr_filters": ("", "no filtered copy is written"),
}


def heeds_pet_variables(given: dict[str, Any], argv: list[str]) -> bool:
    """Whether PET_<NAME> is for the wrapper. Under an outer torchrun it is not, nor before a script that runs one."""
    if given["watch"] is False or given["rdzv_backend"] == "mpi" or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    if not any(name.startswith("PET_") for name in os.environ):
        return False
    if given["module"] or given["no_python"] or argv[0].endswith(".py") or os.environ.get("PET_NO_PYTHON"):
        return True
    with suppress(LaunchError):
        command = commands.find(argv)
        return command.boots
    return True


def translate(given: dict[str, Any], argv: list[str], after_dashes: bool) -> list[str]:
    """Replace torchrun's own values in `given` by those of Options. Returns the command to run."""
    starts_ranks = any(given[name] is not None and given[name] is not False for name in _STARTS_RANKS)
    warnings = [
        f"--{name.replace('_', '-')} is not supported: {effect}."
        for name, (nothing, effect) in _UNSUPPORTED.items()
        if (given.pop(name) or nothing) != nothing
    ]
    given["min_nodes"], given["nnodes"] = given["nnodes"] or (None, None)
    if given.pop("standalone"):
        given.update(nnodes=1, min_nodes=None, rdzv_backend=None, rdzv_endpoint=None)
    if mode := given.pop("numa_binding"):
        given["bind"] = given["bind"] or "gpu"
        if mode != "exclusive":
            warnings.append(f"--numa-binding {mode} binds as --bind {given['bind']} does.")
    shutdown_timeout = given.pop("shutdown_timeout")
    if given["kill_after"] is None:
        given["kill_after"] = shutdown_timeout
    for name in ("monitor_interval", "start_method"):  # a failure is seen at once, and a script has no start method
        del given[name]
    signals = given.pop("signals_to_handle")  # all are passed on
    if starts_ranks:
        given["nproc_per_node"] = given["nproc_per_node"] or "1"
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = signals or "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
        conf = given["rdzv_conf"] or {}
        with suppress(KeyError, ValueError):
            given["init_timeout"] = given["init_timeout"] or max(1, int(conf.get("join_timeout") or conf["timeout"]))
    given["warnings"] = warnings
    return _command(given, argv, starts_ranks, after_dashes)


def _command(given: dict[str, Any], argv: list[str], starts_ranks: bool, after_dashes: bool) -> list[str]:
    """The command, with a Python before it where torchrun would put one."""
    module, no_python, run_path = (given.pop(name) for name in ("module", "no_python", "run_path"))
    if module and no_python:
        raise LaunchError("-m and --no-python rule each other out.", "leave out one of them", 2)
    if module or run_path or (not no_python and _is_script(argv[0], starts_ranks, after_dashes)):
        flags = ["-u", "-m"] if module else ["-u"]
        return [os.environ.get("PYTHON_EXEC") or commands.default_python(), *flags, *argv]
    return argv


def _is_script(name: str, starts_ranks: bool, after_dashes: bool) -> bool:
    """Whether the name is for Python to run. What can run as a command does, except any *.py in a torchrun line."""
    if not starts_ranks:
        return name.endswith(".py") and os.path.isfile(name) and not (after_dashes or shutil.which(name))
    return name.endswith(".py") or (os.path.exists(name) and not shutil.which(name))
