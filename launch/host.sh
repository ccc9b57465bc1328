#!/usr/bin/env bash
# Test our adapter within its host: launch/host.sh megatron|torchtitan|vllm [ARGUMENTS FOR PYTEST]
# These hosts need another Python or torch than the tests do, so each gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

# Builds .venv/HOST with these packages, unless EP_MOE_ENV names an environment.
own_environment() {
  if [[ -z ${EP_MOE_ENV:-} ]]; then
    EP_MOE_ENV=$PWD/.venv/$host
    [[ -x $EP_MOE_ENV/bin/pip ]] || "${PYTHON:-python3.12}" -m venv "$EP_MOE_ENV"
    "$EP_MOE_ENV/bin/pip" install --quiet --editable ".[$host]" pytest "$@"
  fi
}

# vLLM's wheel asks for gigabytes of CUDA libraries, and on a CPU only its Python runs. So this environment has the
# wheel and what that Python imports, and takes torch and the rest from the tests' environment.
vllm_for_cpus() {
  EXTRAS=${EXTRAS:-test}
  source launch/setup.sh
  local base=$EP_MOE_ENV/bin/python requirements=tests/integrations/serving/cpu_platform/requirements.txt
  local site='import sysconfig; print(sysconfig.get_path("purelib"))'
  EP_MOE_ENV=$PWD/.venv/vllm-cpu
  local stamp
  stamp=$EP_MOE_ENV/.installed-$({ cat pyproject.toml $requirements; echo "$base $vllm"; } | cksum | cut -d' ' -f1)
  [[ ! -e $stamp ]] || return 0
  "$base" -m venv --clear --without-pip "$EP_MOE_ENV"
  local python=$EP_MOE_ENV/bin/python
  "$base" -c "$site" >"$("$python" -c "$site")/tests_environment.pth"
  "$python" -m pip install --quiet --no-compile --requirement $requirements
  "$python" -m pip install --quiet --no-compile --no-deps "$vllm" --editable .
  touch "$stamp"
}

has_vllm() {
  "$EP_MOE_ENV/bin/python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("vllm"))'
}

host=${1:-}
vllm=vllm==0.36.0
case $host in
  megatron) own_environment megatron-core==0.21.0 ;;
  torchtitan) own_environment torchtitan==0.4.0 torch==2.15.0 ;;
  vllm)
    if nvidia-smi -L >/dev/null 2>&1 && { [[ -z ${EP_MOE_ENV:-} ]] || has_vllm; }; then
      own_environment "$vllm" accelerate datasets peft pytest-timeout trl
    else
      vllm_for_cpus
      export CUDA_VISIBLE_DEVICES=
    fi
    # The tests fork their ranks, which a process cannot do once it has started threads or CUDA.
    export EP_MOE_VLLM=1 OMP_NUM_THREADS=1 PYTORCH_NVML_BASED_CUDA_CHECK=1 PATH=$EP_MOE_ENV/bin:$PATH
    exec python -m pytest -q tests/integrations/serving "${@:2}"
    ;;
  *) echo "usage: host.sh megatron|torchtitan|vllm" >&2 && exit 2 ;;
esac
exec "$EP_MOE_ENV/bin/python" -m torch.distributed.run --standalone --nproc-per-node 2 "tests/programs/${host}_host.py"
