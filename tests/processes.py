"""Running programs in processes of their own."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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


def on_nodes(sizes, *arguments, **options):
    """A torchrun for each of `sizes`, all on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = f"--nnodes={len(sizes)}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"

    def node(number, ranks):
        mine = f"--node-rank={number}", f"--nproc-per-node={ranks}"
        return python("-m", "torch.distributed.run", *job, *mine, *arguments, **options)

    with ThreadPoolExecutor(len(sizes)) as pool:
        return list(pool.map(node, range(len(sizes)), sizes))


def succeeded(result):
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result.stdout
