"""`trampoline bench`: collectives timed over a range of sizes."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..boot.groups.wrappers import quietly
from ..errors import LaunchError
from ..options import Tool
from . import cases, plot
from .exchange import gather, spread

_LINE = "{:<15}{:<9}{:<9}{:>12}{:>12}{:>12}{:>12}{:>11}{:>11}  {}"
_HEAD = (
    "collective",
    "backend",
    "dtype",
    "bytes",
    "p50 us",
    "p75 us",
    "p95 us",
    "alg GB/s",
    "bus GB/s",
    "slowest",
)


def _sizes(settings: Tool) -> Iterator[int]:
    size = settings.begin_size
    while size <= (settings.end_size or max(1 << 24, settings.begin_size)):
        yield size
        size *= settings.step_factor


def bench(settings: Tool, best_device: Any, host: str, show: Callable[[str], None]) -> None:
    """Runs the benchmark in this rank. `show` prints a line on rank 0, and does nothing on the others."""
    ranks = dist.get_world_size()
    if settings.device not in (None, "cpu", best_device.type):
        raise LaunchError(
            f"--device {settings.device}: this rank has no such GPU.", "ask for one, or pass --device cpu", 2
        )
    if "pt2pt" in settings.collective and ranks < 2:
        raise LaunchError("pt2pt needs two ranks.", "srun -n2 trampoline bench ...", 2)
    if settings.plot and dist.get_rank() == 0:
        plot.check(settings.plot)
    device = torch.device("cpu") if settings.device == "cpu" else best_device
    groups = {} if settings.compare else {dist.get_backend(): None}
    for name in settings.compare or ():
        with quietly(name):
            groups[name] = dist.new_group(backend=name)
    hosts = gather(host)
    rows = []
    if not settings.json:
        show(_LINE.format(*_HEAD))
    for collective, dtype_name in itertools.product(settings.collective, settings.data_types):
        dtype = getattr(torch, dtype_name)
        counts = dict.fromkeys(
            cases.element_count(collective, size, dtype.itemsize, ranks) for size in _sizes(settings)
        )
        for count, (backend, group) in itertools.product(counts, groups.items()):
            row = {
                "collective": collective,
                "backend": backend,
                "dtype": dtype_name,
                "bytes": count * dtype.itemsize,
            }
            try:
                means = gather(_time(settings, collective, cases.build(collective, count, dtype, device, group), group))
            except RuntimeError as error:
                what = f"{collective} of {row['bytes']} bytes of {dtype_name} on {device.type} failed over {backend}"
                raise LaunchError(
                    f"{what}: {str(error).splitlines()[0]}", "try another backend, size or type"
                ) from None
            if means:
                rows.append(row | {"device": device.type} | summarize(collective, count * dtype.itemsize, means, hosts))
                show(json.dumps(rows[-1]) if settings.json else _format(rows[-1]))
    if settings.plot and rows:
        plot.draw(rows, settings.plot)
    spread(None)


def _time(settings: Tool, collective: str, case: cases.Case, group: Any) -> float | None:
    """This rank's mean time for one call, in microseconds. None if it takes no part."""
    device = case.source.device
    synchronize = torch.get_device_module(device).synchronize
    blocking = settings.blocking == "1"

    def repeat(times: int) -> None:
        works = []
        for _ in range(times):
            works.append(case.call(not blocking))
            if blocking and device.type != "cpu":
                synchronize()
        for work in filter(None, works):
            work.wait()
        synchronize()

    repeat(settings.warmup_iters)
    dist.barrier(group)
    start = time.perf_counter()
    repeat(settings.num_iters)
    mean = (time.perf_counter() - start) / settings.num_iters * 1e6
    dist.barrier(group)
    if settings.check == "1":
        case.source.copy_(cases.pattern(dist.get_rank(), case.source, case.source.numel()))
        repeat(1)
        if case.expected and not torch.equal(case.result, case.expected()):
            raise RuntimeError("the values are wrong")
    if collective == "pt2pt":
        return mean / 2 if case.expected else None
    return mean


def summarize(collective: str, size: int, means: Sequence[float | None], hosts: Sequence[str]) -> dict[str, Any]:
    """One row's percentiles, bandwidths and slowest rank, from each rank's mean time."""
    timed = {rank: mean for rank, mean in enumerate(means) if mean is not None}
    ordered = sorted(timed.values())

    def percentile(share: float) -> float:
        below, weight = divmod(share * (len(ordered) - 1), 1)
        low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
        return low + (high - low) * weight

    algorithm = size / percentile(0.5) / 1e3
    slowest = max(timed, key=timed.__getitem__)
    return {
        "world_size": len(means),
        "p50_us": percentile(0.5),
        "p75_us": percentile(0.75),
        "p95_us": percentile(0.95),
        "algbw_gbs": algorithm,
        "busbw_gbs": algorithm * cases.bus_factor(collective, len(means)),
        "slowest_rank": slowest,
        "slowest_host": hosts[slowest],
    }


def _format(row: dict[str, Any]) -> str:
    names = (row[key] for key in ("collective", "backend", "dtype", "bytes"))
    times = (f"{row[key]:.1f}" for key in ("p50_us", "p75_us", "p95_us"))
    rates = (f"{row[key]:.3f}" for key in ("algbw_gbs", "busbw_gbs"))
    return _LINE.format(*names, *times, *rates, f"rank {row['slowest_rank']} on {row['slowest_host']}")
