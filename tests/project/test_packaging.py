"""The package as pip installs it, away from the checkout."""

import shutil
from pathlib import Path

import pytest
from processes import python, succeeded

ROOT = Path(__file__).parents[2]
PROGRAM = """
import os, sys
os.chdir(sys.argv[1])
sys.path[0] = sys.argv[1]
import ep_moe
from importlib.metadata import distribution
(command,) = distribution("ep-moe").entry_points
assert ep_moe.__file__.startswith(sys.argv[1])
assert command.load()("check tiny --ranks=2 --tokens=20 --device=cpu".split()) == 0
assert command.load()(["run", sys.argv[2], "--ranks=2", "--max-new-tokens=2", "--device=cpu"]) == 0
"""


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


def test_the_core_needs_torch_alone(tmp_path):
    (tmp_path / "load.json").write_text('{"load": {"layer": [3, 1]}}')
    (tmp_path / "book.txt").write_text("word " * 99)
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "deepspeed", "matplotlib", "pytest", "datasets", "ijson"]))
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
