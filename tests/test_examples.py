"""The scripts in examples/, and the Python in the docs."""

import importlib.util
import re
from pathlib import Path

import pytest
from processes import ON_CPUS, python, succeeded, torchrun

ROOT = Path(__file__).parent.parent
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs_and_its_assertions_hold(code):
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_an_example_learns(script, tmp_path):
    source = script.read_text()
    if "import deepspeed" in source and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    pytest.importorskip("families").tiny_model("mixtral", num_hidden_layers=2).save_pretrained(tmp_path / "MODEL")
    ranks, names = re.search(rf"(\d*) examples/{script.name} (.*)", source).groups()
    command = [script, *(tmp_path / name for name in names.split())]
    report = succeeded(torchrun(ranks, *command, **ON_CPUS) if ranks else python(*command, **ON_CPUS))
    losses = [float(loss) for loss in re.findall(r"step \d: loss (\S+)", report)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]
    assert "FOLDER" not in names or any((tmp_path / "FOLDER").iterdir())
