"""What the launch scripts start, and which devices the ranks take, on machines that stand-ins describe."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import succeeded

from ep_moe.cli.ranks import claim_gpu

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
LISTED = "GPU 0: NVIDIA H100"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def run_with(stand_ins, command, environment, **variables):
    """Run a shell command in a new `environment` whose programs are the shell scripts in `stand_ins`."""
    (environment / "bin").mkdir()
    for name, script in stand_ins.items():
        (environment / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (environment / "bin" / name).chmod(0o755)
    variables |= dict(PATH=f"{LAUNCH}:{os.environ['PATH']}", EP_MOE_ENV=str(environment))
    return subprocess.run(command, shell=True, env=variables, capture_output=True, text=True, check=False)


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
    stand_ins = {"nvidia-smi": f"echo {listing}", "python": f'[ "$1" = -c ] && echo {usable} || echo started "$@"'}
    result = run_with(stand_ins, command, tmp_path, NODES="2", HEAD="127.0.0.1")
    assert outcome in result.stdout + result.stderr
    assert ("started" in result.stdout) == (result.returncode == 0) == ("driver" not in outcome)


def test_a_slurm_job_starts_one_torchrun_on_each_node(tmp_path):
    stand_ins = {
        "scontrol": r"printf 'node7\nnode8\n'",
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "python": '[ "$1" = -c ] && echo 8 || echo "$@" waits $TORCH_ELASTIC_SHUTDOWN_TIMEOUT',
    }
    job = dict(SLURM_JOB_NODELIST="node[7-8]", SLURM_JOB_NUM_NODES="2", SLURM_JOB_ID="41")
    result = run_with(stand_ins, f"bash {LAUNCH}/slurm.sbatch check tiny", tmp_path, SLURM_SUBMIT_DIR=str(ROOT), **job)
    assert succeeded(result).strip() == (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint node7:29500 "
        "--rdzv-id 41 -m -- ep_moe check tiny waits 600"
    )


def test_sbatch_sees_the_options_that_a_requeued_run_needs():
    # sbatch reads its options only up to the first line that is not a comment.
    lines = (LAUNCH / "slurm.sbatch").read_text().splitlines()
    header = itertools.takewhile(lambda line: line.startswith("#"), lines)
    options = dict(re.findall(r"^#SBATCH --([\w-]+)[= ]?(.*)", "\n".join(header), re.MULTILINE))
    needed = {"ntasks-per-node": "1", "mem": "0", "signal": "TERM@120", "open-mode": "append"}
    assert options.items() >= needed.items()


SAMPLE_TESTS = """
import pytest

def test_quick(): ...

@pytest.mark.slow
def test_marked(): ...

@pytest.mark.download
def test_download(): ...

@pytest.mark.slow_unless("^small$")
@pytest.mark.parametrize("size", ["small", "large"])
def test_case(size): ...
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "arguments", "selected"),
    [
        (".", "--numprocesses=1", {"quick", "case[small]"}),
        (".", "-m slow", {"marked", "download", "case[large]"}),
        (".", "-m ''", {"quick", "marked", "download", "case[small]", "case[large]"}),
        (".", "-k marked", {"marked"}),
        ("tests", "test_sample.py::test_marked", {"marked"}),
    ],
)
def test_the_test_script_runs_the_quick_tests_unless_others_are_selected(folder, arguments, selected, tmp_path):
    for name in ("launch", "tests/startup"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "tests/conftest.py", "tests/haste.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests/test_sample.py").write_text(SAMPLE_TESTS)
    command = [tmp_path / "launch/test.sh", "--numprocesses=0", "-rp", *shlex.split(arguments)]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["EP_MOE_ENV"] = sys.prefix
    result = subprocess.run(command, cwd=tmp_path / folder, env=variables, capture_output=True, text=True, check=False)
    assert set(re.findall(r"PASSED \S+::test_(\S+)", succeeded(result))) == selected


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
