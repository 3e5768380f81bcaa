"""The memory and use of each rank's GPU, for `status`. NVML is asked once for the task."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..plan import gpus
from ..protocol import messages as m
from ..system import nvml, processes
from ..system.commands import Commands, Outcome


class GpuReading:
    """Holds snapshots back until NVML has answered or `seconds` have passed, and then gives them to `send`."""

    def __init__(self, commands: Commands, seconds: float, send: Callable[[m.Message], None]) -> None:
        self._send = send
        self._gpus: list[dict[str, Any]] | None = None
        self._held: list[tuple[int, m.Plan | None, m.Snapshot]] = []
        commands.start([sys.executable, "-I", "-S", nvml.__file__], os.environ, seconds, self._answered)

    def add(self, pid: int, plan: m.Plan | None, snapshot: m.Snapshot) -> None:
        if self._gpus is None:
            self._held.append((pid, plan, snapshot))
        elif gpu := _in_use(self._gpus, pid) or _planned(self._gpus, plan):
            use = m.GpuUse(gpu["memory_bytes"], gpu["total_memory_bytes"], gpu["percent"])
            self._send(replace(snapshot, gpu=use))
        else:
            self._send(snapshot)

    def _answered(self, outcome: Outcome) -> None:
        self._gpus = []
        with suppress(ValueError):
            self._gpus = json.loads(outcome.output)
        for held in self._held:
            self.add(*held)


def _in_use(found: list[dict[str, Any]], pid: int) -> dict[str, Any] | None:
    """The GPU on which the rank, or a child of it, has the most memory. In a container, NVML's pids may match none."""
    sizes = {
        index: size
        for index, gpu in enumerate(found)
        for user, size in sorted(gpu["users"], key=lambda pair: pair[1])
        if pid in processes.lineage(user)
    }
    return found[max(sizes, key=sizes.__getitem__)] if sizes else None


def _planned(found: list[dict[str, Any]], plan: m.Plan | None) -> dict[str, Any] | None:
    """The GPU that the wrapper has given the rank."""
    mask = {**os.environ, **(plan.variables if plan else {})}.get(gpus.CUDA)
    if mask is not None:
        names = [(str(index), gpu) for index, gpu in enumerate(found)]
        entries = gpus.entries(mask)
        found = [gpu for entry in entries for index, gpu in names if entry == index or gpu["uuid"].startswith(entry)]
    return found[plan.gpu_slot % len(found)] if plan and found else None
