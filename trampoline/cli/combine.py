"""From the flags' values to one Options, and the combinations that are refused."""

import os
from dataclasses import replace
from typing import Any

from ..errors import LaunchError
from ..options import MAX_RANKS, Options
from ..system import network

_SWEEP_LOGS = "trampoline-logs"


def to_options(given: dict[str, Any]) -> Options:
    """Takes the wrapper's own values out of `given`. Those of a subcommand stay there."""
    if given["max_restarts"] is None:
        given["max_restarts"] = given["spare_nodes"]
    own = {name: given.pop(name) for name in Options.__dataclass_fields__ if name in given}
    typed = {name: value for name, value in own.items() if value not in (None, (), [])}
    values: dict[str, Any] = {}
    for name, value in typed.items():
        values |= fields(name, value, is_typed=True)
    options = Options(**values, typed=tuple(typed))
    if error := conflict(options):
        raise error
    return options


def fields(name: str, value: Any, is_typed: bool) -> dict[str, Any]:
    """The fields of Options that one flag's value sets."""
    match name:
        case "imports":
            return {name: [module for modules in value for module in modules]}
        case "stall_timeout":
            return {name: value or None}
        case "save_signal":
            return {name: value[0], "save_time": value[1] or Options.save_time}
        case "interface" if is_typed and len(value) == 1:
            return {name: value[0]}
        case "interface":
            return {name: network.first_usable(value), "prefers_interface": True}
    return {name: value}


def conflict(options: Options) -> LaunchError | None:
    """The error for options that rule each other out, if any do."""
    if options.independent and (flag := _ruled_out_by_a_sweep(options)):
        return LaunchError(f"--independent rules out {flag}.", "leave out one of them", 2)
    if options.mpi_init is False and "mpi" in (options.backend, options.rdzv_backend):
        return LaunchError("--no-mpi-init rules out --backend mpi and --rdzv-backend mpi.", "leave out one of them", 2)
    if options.watch is False and (options.stall_timeout or options.needs_supervisor):
        cause = "--no-watch turns off the supervisor, which --stall-timeout, --nproc-per-node, --max-restarts"
        return LaunchError(f"{cause} and the options for long jobs and for output need.", "leave out --no-watch", 2)
    if options.rdzv_backend == "mpi" and options.needs_supervisor:
        cause = (
            "--rdzv-backend mpi rules out --nproc-per-node, --max-restarts and the options for long jobs and output."
        )
        return LaunchError(cause, "meet at --rdzv-endpoint HOST instead", 2)
    return None


def _ruled_out_by_a_sweep(options: Options) -> str | None:
    flags = {
        "--no-watch": options.watch is False,
        "--max-restarts": options.max_restarts and not options.spare_nodes,
        "--spare-nodes": options.spare_nodes,
        "--nnodes with a range": options.min_nodes,
        "--max-requeues": options.max_requeues,
        "--rdzv-backend mpi": options.rdzv_backend == "mpi",
    }
    return next((flag for flag, is_set in flags.items() if is_set), None)


def with_logs_for_a_sweep(options: Options) -> Options:
    """Each trial gets a log. Unless the user has said where output goes, it also stays on the console."""
    if options.log_dir or not options.independent:
        return options
    return replace(options, log_dir=os.path.abspath(_SWEEP_LOGS), show_ranks=options.show_ranks or f"0-{MAX_RANKS - 1}")
