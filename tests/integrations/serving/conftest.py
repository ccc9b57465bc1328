"""These tests run the real engine. They are collected only under `launch/host.sh vllm`, which sets the switch."""

import os
import sys
from pathlib import Path

import torch

if os.environ.get("EP_MOE_VLLM") != "1":
    collect_ignore_glob = ["test_*.py"]
else:
    sys.path.append(str(Path(__file__).parent))
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOGGING_LEVEL="INFO",  # Importing TRL would otherwise silence vLLM.
        VLLM_NO_USAGE_STATS="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # The tests look into the engine's model.
    )
    if not torch.cuda.is_available():
        platform = str(Path(__file__).parent / "cpu_platform")
        sys.path.append(platform)
        os.environ.update(
            PYTHONPATH=os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), platform]),
            CUDA_VISIBLE_DEVICES="",  # With this, vLLM keeps Triton though it finds no GPU.
            VLLM_CPU_OMP_THREADS_BIND="nobind",
        )
