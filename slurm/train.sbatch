#!/bin/bash
# A first job: sbatch train.sbatch train.py [ARGS]
# Change the numbers of nodes and GPUs to your cluster's. The last line follows them.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=00:30:00

# Slurm 22.05 and 23.02 do not pass --cpus-per-task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" trampoline --nproc-per-node gpu "$@"
