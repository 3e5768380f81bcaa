#!/bin/bash
# A training that outlasts its nodes and its time limit: two nodes work, and one is a spare. See docs/long-jobs.md.
# Usage: sbatch --gpus-per-node=8 slurm/long.sbatch train.py [ARGS]. Without GPUs, set NPROC to a number.
# Put the words that make your program resume from its last checkpoint in RESUME.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --open-mode=append

srun --no-kill --cpus-per-task="$SLURM_CPUS_ON_NODE" trampoline --nproc-per-node "${NPROC:-gpu}" \
  --spare-nodes 1 --max-restarts 5 --max-requeues 20 \
  --resume-args="${RESUME:?set it to the arguments with which the program resumes, such as --resume latest}" "$@"
