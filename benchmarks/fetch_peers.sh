#!/usr/bin/env bash
# Put the libraries that the benchmarks time into benchmarks/.peers, leaving the environment's torch and Triton alone.
#   fetch_peers.sh        those of compare.py and quantized.py, which need einops and cuda-bindings from the environment
#   fetch_peers.sh lora   those of lora_race.py
set -euo pipefail
site=${PEERS:-$(dirname "$0")/.peers}

if [[ ${1:-} == lora ]]; then
  # Axolotl pins these releases of PEFT and torchao, and Unsloth accepts them.
  exec python -m pip install --quiet --no-deps --no-compile --upgrade --target "$site/lora" --only-binary :all: \
    --ignore-requires-python axolotl==0.21.0 unsloth-zoo==2026.12.13 peft==0.21.2 torchao==0.18.0
fi

python -c 'import sys; sys.exit(0 if sys.version_info >= (3, 12) else "SonicMoE needs Python 3.12")'
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT

python -m pip install --quiet --no-deps --upgrade --target "$site" sonic-moe==0.1.2.post1 quack-kernels==0.3.11 \
  nvidia-cutlass-dsl==4.4.2 nvidia-cutlass-dsl-libs-base==4.4.2 apache-tvm-ffi==0.1.10 liger-kernel==0.8.5

# vLLM's wheel has both its own Triton kernel and a copy of triton_kernels. Neither needs the rest of it.
python -m pip download --quiet --no-deps --only-binary :all: --dest "$wheels" vllm==0.35.0
python -m zipfile --extract "$wheels"/vllm-*.whl "$wheels"
cp -r "$wheels/vllm/third_party/triton_kernels" "$site/"
cp "$wheels/vllm/model_executor/layers/fused_moe/fused_moe.py" "$site/vllm_fused_moe.txt"
