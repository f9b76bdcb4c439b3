#!/bin/sh
# Submit from this folder:   sbatch slurm.sbatch
# For N GPUs a node, add:    --ntasks-per-node=N --gpus-per-node=N   (not --gpus-per-task)
#SBATCH --job-name=guarded
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
set -e
export MASTER_PORT=29500 DDP_GUARD_PORT_RANGE=20000-20100

srun ddp-guard doctor
srun python train.py --num-nodes "$SLURM_NNODES" --devices "$SLURM_NTASKS_PER_NODE"
