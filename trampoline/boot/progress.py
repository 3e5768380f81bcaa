"""Whether this rank has completed a collective lately."""

import json
import os
import sys
from contextlib import suppress


def follow() -> None:
    """Call before any group exists. torch 2.8 has its flight recorder off; this size is the later default."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))


def mark() -> object:
    """A value that changes whenever a collective completes, or gloo sends or receives."""
    completed, posted = [], 0
    with suppress(Exception):  # torch is absent or half imported, or the program is changing its groups
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        for group in list(c10d._world.pg_map):
            if hasattr(group, "completed"):
                completed.append(group.completed())
            else:
                with suppress(RuntimeError):
                    posted += group._get_sequence_number_for_group()
        # torch's flight recorder knows what has completed. What it does not follow counts once it is posted.
        native = sys.modules["torch._C._distributed_c10d"]
        for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
            if dump := getattr(native, name, None):
                for status in json.loads(dump(False, False)).get("pg_status", {}).values():
                    completed.append(status["last_completed_collective"])
                    posted -= max(0, int(status["last_enqueued_collective"]))
    return completed, posted
