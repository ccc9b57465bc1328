import functools
import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from cases import Problem, assert_close
from processes import PROGRAMS, succeeded, torchrun

from ep_moe import simulate
from ep_moe.cli.measuring import bench_report
from ep_moe.cli.usual_recipe import usual_recipe


def test_check_over_gloo():
    report = succeeded(torchrun(3, "-m", "ep_moe", "check", "tiny", "--device=cpu"))
    assert "3 ranks (gloo)" in report
    assert "The transport is AllToAll" in report
    assert report.endswith("PASSED\n")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "config"), [(2, "tiny"), (2, "tiny --transport=peer_memory"), (4, "granite-3.1-1b-a400m")]
)
def test_check_over_nccl(ranks, config):
    report = succeeded(torchrun(ranks, "-m", "ep_moe", "check", *config.split(), "--share-gpu", "--backend=triton"))
    print(report)
    kernels = "hopper" if torch.cuda.get_device_capability()[0] == 9 else "triton"
    assert f"{ranks} ranks (nccl), cuda, bfloat16, {kernels} kernels" in report
    assert report.endswith("PASSED\n")


@pytest.mark.parametrize("options", [["--device=cpu"], pytest.param(["--share-gpu"], marks=pytest.mark.gpu)])
def test_bench_counts_the_bytes_and_compares_waves_and_the_usual_recipe(options):
    report = succeeded(torchrun(2, "-m", "ep_moe", "bench", "tiny", "--tokens=256", "--repeats=3", "--json", *options))
    summary = json.loads(report[report.index("{") :])
    forward, train = summary["modes"].values()
    assert train["wire_bytes"] > 1.5 * forward["wire_bytes"] > 0
    version = 3 if "--share-gpu" in options else 2
    released = json.loads((PROGRAMS.parent / f"released/v{version}/bench.json").read_text())
    assert (summary["version"], summary.keys()) == (version, released.keys())
    assert train.keys() == released["modes"]["train"].keys()
    times = train["routed_ms"]
    is_streamed = "rows stream" in summary.get("link", "")
    rows = (
        ["streamed (chosen)", "with no overlap", "over NCCL"]
        if is_streamed
        else ["waves=1 (chosen)", "waves=3", "waves=4"]
    )
    assert list(times) == ["experts alone", *rows, "usual recipe"]
    assert train["exposed_ms"] == pytest.approx(times[rows[0]] - times["experts alone"])
    assert "usual recipe" in bench_report.text(summary)


def test_the_usual_recipe_computes_the_layer():
    problem = Problem(12, 16, 8, 4, 2)

    def on_rank(group):
        return problem.solve(functools.partial(usual_recipe, group=group), problem.share(group, 6)[0])

    results = simulate(on_rank, 2)
    assert_close({name: torch.cat([r[name] for r in results]) for name in results[0]}, problem.exact(), problem.dtype)


@pytest.mark.slow
def test_the_script_for_several_nodes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    variables = dict(os.environ, EP_MOE_ENV=sys.prefix, NODES="2", RANKS="1", HEAD="127.0.0.1", PORT=port)
    command = [PROGRAMS.parent.parent / "launch/nodes.sh", "check", "tiny", "--device=cpu", "--timeout=60"]
    command.append("--transport=two_level")
    nodes = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    report = "".join(node.communicate(timeout=200)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert "2 ranks (gloo)" in report
    assert "The transport is TwoLevelAllToAll" in report
    assert "PASSED" in report


@pytest.mark.slow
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
