#!/bin/bash
# sbatch gpu.sbatch train.py [ARGS...]
# One rank for each GPU. This template has not been run on GPUs.
# Ask with --gpus-per-node: under --gpus-per-task, a rank cannot open its neighbours' GPUs, which NCCL wants to.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

set -e
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" trampoline check
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" trampoline --log-dir logs -- python "$@"
