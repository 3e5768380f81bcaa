"""The job that soak_nodes.py launches. Each rank locks its own file, and numbers its steps in it."""

import fcntl
import os
import socket
import sys
import time
from pathlib import Path

STEPS = 60

rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
with open(f"steps-{rank}", "a+", buffering=1) as steps:
    fcntl.flock(steps, fcntl.LOCK_EX | fcntl.LOCK_NB)
    steps.seek(0)
    step = len(steps.readlines()) if "--resume" in sys.argv else 0
    Path(f"up-{attempt}-{rank}").touch()
    while step < STEPS or not Path("finish").exists():
        if Path(f"crash-{socket.gethostname()}").exists():
            sys.exit(3)
        if step < STEPS:
            steps.write(f"{step}\n")
            step += 1
        time.sleep(0.03)
