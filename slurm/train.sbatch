#!/bin/bash
# sbatch train.sbatch train.py [ARGS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00

# Slurm 22.05 and 23.02 do not pass --cpus-per-task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" trampoline -- python "$@"
