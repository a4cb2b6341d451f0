#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=16 --signal=B:TERM@60
# Runs a sweep on a SLURM allocation. Submitting it again continues the sweep. It has never been run.
# $SCRATCH stands for a folder that outlives the job.
export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
ray start --head --port 6379 --num-cpus "$SLURM_CPUS_PER_TASK"
srun --nodes=$((SLURM_NNODES - 1)) --ntasks=$((SLURM_NNODES - 1)) --exclude="$SLURMD_NODENAME" \
    ray start --block --address "$SLURMD_NODENAME:6379" --num-cpus "$SLURM_CPUS_PER_TASK" &
exec hpo run sweep.yaml --address auto --output "$SCRATCH/sweeps"
