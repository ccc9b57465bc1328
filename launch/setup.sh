# Sourced by the other scripts. Creates .venv if need be, and puts it first on PATH.
#   EXTRAS       what to install beside the core (default: finetune)
#   PYTHON       the interpreter to build .venv from (default: python3)
#   EP_MOE_ENV   an environment that already has ep-moe; nothing is installed
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -z ${EP_MOE_ENV:-} ]]; then
  EP_MOE_ENV=$root/.venv
  extras=${EXTRAS:-finetune}
  # The versions that the project is measured with on a GPU, and tested with on a CPU.
  if nvidia-smi -L >/dev/null 2>&1; then torch=torch==2.11.0; else torch=torch==2.13.0; fi
  stamp=$EP_MOE_ENV/.installed-$({ cat "$root/pyproject.toml"; echo "$torch $extras"; } | cksum | cut -d' ' -f1)
  if [[ ! -e $stamp ]]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "ep_moe needs Python 3.11; set PYTHON")'
    echo "Installing ep-moe[$extras] into $EP_MOE_ENV" >&2
    [[ -x $EP_MOE_ENV/bin/pip ]] || "$python" -m venv "$EP_MOE_ENV"
    "$EP_MOE_ENV/bin/pip" install --quiet "$torch" --editable "$root[$extras]" >&2
    touch "$stamp"
  fi
fi
export EP_MOE_ENV PATH=$EP_MOE_ENV/bin:$PATH
# torchrun's own 30 seconds after SIGTERM are too few to save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

# Prints how many GPUs a command with these arguments gets. Fails if the machine has some that torch cannot use.
count_gpus() {
  local gpus=0
  if [[ " $* " != *" --device"[=\ ][cC][pP][uU]" "* && ! ${CUDA_VISIBLE_DEVICES-0} =~ ^(-1)?$ ]]; then
    # device_count alone also counts GPUs whose driver is too old.
    gpus=$(python -c 'import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)') || return
    if ((!gpus)) && [[ $(nvidia-smi -L 2>&1) =~ GPU\ [0-9]|mismatch ]]; then
      echo "This machine has a GPU that torch cannot use. Update the NVIDIA driver, or install a torch built for its" \
        "CUDA version into $EP_MOE_ENV. To run on the CPU, pass --device cpu or set CUDA_VISIBLE_DEVICES=." >&2
      return 1
    fi
  fi
  ((gpus)) || echo "Running on the CPU" >&2
  echo "$gpus"
}
