#!/usr/bin/env bash
# Compare our adapter for a host with its stock layer, at 2 ranks: launch/host.sh megatron|torchtitan
# These hosts need another Python or torch than the tests do, so each gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  megatron) packages=(megatron-core==0.21.0) ;;
  torchtitan) packages=(torchtitan==0.4.0 torch==2.15.0) ;;
  *) echo "usage: host.sh megatron|torchtitan" >&2 && exit 2 ;;
esac
if [[ -z ${EP_MOE_ENV:-} ]]; then
  EP_MOE_ENV=.venv/$1
  [[ -x $EP_MOE_ENV/bin/pip ]] || "${PYTHON:-python3.12}" -m venv "$EP_MOE_ENV"
  "$EP_MOE_ENV/bin/pip" install --quiet --editable ".[$1]" pytest "${packages[@]}"
fi
exec "$EP_MOE_ENV/bin/python" -m torch.distributed.run --standalone --nproc-per-node 2 "tests/programs/$1_host.py"
