"""The scripts in examples/, and the Python and the commands in the docs."""

import importlib.util
import re
from pathlib import Path

import pytest
from processes import ON_CPUS, python, succeeded, torchrun

from ep_moe.cli import main

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND = re.compile(r"^(?:ep-moe|torchrun .*--nproc-per-node (\d+) -m (?:-- )?ep_moe) ([^#\n]*)", re.MULTILINE)
COMMANDS = {name: COMMAND.findall(text) for name, text in PAGES.items() if COMMAND.search(text)}
SNIPPETS = [
    pytest.param(code, id=f"{name}-{number}")
    for name, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs_and_its_assertions_hold(code):
    assert "assert" in code
    exec(code, names := {})
    for test in (value for name, value in names.items() if name.startswith("test_")):
        for ranks in test.pytestmark[0].args[1]:
            test(world_size=ranks)


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_run(page, tmp_path, monkeypatch):
    """In turn, but small: simulated, with tiny models and a few steps."""
    families = pytest.importorskip("families")
    monkeypatch.chdir(tmp_path)
    for part in (families.tiny_model("mixtral", num_hidden_layers=1, num_local_experts=8), families.word_tokenizer()):
        part.save_pretrained("MODEL")
    for name in ("book.txt", "prompts.txt"):
        Path(name).write_text("w1 w2 w3 w4 w5\n" * 3)
    Path("chats.jsonl").write_text('{"instruction": "w1 w2", "output": "w3"}\n' * 3)
    for number, (ranks, command) in enumerate(COMMANDS[page], 1):
        verb, *options = re.sub(r"ibm-granite/\S+", "MODEL", command).replace("deepseek-v3", "tiny").split()
        brief = dict(train=[f"--steps={number}", "--length=4"], run=["--max-new-tokens=2"]).get(verb, [])
        where = [] if verb == "balance" else ["--device=cpu", *([f"--ranks={ranks}"] if ranks else [])]
        assert main([verb, *options, *brief, *where, "--traceback"]) == 0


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
