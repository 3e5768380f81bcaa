"""What supervision costs while a job runs, and how soon it names a rank that fails.

Usage: slurm/cluster -N 2 python benchmarks/supervisor.py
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


def usage(pid: str) -> tuple[float, float, int]:
    """Private megabytes, milliseconds on a CPU, and the number of turns there."""
    private = re.findall(r"Private_\w+:\s*(\d+)", Path("/proc", pid, "smaps_rollup").read_text())
    nanoseconds, _, turns = map(int, Path("/proc", pid, "schedstat").read_text().split())
    return sum(map(int, private)) * 1024 / 1e6, nanoseconds / 1e6, turns


def idle_cost(seconds: int, *options: str) -> None:
    program = f"import os, time; print(os.environ['RANK'], os.getppid(), os.getpid()); time.sleep({seconds + 6})"
    with subprocess.Popen([*SRUN, *options, sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        ours = {}
        for rank, supervisor, pid in sorted(job.stdout.readline().split() for _ in range(4)):
            (witness,) = set(Path("/proc", supervisor, "task", supervisor, "children").read_text().split()) - {pid}
            ours[rank] = supervisor, witness
        time.sleep(3)
        before = {rank: list(map(usage, pids)) for rank, pids in ours.items()}
        time.sleep(seconds)
        print(f"supervisor and witness over {seconds} idle seconds, {' '.join(options) or 'default options'}:")
        for rank, pids in ours.items():
            megabytes, spent, turns = map(sum, zip(*map(usage, pids), strict=True))
            _, spent_before, turns_before = map(sum, zip(*before[rank], strict=True))
            print(f"  rank {rank}: {megabytes:.1f} MB, {spent - spent_before:.1f} ms, {turns - turns_before} wake-ups")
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
