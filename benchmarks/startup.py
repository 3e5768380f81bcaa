"""Time a launch, its first all_reduce and its exit, with the wrapper and with what it replaces.

Usage: slurm/cluster -N 2 python benchmarks/startup.py
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
from pathlib import Path

from timing import paired, time_in_turn

JOB = str(Path(__file__).with_name("first_all_reduce.py"))
RIVALS = ("no wrapper", "torchrun", "hpc-launcher")


def commands(nodes: int, per_node: int, mpi: str) -> dict[str, list[str]]:
    """The rivals get their address for free: the `scontrol` call of a real preamble is not timed."""
    srun = ["srun", f"--nodes={nodes}", f"--ntasks-per-node={per_node}"]
    first = [*srun, "sh", "-c", '[ "$SLURM_PROCID" != 0 ] || hostname']
    master = subprocess.check_output(first, text=True, timeout=600).strip()
    hpc = importlib.util.find_spec("hpc_launcher")
    if not hpc or not hpc.origin:
        sys.exit("hpc-launcher is missing: pip install '.[benchmarks]'")

    def shell(words: str, *args: str) -> list[str]:
        return ["sh", "-c", f'exec env {words} "$@"', "sh", *args]

    by_hand = f"MASTER_ADDR={master} MASTER_PORT=29500 RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS"
    torchrun = f"torchrun --nnodes {nodes} --nproc-per-node {per_node} --node-rank $SLURM_NODEID --master-addr {master}"
    hpc_variables = f"TORCHRUN_HPC_SCHEDULER=SlurmScheduler TORCHRUN_HPC_RDV_PROTOCOL=tcp://{master}:29500"
    hpc_script = str(Path(hpc.origin).parent / "torch" / "torchrun_hpc_trampoline.py")
    plain, program = [*srun, "--mpi=none"], [sys.executable, JOB]
    return {
        "no wrapper": [*plain, *shell(by_hand, *program)],
        "torchrun": [*plain, "--ntasks-per-node=1", *shell(torchrun, JOB)],
        "hpc-launcher": [*plain, *shell(hpc_variables, sys.executable, hpc_script, JOB)],
        "trampoline": [*plain, "trampoline", "--", *program],
        "with MPI_Init": [*srun, f"--mpi={mpi}", "trampoline", "--mpi-init", "--", *program],
        "both inits off": [*plain, "trampoline", "--no-dist-init", "--no-mpi-init", "--", *program],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--ranks-per-node", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--mpi", default="pmi2", help="the value of srun --mpi that fits mpi4py's library")
    args = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = "1"
    times = time_in_turn(commands(args.nodes, args.ranks_per_node, args.mpi), args.rounds)
    print(f"{'':16}{'median':9}" + "".join(f"{'over ' + rival:22}" for rival in RIVALS))
    for name, own in times.items():
        ratios = [] if name in RIVALS else [paired(own, times[rival]) for rival in RIVALS]
        print(f"{name:16}{statistics.median(own):.2f} s   " + "".join(f"{ratio:22}" for ratio in ratios))


if __name__ == "__main__":
    main()
