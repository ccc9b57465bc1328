import json
import os
import socket
import subprocess
import sys

import pytest
from processes import PROGRAMS, succeeded, torchrun


def test_check_over_gloo():
    report = succeeded(torchrun(3, "-m", "ep_moe", "check", "tiny", "--device=cpu"))
    assert "3 ranks (gloo)" in report
    assert report.endswith("PASSED\n")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "config"), [(2, "tiny"), (2, "tiny --transport=peer_memory"), (4, "granite-3.1-1b-a400m")]
)
def test_check_over_nccl(ranks, config):
    report = succeeded(torchrun(ranks, "-m", "ep_moe", "check", *config.split(), "--share-gpu", "--backend=triton"))
    print(report)
    assert f"{ranks} ranks (nccl), cuda, bfloat16, triton kernels" in report
    assert report.endswith("PASSED\n")


@pytest.mark.parametrize("options", [["--device=cpu"], pytest.param(["--share-gpu"], marks=pytest.mark.gpu)])
def test_bench_counts_the_bytes_on_the_wire(options):
    report = succeeded(torchrun(2, "-m", "ep_moe", "bench", "tiny", "--tokens=256", "--json", *options))
    forward, train = json.loads(report[report.index("{") :])["modes"].values()
    assert train["wire_bytes"] > 1.5 * forward["wire_bytes"] > 0


def test_the_script_for_several_nodes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    variables = dict(os.environ, EP_MOE_ENV=sys.prefix, NODES="2", RANKS="1", HEAD="127.0.0.1", PORT=port)
    command = [PROGRAMS.parent.parent / "launch/nodes.sh", "check", "tiny", "--device=cpu", "--timeout=60"]
    nodes = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    report = "".join(node.communicate(timeout=200)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert "2 ranks (gloo)" in report
    assert "PASSED" in report


@pytest.mark.parametrize(
    ("fault", "kind", "evidence"), [("raise", "all_to_all", "rank 1 broke"), ("kill", "static", "SIGKILL")]
)
def test_a_lost_rank_ends_the_job(fault, kind, evidence, tmp_path):
    result = torchrun(2, PROGRAMS / "faulty_rank.py", fault, tmp_path, kind, timeout=90)
    assert result.returncode != 0
    assert evidence in result.stderr
    workers = [int(path.name) for path in tmp_path.iterdir()]
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
