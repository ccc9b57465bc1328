"""The package's metadata, and the package as pip installs it, away from the checkout."""

import ast
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from processes import python, succeeded

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DEVELOPERS_EXTRAS = {"test", "lint", "dev"}
PROGRAM = """
import os, sys
os.chdir(sys.argv[1])
sys.path[0] = sys.argv[1]
import ep_moe
from importlib.metadata import distribution
(command,) = distribution("ep-moe").entry_points.select(group="console_scripts")
(plug_in,) = distribution("ep-moe").entry_points.select(group="vllm.general_plugins")
assert plug_in.load().__code__.co_filename.startswith(sys.argv[1])
assert ep_moe.__file__.startswith(sys.argv[1])
assert command.load()("check tiny --ranks=2 --tokens=20 --device=cpu".split()) == 0
assert command.load()(["run", sys.argv[2], "--ranks=2", "--max-new-tokens=2", "--device=cpu"]) == 0
"""


def modules_of(requirements):
    """The modules that the requirements provide. Each has its distribution's name, except Megatron-Core's."""
    names = {Requirement(text).name.lower().replace("-", "_") for text in requirements}
    return {"megatron" if name == "megatron_core" else name for name in names} - {"ep_moe"}


def third_party_imports(folder):
    """Each third-party module that is imported anywhere under `folder`, with one of the files that import it."""
    found = {}
    for file in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0]: file for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                found[node.module.partition(".")[0]] = file
    ours_or_pythons = {"ep_moe", "_typeshed", *sys.stdlib_module_names}
    return {module: file for module, file in found.items() if module not in ours_or_pythons}


CORE_MODULES = modules_of(PROJECT["dependencies"])
OPTIONAL_MODULES = modules_of(text for name in EXTRAS.keys() - DEVELOPERS_EXTRAS for text in EXTRAS[name])


def test_the_package_declares_exactly_what_it_imports():
    imported = third_party_imports(ROOT / "ep_moe")
    # The helpers for users' tests run under those users' own pytest.
    assert imported.pop("pytest").is_relative_to(ROOT / "ep_moe/testing")
    declared = CORE_MODULES | OPTIONAL_MODULES
    assert {module: file for module, file in imported.items() if module not in declared} == {}
    assert declared - imported.keys() == set()


def test_pre_commit_pins_the_same_ruff_as_ci():
    yaml = pytest.importorskip("yaml")
    config = yaml.safe_load((ROOT / ".pre-commit-config.yaml").read_text())
    hooks = [hook for repo in config["repos"] for hook in repo["hooks"]]
    pins = {pin for hook in hooks for pin in hook.get("additional_dependencies", ())}
    assert pins == {text for text in EXTRAS["lint"] if Requirement(text).name == "ruff"}


@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere(source, tmp_path):
    families, site = pytest.importorskip("families"), tmp_path / "site"
    for part in (families.tiny_model("mixtral", num_hidden_layers=1), families.word_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    if source == "wheel":
        succeeded(python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT))
    elif not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    succeeded(
        python(
            "-m", "pip", "install", "--no-deps", "--target", site, next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
        )
    )
    assert (site / "ep_moe/py.typed").exists()
    assert (site / "bin/ep-moe").exists()
    assert "tokens/s" in succeeded(python("-c", PROGRAM, site, tmp_path / "model"))


def test_the_core_needs_no_extra(tmp_path):
    absent = sorted(OPTIONAL_MODULES - {"jinja2"} | {"pytest"})  # torch itself depends on jinja2.
    (tmp_path / "load.json").write_text('{"load": {"layer": [3, 1]}}')
    (tmp_path / "book.txt").write_text("word " * 99)
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import ep_moe, ep_moe.testing
from ep_moe.cli import main
assert main(["check", "tiny", "--ranks=2", "--device=cpu", "--transport=static"]) == 0
assert main(["check", "tiny", "--backend=triton"]) == main(["run"]) == 1
assert main(["balance", "{tmp_path}/load.json", "--ranks=2", "--plot=a.png"]) == 1
assert main(["train", "tiny", "--text={tmp_path}/book.txt", "--steps=1", "--device=cpu"]) == 0
assert main(["train", "tiny", "--text={tmp_path}/load.json"]) == 1
ep_moe.integrations.deepspeed
"""
    errors = python("-c", program).stderr
    assert all(
        f"pip install {name}" in errors for name in ("triton", "'transformers", "matplotlib", "datasets", "'deepspeed")
    ), errors
