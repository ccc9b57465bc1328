"""Running programs in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
ON_CPUS = dict(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


def python(*arguments, timeout=500, **variables):
    """Without Triton's interpreter, unless `variables` ask for it."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)


def torchrun(ranks, *arguments, **options):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    return python(*launcher, f"--nproc-per-node={ranks}", *arguments, **options)


def succeeded(result):
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result.stdout
