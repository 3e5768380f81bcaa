"""Sharing a node's CPUs among its ranks."""

import math
from collections.abc import Iterable, Sequence

from ..system.files import read_text
from ..system.linux import cgroup_directories
from ..system.ranges import fold, unfold


def cores(cpus: Iterable[int], root: str = "/") -> list[list[int]]:
    """The hardware threads of each core, socket after socket."""
    found: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        directory = f"{root}/sys/devices/system/cpu/cpu{cpu}/topology"
        package = int(read_text(f"{directory}/physical_package_id") or 0)
        first_sibling = min(unfold(read_text(f"{directory}/thread_siblings_list")), default=cpu)
        found.setdefault((package, first_sibling), []).append(cpu)
    return [found[key] for key in sorted(found)]


def share(pool: Sequence[Sequence[int]], slot: int, sharers: int) -> list[int]:
    """One rank's CPUs of a pool: whole cores while they last, then single threads. Beyond that, ranks double up."""
    units = pool if len(pool) >= sharers else [[cpu] for core in pool for cpu in core]
    if len(units) < sharers:
        return list(units[slot % len(units)])
    start, end = slot * len(units) // sharers, (slot + 1) * len(units) // sharers
    return sorted(cpu for unit in units[start:end] for cpu in unit)


def pools(nearby: Iterable[str], allowed: Iterable[int]) -> list[str]:
    """For each GPU, its CPUs among those allowed. None, if the scheduler left some GPU without any."""
    found = [fold(set(unfold(cpus)).intersection(allowed)) for cpus in nearby]
    return found if all(found) else []


def quota(root: str = "/") -> int | None:
    """The cgroup's limit in CPUs, which the affinity does not show: "150000 100000" is 2."""
    limits = []
    for directory in cgroup_directories("cpu", root):
        v1 = " ".join(read_text(f"{directory}/cpu.cfs_{name}_us") for name in ("quota", "period"))
        limit, _, period = (read_text(f"{directory}/cpu.max") or v1).partition(" ")
        if limit.isdigit() and period.isdigit():
            limits.append(math.ceil(int(limit) / int(period)))
    return min(limits, default=None)
