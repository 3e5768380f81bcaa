#!/bin/bash
# sbatch container.sbatch IMAGE.sif train.py [ARGS...]
# The wrapper goes innermost, so the image must have it. This template has not run on a GPU.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00

srun apptainer exec --nv "$1" trampoline -- python "${@:2}"
