#!/bin/bash
# One task for each node, which starts that node's ranks as torchrun would.
# Usage: sbatch --gpus-per-node=8 slurm/per-node.sbatch train.py [ARGS]. Without GPUs, set NPROC to a number.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive

srun --cpus-per-task="$SLURM_CPUS_ON_NODE" trampoline --nproc-per-node "${NPROC:-gpu}" "$@"
