"""The scripts in tests/scripts under torchrun and under the wrapper, on one node, in paired runs.

Usage: .envs/scripts/bin/python benchmarks/against_torchrun.py [SCRIPT...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

import psutil

SCRIPTS = Path(__file__).resolve().parent.parent / "tests" / "scripts"
MODULES = {"torchrun": "torch.distributed.run", "trampoline": "trampoline"}
MEASURES = ("first step, s", "memory, MB", "restart, s")
ENV = {
    **os.environ,
    "BENCHMARK": "1",
    "PYTHONPATH": str(SCRIPTS),
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # without it, torchrun's own restart does not finish
}


def next_event(output: IO[str]) -> float:
    return float(json.loads(next(line for line in output if line.startswith('{"event"')))["time"])


def measure(module: str, script: str, ranks: int) -> list[float]:
    """One launch: to the first step, where the memory is read, and through a crash to the next attempt's first step."""
    line = ["timeout", "900", sys.executable, "-m", module, f"--nproc-per-node={ranks}", "--max-restarts=1"]
    pipe, start = subprocess.PIPE, time.time()
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*line, SCRIPTS / script / "train.py"],
            cwd=directory,
            env=ENV,
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            text=True,
        ) as job,
    ):
        assert job.stdin and job.stdout
        try:
            first_step = next_event(job.stdout)
            memory = sum(one.memory_full_info().pss for one in psutil.Process(job.pid).children(recursive=True))
            job.stdin.close()
            crash, next_step = next_event(job.stdout), next_event(job.stdout)
        except StopIteration:
            errors.seek(0)
            sys.exit(f"{script} failed under {module}:\n{errors.read()}")
        job.terminate()
    return [first_step - start, memory / 1e6, next_step - crash]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", default=sorted(path.parent.name for path in SCRIPTS.glob("*/train.py")))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"{'torchrun, ours, ratio':22}" + "".join(f"{name:>26}" for name in MEASURES))
    ratios: dict[str, list[float]] = {name: [] for name in MEASURES}
    for number, script in enumerate(args.scripts):
        measure(MODULES["trampoline"], script, ranks=2)  # fills the caches
        rounds: dict[str, list[list[float]]] = {name: [] for name in MODULES}
        for index in range(args.rounds):
            for name in sorted(MODULES, reverse=(number + index) % 2 == 1):
                rounds[name].append(measure(MODULES[name], script, args.ranks))
        row = f"{script:22}"
        for column, what in enumerate(MEASURES):
            theirs, ours = ([one[column] for one in rounds[name]] for name in MODULES)
            ratios[what].append(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)))
            row += f"{statistics.median(theirs):12.1f}{statistics.median(ours):8.1f}{ratios[what][-1]:6.2f}"
        print(row, flush=True)
    for title, pick in (("median", statistics.median), ("worst", max)):
        print(f"{title:22}" + "".join(f"{pick(own):26.2f}" for own in ratios.values()))


if __name__ == "__main__":
    main()
