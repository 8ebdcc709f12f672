#!/bin/bash
# hostler run examples/job.sbatch
#SBATCH --job-name=from-slurm
#SBATCH --gres=gpu:2
#SBATCH --ntasks-per-node=2
#SBATCH --mem=1G
#SBATCH --time=10
#SBATCH --output=/dev/null

echo "Job $SLURM_JOB_ID has $SLURM_NTASKS tasks on $SLURMD_NODENAME"
srun bash -c 'echo "Task $SLURM_PROCID of $SLURM_NTASKS"'
