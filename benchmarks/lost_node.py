"""From a node's death to the next first step, beside torchrun. Two nodes work, and one is a spare.

Usage: slurm/cluster -N 3 python benchmarks/lost_node.py
"""

import argparse
import os
import signal
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from timing import paired

JOB = str(Path(__file__).with_name("endless_ddp.py").resolve())
NODES = ("n01", "n02", "n03")
LINES = {
    "torchrun": "torchrun --nnodes 2 --max-restarts 3",
    "trampoline": "trampoline --nnodes 3 --spare-nodes 1",
}
# Without this, torchrun's spare never starts.
ENV = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
SETTLE = 12.0  # seconds for the spare's imports


def kill(tasks: list[subprocess.Popen[bytes]]) -> None:
    """Ends these tasks and all that they have started, at one moment."""
    processes = []
    for task in tasks:
        with suppress(psutil.NoSuchProcess):
            top = psutil.Process(task.pid)
            processes += [top, *top.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    for task in tasks:
        task.wait()


def set_link(node: str, state: str) -> None:
    subprocess.run(["ip", "link", "set", f"to-{node}", state], check=True)


def measure(name: str, fault: str, port: int) -> float:
    """The seconds until a new attempt has taken its first step."""
    line = f"{LINES[name]} --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint n01:{port} --rdzv-id {port} {JOB}"
    reader, writer = os.pipe()

    def start(node: str) -> subprocess.Popen[bytes]:
        command = ["timeout", "300", "on", node, *line.split()]
        return subprocess.Popen(command, env=ENV, stdout=writer, stderr=subprocess.DEVNULL)

    # torchrun's spare is whichever node comes last, and the wrapper waits for all of them.
    tasks = [start(node) for node in NODES[:2]]
    with open(reader) as steps:
        try:
            if name == "trampoline":
                time.sleep(1)
                tasks.append(start(NODES[2]))
            steps.readline()
            if name == "torchrun":
                tasks.append(start(NODES[2]))
            os.close(writer)
            time.sleep(SETTLE)
            died = time.time()
            if fault == "silent":
                set_link("n02", "down")
            else:
                kill(tasks[1:2])
            while (stepped := float(steps.readline())) < died:
                pass
            return stepped - died
        finally:
            kill(tasks)
            set_link("n02", "up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    ports = iter(range(29400, 30000))
    print(f"{'node':8}{'torchrun':>10}{'trampoline':>12}   ratio")
    for fault in ("killed", "silent"):
        seconds: dict[str, list[float]] = {name: [] for name in LINES}
        for index in range(args.rounds):
            for name in sorted(LINES, reverse=index % 2 == 1):
                seconds[name].append(measure(name, fault, next(ports)))
        theirs, ours = seconds.values()
        print(f"{fault:8}{statistics.median(theirs):10.2f}{statistics.median(ours):12.2f}   {paired(ours, theirs)}")


if __name__ == "__main__":
    main()
