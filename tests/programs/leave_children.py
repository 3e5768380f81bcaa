"""In the first attempt, each rank leaves a sleeping child and a daemon that ignores SIGTERM, and rank 1 is killed."""

import os
import signal
import subprocess
import time
from pathlib import Path

from kit import RANK, meet, show

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    Path(f"pids{RANK}").write_text(f"{os.getpid()} {child.pid} {daemon.pid}")
    meet()
    os.kill(os.getpid(), signal.SIGKILL) if RANK == 1 else time.sleep(600)
old = [pid for path in Path().glob("pids*") for pid in path.read_text().split()]
show(old=len(old), alive=[pid for pid in old if os.path.exists(f"/proc/{pid}")])
