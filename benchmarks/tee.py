"""200 MB of output through --tee, under torchrun and under the wrapper, in paired runs.

Usage: python benchmarks/tee.py
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from timing import paired

RANKS = 2
BYTES = 200_000_000
PROGRAM = """
import os, sys
width, total = map(int, sys.argv[1:])
block = (b"x" * (width - 1) + b"\\n") * (100_000 // width) if width else b"x" * 100_000
for _ in range(total // len(block)):
    os.write(1, block)
"""


def seconds(launcher: str, width: int, total: int) -> float:
    """The time until a reader at the end of a pipe has it all. A width of 0 means no line ends."""
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "chatter.py")
        script.write_text(PROGRAM)
        flags = [f"--nproc-per-node={RANKS}", "--tee=3", f"--log-dir={directory}/logs"]
        command = [launcher, *flags, str(script), str(width), str(total // RANKS)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            count = subprocess.run(["wc", "-c"], stdin=job.stdout, capture_output=True, timeout=900, check=True).stdout
        if job.returncode or int(count) < total:
            raise SystemExit(f"{launcher} ended with status {job.returncode}, after {int(count)} bytes")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"{'seconds':28}{'torchrun':>10}{'trampoline':>12}   ratio")
    for label, width, total in (("no output", 100, 0), ("lines of 100 bytes", 100, BYTES), ("no line ends", 0, BYTES)):
        rounds = [[seconds(name, width, total) for name in ("torchrun", "trampoline")] for _ in range(args.rounds)]
        theirs, ours = zip(*rounds, strict=True)
        print(f"{label:28}{statistics.median(theirs):10.2f}{statistics.median(ours):12.2f}   {paired(ours, theirs)}")


if __name__ == "__main__":
    main()
