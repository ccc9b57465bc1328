#!/usr/bin/env bash
# Set up, then run the quick tests. Arguments go to pytest, and any that select tests select slow ones too:
#   launch/test.sh -m slow             the slow tests, which download a model of 2.7 GB
#   launch/test.sh -m ''               all tests
#   launch/test.sh tests/transport     all tests under that path
set -euo pipefail
EXTRAS=${EXTRAS:-test}
source "$(dirname "$0")/setup.sh"
if command -v nvidia-smi >/dev/null; then count_gpus >/dev/null; fi # or the GPU tests would be skipped unseen

# pytest runs in the repository's root, but the caller's paths start from the caller's folder.
arguments=()
previous=
for argument; do
  if [[ $argument == [^/]* && -e ${argument%%::*} && $previous != -[km] ]]; then
    argument=$PWD/$argument
  fi
  arguments+=("$argument")
  previous=$argument
done
cd "$root"
export EP_MOE_QUICK_BY_DEFAULT=1 # tests/conftest.py reads it
exec python -m pytest -q --numprocesses auto --maxprocesses 16 --dist worksteal ${arguments[@]+"${arguments[@]}"}
