"""Telling the supervisor that collectives still complete, for --stall-timeout."""

import os
import time
from contextlib import suppress

from ..ipc.messages import Progress
from . import torch_compat
from .client import SupervisorClient, start_thread


def enable_flight_recorder() -> None:
    """Call before any group exists. torch 2.8 has its flight recorder off; this size is the later default."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))


def follow(client: SupervisorClient, timeout: float) -> None:
    def report() -> None:
        seen = None
        while client.is_connected:
            if (now := _mark()) != seen:
                seen = now
                client.send(Progress())
            time.sleep(min(1.0, timeout / 4))

    start_thread(report)


def _mark() -> object:
    """A value that changes whenever a collective completes, or gloo sends or receives."""
    completed, posted = [], 0
    with suppress(Exception):  # torch is absent or half imported, or the program is changing its groups
        for group in torch_compat.groups():
            if hasattr(group, "completed"):
                completed.append(group.completed())
            else:
                with suppress(RuntimeError):
                    posted += torch_compat.posted_operations(group)
        # torch's flight recorder knows what has completed. What it does not follow counts once it is posted.
        for status in torch_compat.flight_recorder_status():
            completed.append(status["last_completed_collective"])
            posted -= max(0, int(status["last_enqueued_collective"]))
    return completed, posted
