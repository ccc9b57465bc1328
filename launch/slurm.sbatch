#!/usr/bin/env bash
# Run an ep-moe command under Slurm. Submit it from the checkout, on a file system that the nodes share:
#   sbatch --nodes 2 --gpus-per-node 8 launch/slurm.sbatch check deepseek-v3
# With --checkpoint FOLDER --resume, `train` starts on the first try and goes on after each requeue.
#SBATCH --job-name ep-moe
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not imply.
#SBATCH --mem=0
# Two minutes before the time limit, so that `train` can save.
#SBATCH --signal=TERM@120
# A requeued job would otherwise erase its own log.
#SBATCH --open-mode=append
set -euo pipefail
source "$SLURM_SUBMIT_DIR/launch/setup.sh" # once, so that the nodes do not race to install

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID
srun --kill-on-bad-exit "$root/launch/nodes.sh" "$@"
