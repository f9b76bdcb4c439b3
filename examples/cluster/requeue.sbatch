#!/bin/bash
# sbatch requeue.sbatch train.py: after a fault the job goes back into the queue, at most three times, and resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

ddp-guard run --resume -- srun python "$@" && exit
if [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
