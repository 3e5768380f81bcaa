"""The same line under torchrun and under the wrapper, on one node, in paired runs.

Usage: python benchmarks/against_torchrun.py
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from timing import paired

JOB = str(Path(__file__).with_name("ddp_step.py"))
# Without this, torchrun's own restart does not finish.
ENV = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}


def events(command: list[str]) -> list[float]:
    result = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=900, check=True)
    return [float(line.split()[1]) for line in result.stdout.splitlines()]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def memory(line: list[str]) -> float:
    pipe = subprocess.PIPE
    with subprocess.Popen([*line, JOB, "memory"], env=ENV, stdin=pipe, stdout=pipe, stderr=pipe) as job:
        assert job.stdout and job.stdout.readline()
        top = psutil.Process(job.pid)
        total = sum(one.memory_full_info().pss for one in (top, *top.children(recursive=True)))
        job.communicate(b"\n", timeout=900)
    return float(total / 1e6)


def measure(line: list[str]) -> dict[str, float]:
    start, spent = time.time(), cpu_seconds()
    (first_step,) = events([*line, JOB, "plain"])
    spent = cpu_seconds() - spent
    _, crash, next_step = events([*line, "--max-restarts=1", JOB, "crash"])
    return {
        "first DDP step, s": first_step - start,
        "memory (PSS), MB": memory(line),
        "crash to next step, s": next_step - crash,
        "CPU time, s": spent,
    }


def files_opened(line: list[str]) -> int:
    with tempfile.NamedTemporaryFile("r") as trace:
        events(["strace", "--seccomp-bpf", "-f", "-e", "trace=open,openat", "-o", trace.name, *line, JOB, "plain"])
        return sum("open" in call and "resumed>" not in call for call in trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    lines = {name: [name, f"--nproc-per-node={args.ranks}"] for name in ("torchrun", "trampoline")}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in lines}
    events([*lines["trampoline"], JOB, "plain"])  # fills the caches
    for index in range(args.rounds):
        for name in sorted(lines, reverse=index % 2 == 1):
            rounds[name].append(measure(lines[name]))
    print(f"{'':24}{'torchrun':>10}{'trampoline':>12}   ratio")
    for what in rounds["torchrun"][0]:
        theirs, ours = ([one[what] for one in rounds[name]] for name in lines)
        print(f"{what:24}{statistics.median(theirs):10.2f}{statistics.median(ours):12.2f}   {paired(ours, theirs)}")
    if shutil.which("strace"):
        opened, opened_by_us = map(files_opened, lines.values())
        print(f"{'calls to open':24}{opened:10}{opened_by_us:12}   {opened_by_us / opened:.2f}")


if __name__ == "__main__":
    main()
