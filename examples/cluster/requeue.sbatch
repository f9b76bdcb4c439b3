#!/bin/bash
# sbatch requeue.sbatch train.py: after a fault that a restart may cure, the job goes back into the queue and resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

export DDP_GUARD_REPORT_DIR=${DDP_GUARD_REPORT_DIR:-ddp_guard/$SLURM_JOB_ID}
ddp-guard run --resume -- srun python "$@" && exit
if [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ] && ddp-guard should-retry; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
