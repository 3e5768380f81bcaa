#!/bin/bash
# sbatch mpirun.sbatch train.py [ARGS...]
# Use the mpirun of the library that mpi4py loads.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00

mpirun trampoline -- python "$@"
