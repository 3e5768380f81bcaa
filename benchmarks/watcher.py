"""What the helpers cost while a job runs, and how soon they name a rank that fails.

Usage: slurm/cluster -N 2 python benchmarks/watcher.py
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

SRUN = ["srun", "--nodes=2", "--ntasks-per-node=2", "--time=10", "trampoline"]
FAULTS = {
    "exception": "1 / 0",
    "exit status": "sys.exit(3)",
    "segfault": "ctypes.string_at(0)",
    "SIGKILL": "os.kill(os.getpid(), 9)",
}
FAILING = """
import ctypes, os, sys, time
time.sleep(2)
if os.environ["RANK"] == "{rank}":
    print(time.time(), flush=True)
    {fault}
time.sleep(60)
"""


def helpers() -> dict[Path, str]:
    """The cluster has a PID namespace of its own, so these are all this launch's."""
    names = {process: (process / "comm").read_text().strip() for process in Path("/proc").glob("[0-9]*")}
    return {process: name for process, name in names.items() if name.startswith("trampoline-")}


def usage(process: Path) -> tuple[float, int, int]:
    """Private megabytes, nanoseconds on a CPU, and the number of turns there."""
    private = re.findall(r"Private_\w+:\s*(\d+)", (process / "smaps_rollup").read_text())
    nanoseconds, _, turns = map(int, (process / "schedstat").read_text().split())
    return sum(map(int, private)) * 1024 / 1e6, nanoseconds, turns


def idle_cost(seconds: int, *options: str) -> None:
    program = f"import time; print(flush=True); time.sleep({seconds + 8})"
    with subprocess.Popen([*SRUN, *options, sys.executable, "-c", program], stdout=subprocess.PIPE) as job:
        assert job.stdout and job.stdout.readline()
        time.sleep(3)
        names = helpers()
        before = {process: usage(process) for process in names}
        time.sleep(seconds)
        print(f"{seconds} idle seconds, {' '.join(options) or 'default options'}:")
        for process, name in names.items():
            (megabytes, nanoseconds, turns), (_, spent, had) = usage(process), before[process]
            print(f"  {name}  {megabytes:5.1f} MB  {(nanoseconds - spent) / 1e6:5.1f} ms CPU  {turns - had} wake-ups")
        job.communicate(timeout=60)


def time_to_summary(fault: str, rank: int) -> float:
    command = [*SRUN, "--grace=0", sys.executable, "-c", FAILING.format(rank=rank, fault=fault)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr
        seen = next(time.time() for line in job.stderr if re.search(f"rank {rank} on .* failed first", line))
        return seen - float(job.communicate(timeout=60)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--idle", type=int, default=60, metavar="SECONDS")
    args = parser.parse_args()

    idle_cost(args.idle)
    idle_cost(args.idle, "--stall-timeout=1h")
    print("seconds from the fault to its summary at srun:")
    for name, fault in FAULTS.items():
        print(f"  {name:12}" + "".join(f"  rank {rank}: {time_to_summary(fault, rank):.2f}" for rank in (0, 3)))


if __name__ == "__main__":
    main()
