"""The plug-in's entry point, which needs no vLLM. `launch/host.sh vllm` runs the tests in `serving/`, which do."""

import pkgutil
import sys
import tomllib
from pathlib import Path

import pytest
from processes import python, succeeded

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(ENTRY_POINT,) = PROJECT["entry-points"]["vllm.general_plugins"].values()


@pytest.mark.parametrize("switch", ["", "0"])
def test_with_the_switch_off_it_imports_nothing_else(switch):
    program = f"""
import os, pkgutil, sys
before = set(sys.modules)
pkgutil.resolve_name("{ENTRY_POINT}")()
print(*sys.modules.keys() - before)
"""
    assert succeeded(python("-c", program, EP_MOE_VLLM=switch, PYTHONPATH=str(ROOT))).split() == ["ep_moe_vllm"]


def test_a_switch_that_is_neither_on_nor_off_raises(monkeypatch):
    monkeypatch.setenv("EP_MOE_VLLM", "true")
    with pytest.raises(ValueError, match="EP_MOE_VLLM must be 1 or 0, not 'true'"):
        pkgutil.resolve_name(ENTRY_POINT)()


def test_without_vllm_it_says_what_to_install(monkeypatch):
    monkeypatch.setenv("EP_MOE_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'vllm==0\.36\.\*'"):
        pkgutil.resolve_name(ENTRY_POINT)()
