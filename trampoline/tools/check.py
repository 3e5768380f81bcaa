"""`trampoline check`: what each node has, what is wrong, and a real all_reduce."""

import importlib.util
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..boot.mpi.library import loaded
from ..boot.mpi.world import Mpi
from ..errors import LaunchError
from ..options import Setting
from ..plan.dry_run import by_name
from ..protocol.messages import BootConfig, Plan
from ..system import network
from ..system.ranges import fold, fold_hosts
from ..system.tables import align
from .exchange import gather, spread

Node = dict[str, Any]

_COLUMNS = ("interface", "cpus", "gpus", "torch", "mpi", "libmpi")  # nodes that agree in these share a row


def check(config: BootConfig, plan: Plan, mpi: Mpi, gpu: Any, device: Any, show: Callable[[str], None]) -> None:
    """Runs the check in this rank. `show` prints a line on rank 0, and does nothing on the others."""
    as_json = bool(config.tool and config.tool.json)
    options = config.options
    ranks = gather(_facts(config, plan, mpi, gpu))
    nodes = _nodes(ranks)
    if not as_json:
        show(table(nodes))  # before the all_reduce, which may be what hangs
        if settings := [*options.settings, *options.variables]:
            show(f"\n{settings_table(settings)}\n")
    problems = [{"fatal": False, "cause": cause, "fix": fix} for cause, fix in warnings(ranks)]
    fix = "open the ports between the nodes, or name another --interface or --backend"
    faults = [fault for fault in gather(_all_reduce(config, device)) if fault]
    problems += [{"fatal": True, "cause": fault, "fix": fix} for fault in faults[:1]]
    backend = dist.get_backend()
    if as_json:
        result = {
            "ok": not faults,
            "launcher": config.launcher,
            "backend": backend,
            "world_size": config.size,
            "options": by_name(options.settings),
            "variables": by_name(options.variables),
        }
        show(json.dumps({**result, "nodes": nodes, "problems": problems}))
    else:
        for problem in problems:
            show(f"{'error' if problem['fatal'] else 'warning'}: {problem['cause']}\nfix: {problem['fix']}")
        if not faults:
            show(f"ok: all_reduce over {backend} is right on {config.size} ranks ({config.launcher})")
    spread(None)
    if faults:
        raise SystemExit(1)


def _facts(config: BootConfig, plan: Plan, mpi: Mpi, gpu: Any) -> dict[str, Any]:
    """What this rank can tell of its node and its libraries."""
    mpi_error = ""
    if config.options.mpi_init is not False and importlib.util.find_spec("mpi4py"):
        try:
            mpi.load()
        except LaunchError as error:
            mpi_error = str(error).replace("MPI is needed, but", "a program that uses mpi4py would stop:")
    paths = loaded(r"libmpi(?:ch|_cray|_gnu\w*|_abi)?")
    module = gpu and torch.get_device_module(gpu)
    return {
        "host": config.node,
        "rank": config.rank,
        "address": plan.address,
        "interface": os.environ.get("GLOO_SOCKET_IFNAME") or network.interfaces().get(plan.address, ""),
        "cpus": sorted(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "gpu": f"{module.get_device_name(gpu)}|{getattr(module.get_device_properties(gpu), 'uuid', gpu)}"
        if gpu
        else "",
        "torch": str(torch.__version__),
        "mpi": mpi.library,
        "libmpi": paths[0] if paths else "",
        "mpi_error": mpi_error,
        "mpi_fix": mpi.advice() if mpi.library and not mpi.started and config.size > 1 else "",
    }


def _all_reduce(config: BootConfig, device: Any) -> str:
    """What went wrong, if anything did."""
    values = torch.full((1024,), config.rank + 1, dtype=torch.int64, device=device)
    where = f"on rank {config.rank} on {config.node}"
    try:
        dist.all_reduce(values)
        expected = config.size * (config.size + 1) // 2
        wrong = values[values != expected].tolist()
    except RuntimeError as error:
        return f"all_reduce failed {where}: {str(error).splitlines()[0]}"
    return f"all_reduce gave {wrong[0]} instead of {expected} {where}." if wrong else ""


def _by(key: str, rows: list[dict[str, Any]]) -> dict[Any, list[dict[str, Any]]]:
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _nodes(ranks: list[dict[str, Any]]) -> list[Node]:
    """The ranks' facts, merged by host."""
    nodes = []
    for host, here in _by("host", ranks).items():
        texts = ("address", "interface", "torch", "mpi", "libmpi")
        node: Node = {"host": host, "ranks": [rank["rank"] for rank in here]}
        node |= {column: " / ".join(filter(None, _by(column, here))) for column in texts}
        node["cpus"] = len({cpu for rank in here for cpu in rank["cpus"]})
        node["gpus"] = [gpu.partition("|")[0] for gpu in _by("gpu", here) if gpu]
        nodes.append(node)
    return nodes


def table(nodes: list[Node]) -> str:
    alike: dict[tuple[str, ...], list[Node]] = {}
    for node in nodes:
        gpus = ", ".join(f"{node['gpus'].count(name)} x {name}" for name in dict.fromkeys(node["gpus"]))
        alike.setdefault(tuple(str({**node, "gpus": gpus}[column] or "-") for column in _COLUMNS), []).append(node)
    rows: list[tuple[str, ...]] = [("nodes", "ranks", "addresses", *_COLUMNS)]
    for shared, group in alike.items():
        ranks = fold(rank for node in group for rank in node["ranks"])
        hosts, addresses = (fold_hosts(node[column] for node in group) for column in ("host", "address"))
        rows.append((hosts, ranks, addresses, *shared))
    return align(rows)


def settings_table(settings: Sequence[Setting]) -> str:
    rows = [(one.name, one.value, one.source + ("" if one.applies else " (does not apply)")) for one in settings]
    return align([("setting", "value", "from"), *rows])


def warnings(ranks: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Causes and fixes of what would not stop a torch-only job."""
    for library in ("torch", "mpi"):
        if len(builds := _by(library, ranks)) > 1:
            where = "; ".join(f"{build or 'none'} on {fold_hosts(_by('host', some))}" for build, some in builds.items())
            yield f"the {library} builds differ: {where}.", "load the same environment on every node"
    if len(ranks) == 1:
        fix = "start it under srun or mpirun; a container must keep the launcher's variables (no --cleanenv)"
        yield "this is a world of one, so nothing between ranks was checked.", fix
    for error in filter(None, _by("mpi_error", ranks)):
        yield error.partition("\nfix: ")[::2]
    for fix, some in _by("mpi_fix", ranks).items():
        if fix:
            yield f"{some[0]['mpi']} does not fit this launch, so a program that uses mpi4py would stop.", fix
    hosts = _by("host", ranks)
    crowded = [
        host
        for host, here in hosts.items()
        if sum(rank["threads"] for rank in here) > len({cpu for rank in here for cpu in rank["cpus"]})
    ]
    if crowded:
        fix = "ask for more with --cpus-per-task, or lower OMP_NUM_THREADS"
        yield f"on {fold_hosts(crowded)}, the ranks have more threads than CPUs.", fix
