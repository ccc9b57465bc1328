"""Which devices the launch scripts and the ranks take, on machines that stand-ins describe."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from ep_moe.cli.ranks import claim_gpu

LAUNCH = Path(__file__).parents[2] / "launch"
LISTED, MISMATCH = "GPU 0: NVIDIA H100", "Failed to initialize NVML: Driver/library version mismatch"


@pytest.mark.parametrize(
    ("command", "listing", "usable", "outcome"),
    [
        ("node.sh check", LISTED, 2, "--nproc-per-node 2"),
        ("node.sh check", LISTED, 0, "Update the NVIDIA driver"),
        ("run.sh", MISMATCH, 0, "Update the NVIDIA driver"),
        ("test.sh", LISTED, 0, "Update the NVIDIA driver"),
        ("RANKS=2 nodes.sh check", LISTED, 0, "Update the NVIDIA driver"),
        ("nodes.sh check --device=cpu", LISTED, 0, "--nproc-per-node 1"),
        ("node.sh check --device CPU", LISTED, 0, "check --ranks 2"),
        ("CUDA_VISIBLE_DEVICES= node.sh check", LISTED, 0, "check --ranks 2"),
        ("node.sh check", "No devices were found", 0, "Running on the CPU"),
    ],
)
def test_a_gpu_is_not_passed_over_in_silence(command, listing, usable, outcome, tmp_path):
    (tmp_path / "bin").mkdir()
    stand_ins = {"nvidia-smi": f"echo {listing}", "python": f'[ "$1" = -c ] && echo {usable} || echo started "$@"'}
    for name, script in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = dict(PATH=f"{LAUNCH}:{os.environ['PATH']}", EP_MOE_ENV=str(tmp_path), NODES="2", HEAD="127.0.0.1")
    result = subprocess.run(command, shell=True, env=variables, capture_output=True, text=True, check=False)
    assert outcome in result.stdout + result.stderr
    assert ("started" in result.stdout) == (result.returncode == 0) == ("driver" not in outcome)


@pytest.mark.parametrize("option", ["--mem=0", "--open-mode=append"])
def test_slurm_is_asked_for_memory_and_to_keep_the_log(option):
    assert f"\n#SBATCH {option}\n" in (LAUNCH / "slurm.sbatch").read_text().partition("set -")[0]


@pytest.mark.parametrize(("visible", "index"), [("3", 0), ("0,1,2,3", 3), ("0,1", None)])
def test_each_rank_takes_a_gpu_of_its_own(visible, index, monkeypatch):
    for name, value in dict(LOCAL_RANK="3", LOCAL_WORLD_SIZE="4", CUDA_VISIBLE_DEVICES=visible).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if index is None:
        with pytest.raises(RuntimeError, match="4 ranks and 2 GPUs"):
            claim_gpu(share=False)
    else:
        assert claim_gpu(share=False) == torch.device("cuda", index)
