#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest: -m "not download" skips the 2.7 GB model.
set -euo pipefail
EXTRAS=${EXTRAS:-test}
source "$(dirname "$0")/setup.sh"
if command -v nvidia-smi >/dev/null; then count_gpus >/dev/null; fi # or the GPU tests would be skipped unseen
cd "$root"
exec python -m pytest -q --numprocesses auto --maxprocesses 16 --dist worksteal "$@"
