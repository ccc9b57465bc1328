#!/usr/bin/env bash
# Run an ep-moe command across machines. Start it on each, with the same arguments:
#   NODES=2 HEAD=node0 launch/nodes.sh check deepseek-v3
# RANKS is the ranks on each machine (default: one a GPU, or one without), and PORT is HEAD's port (default: 29500).
set -euo pipefail
source "$(dirname "$0")/setup.sh"

gpus=$(count_gpus "$@")
ranks=${RANKS:-$((gpus ? gpus : 1))}
exec python -m torch.distributed.run --nnodes "${NODES:?set NODES to the number of machines}" --nproc-per-node "$ranks" \
  --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD to one machine that all can reach}:${PORT:-29500}" \
  --rdzv-id "${JOB_ID:-ep-moe}" -m -- ep_moe "$@"
