#!/usr/bin/env bash
# Run an ep-moe command on this machine: under torchrun on its GPUs, or else on two simulated ranks.
#   launch/node.sh check tiny
#   RANKS=4 launch/node.sh run --prompt "Why is the sky blue?"
set -euo pipefail
source "$(dirname "$0")/setup.sh"

gpus=$(count_gpus "$@")
if ((gpus)); then
  exec python -m torch.distributed.run --standalone --nproc-per-node "${RANKS:-$gpus}" -m -- ep_moe "$@"
fi
exec python -m ep_moe "${1:?usage: node.sh VERB [ARGUMENTS]}" --ranks "${RANKS:-2}" "${@:2}"
