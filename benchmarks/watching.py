"""What watching adds to a DDP step. A watched job and an unwatched one take short turns; the idle one is stopped.

Usage: python benchmarks/watching.py
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import Times, paired

STEPS = 5
WARM_UP = 12  # turns, in which a rank still samples its waiting without a rest


def be_rank() -> None:
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, TensorDataset
    from transformer import milliseconds, stepper, transformer

    train, batches = (
        stepper(DistributedDataParallel(transformer())),
        iter(DataLoader(TensorDataset(torch.ones(1 << 20)))),
    )

    def step() -> None:
        next(batches)
        train()

    os.write(1, f"{os.getpid()}\n".encode())
    while True:
        order = [dist.get_rank() == 0 and sys.stdin.readline()]
        dist.broadcast_object_list(order)
        if not order[0]:
            return
        spent = milliseconds(step, STEPS)
        if dist.get_rank() == 0:
            print(spent, flush=True)


class Job:
    def __init__(self, *options: str) -> None:
        command = ["mpiexec", "-n", "2", "trampoline", *options, "--", sys.executable, __file__, "--rank"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.pids = [int(self._read()) for _ in range(2)]

    def signal(self, number: int) -> None:
        for pid in self.pids:
            os.kill(pid, number)

    def turn(self) -> float:
        self.signal(signal.SIGCONT)
        print("go", file=self.process.stdin)
        spent = self._read()
        self.signal(signal.SIGSTOP)
        return spent

    def our_seconds(self) -> float:
        """On a CPU, for one rank: its supervisor, and the thread that shows as `trampoline`."""
        pid = self.pids[0]
        supervisor = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
        threads = [one for one in Path(f"/proc/{pid}/task").iterdir() if (one / "comm").read_text() == "trampoline\n"]
        return (
            sum(int((one / "schedstat").read_text().split()[0]) for one in (*threads, Path("/proc", supervisor))) / 1e9
        )

    def _read(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=4, help="of jobs")
    parser.add_argument("--turns", type=int, default=30, help="for each job")
    args = parser.parse_args()

    times: Times = {"watched": [], "unwatched": []}
    ours = running = 0.0
    for _ in range(args.pairs):
        jobs = {"watched": Job(), "unwatched": Job("--no-watch")}
        for job in [*jobs.values()] * WARM_UP:
            job.turn()
        ours -= jobs["watched"].our_seconds()
        for index in range(args.turns):
            for name in sorted(jobs, reverse=index % 2 == 1):
                start = time.monotonic()
                times[name].append(jobs[name].turn())
                running += (time.monotonic() - start) * (name == "watched")
        ours += jobs["watched"].our_seconds()
        for job in jobs.values():
            job.signal(signal.SIGCONT)
            job.process.communicate(timeout=60)
    print(", ".join(f"{name} {statistics.median(own):.1f} ms" for name, own in times.items()))
    print(f"watched over unwatched: {paired(times['watched'], times['unwatched'], digits=3)}")
    print(f"CPU time of the supervisor and the thread, over the job's running time: {ours / running:.2%}")


if __name__ == "__main__":
    be_rank() if sys.argv[1:] == ["--rank"] else main()
