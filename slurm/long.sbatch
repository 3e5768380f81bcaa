#!/bin/bash
# A training that outlasts crashes, lost nodes and its time limit. Two nodes work, and the third is a spare.
# RESUME has the arguments with which the program goes on from its last checkpoint. See docs/long-jobs.md.
#
#   RESUME='--resume latest' sbatch long.sbatch train.py [ARGS]
#
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --open-mode=append

srun --no-kill --cpus-per-task="$SLURM_CPUS_ON_NODE" trampoline --nproc-per-node gpu \
  --spare-nodes 1 --max-restarts 5 --max-requeues 20 --stall-timeout 20m \
  --resume-args="${RESUME:?set it to the arguments with which the program resumes, such as --resume latest}" "$@"
