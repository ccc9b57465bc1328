import os

import pytest
from processes import PROGRAMS, succeeded, torchrun


@pytest.mark.parametrize("ranks", [2, 3])
def test_check_over_gloo(ranks):
    report = succeeded(torchrun(ranks, "-m", "ep_moe", "check", "tiny", "--device=cpu"))
    assert f"{ranks} ranks (gloo)" in report
    assert report.endswith("PASSED\n")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "config"), [(2, "tiny"), (4, "granite-3.1-1b-a400m")])
def test_check_over_nccl(ranks, config):
    report = succeeded(torchrun(ranks, "-m", "ep_moe", "check", config, "--share-gpu", "--backend=triton"))
    print(report)
    assert f"{ranks} ranks (nccl), cuda, bfloat16, triton kernels" in report
    assert report.endswith("PASSED\n")


@pytest.mark.parametrize(("fault", "evidence"), [("raise", "rank 1 broke"), ("kill", "SIGKILL")])
def test_a_lost_rank_ends_the_job(fault, evidence, tmp_path):
    result = torchrun(2, PROGRAMS / "faulty_rank.py", fault, tmp_path, timeout=90)
    assert result.returncode != 0
    assert evidence in result.stderr
    workers = [int(path.name) for path in tmp_path.iterdir()]
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
