"""How the wrapper's cost, with both inits off, grows with the number of real ranks.

Usage: slurm/cluster -N 8 python benchmarks/scale.py
"""

import argparse
import statistics
import sys

from timing import paired, time_in_turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--ranks", type=int, nargs=2, default=(24, 240), metavar=("FEW", "MANY"))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()

    bare, wrapper = [sys.executable, "-c", "pass"], ["trampoline", "--no-dist-init", "--no-mpi-init", "--"]
    commands: dict[str, list[str]] = {}
    for ranks in args.ranks:
        srun = ["srun", f"--nodes={args.nodes}", f"--ntasks-per-node={ranks // args.nodes}"]
        commands |= {f"bare {ranks}": [*srun, *bare], f"wrapped {ranks}": [*srun, *wrapper, *bare]}
    times = time_in_turn(commands, args.rounds)
    ratios = []
    for ranks in args.ranks:
        wrapped, plain = times[f"wrapped {ranks}"], times[f"bare {ranks}"]
        ratios.append([a / b for a, b in zip(wrapped, plain, strict=True)])
        medians = f"bare {statistics.median(plain):.2f} s, wrapped {statistics.median(wrapped):.2f} s"
        print(f"{ranks} ranks: {medians}, ratio {paired(wrapped, plain)}")
    print(f"growth of that ratio: {paired(ratios[1], ratios[0])}")


if __name__ == "__main__":
    main()
