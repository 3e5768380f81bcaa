"""Shows what a program can see of how it was started, and has `@record` write its error file."""

import contextlib
import json
import os
import sys

from kit import RANK
from torch.distributed.elastic.multiprocessing.errors import record

SAME = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE ROLE_NAME
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_SIGNALS_TO_HANDLE TORCH_NCCL_ASYNC_ERROR_HANDLING
    CUDA_VISIBLE_DEVICES
"""

with contextlib.suppress(ZeroDivisionError):
    record(lambda: 1 / 0)()
with open(os.environ["TORCHELASTIC_ERROR_FILE"]) as file:
    recorded = json.load(file)["message"]["message"]
os.unlink(file.name)
seen = {
    "values": {name: os.environ[name] for name in [*SAME.split(), *os.environ.get("ALSO", "").split()]},
    "names": sorted(name for name in os.environ if name.startswith(("TORCHELASTIC_", "MASTER_", "PMI"))),
    "argv": sys.argv,
    "path": sys.path[0],
    "unbuffered": sys.stdout.write_through,
    "recorded": recorded,
}
with open(f"seen-{RANK}.json", "w") as file:
    json.dump(seen, file)
