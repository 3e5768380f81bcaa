#!/bin/bash
# sbatch requeue.sbatch train.py [ARGS...]
# For runs longer than one allocation: on SIGUSR1, the program saves and exits with 99.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun trampoline --stall-timeout 20m --report "report-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.json" -- python "$@"
status=$?
if ((status == 99)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
