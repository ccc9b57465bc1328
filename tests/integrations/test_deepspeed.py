import importlib.util
import re

import pytest
from processes import ON_CPUS, PROGRAMS, succeeded, torchrun

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")


@pytest.mark.parametrize(("way", "cases"), [("own", 22 + 17), ("autoep", 19 + 17)])
def test_steps_and_checkpoints_equal_one_process(way, cases, tmp_path):
    """The last 17 cases are the features of programs/deepspeed_features.py."""
    report = succeeded(torchrun(4, PROGRAMS / "deepspeed_cases.py", way, tmp_path, **ON_CPUS))
    errors = {case: float(error) for case, error in re.findall(r"RESULT (.*): (\S+)", report)}
    print(errors)
    assert len(errors) == cases
    assert all(error < 1e-5 for error in errors.values()), errors
