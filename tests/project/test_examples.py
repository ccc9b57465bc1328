"""The scripts in examples/, and the Python, the commands and the links in the docs."""

import ast
import importlib.util
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from processes import ON_CPUS, succeeded, torchrun

from ep_moe import MoE, MoEConfig
from ep_moe.cli import main

ROOT = Path(__file__).parents[2]
FILES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
PAGES = {page.name: page.read_text("utf-8") for page in FILES}
GRANITE = re.compile(r"ibm-granite/[\w.-]+")
COMMAND = re.compile(r"^(?:ep-moe|torchrun .*--nproc-per-node (\d+) -m (?:-- )?ep_moe) ([^#\n]*)", re.MULTILINE)
SHELL = {name: "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items()}
COMMANDS = {name: COMMAND.findall(text) for name, text in SHELL.items() if COMMAND.search(text)}
OUTPUT_FLAG = re.compile(r"--(?:record-load|output|plot|checkpoint|export) (\S+)")
REPORTS = {
    "balance": r"busiest",
    "check": r"PASSED",
    "plan": r"fits",
    "run": r"tokens/s",
    "train": r"loss \d",
}
SNIPPETS = [
    pytest.param(code, id=f"{name}-{number}")
    for name, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]
STEPS = 5
PRINTED_PRECISION = 2e-4  # The examples print four decimals.


class NoteAssertions(ast.NodeTransformer):
    """Follows each assertion with a call of `note_passed(line)`."""

    def __init__(self):
        self.lines = set()

    def visit_Assert(self, node):
        self.lines.add(node.lineno)
        return [node, *ast.parse(f"note_passed({node.lineno})").body]

    def visit_Expr(self, node):
        is_assertion = isinstance(node.value, ast.Call) and "assert" in ast.unparse(node.value.func)
        return self.visit_Assert(node) if is_assertion else node


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_reaches_and_passes_its_assertions(code):
    assertions = NoteAssertions()
    tree = assertions.visit(ast.parse(code))
    passed = set()
    names = {"note_passed": passed.add}
    exec(compile(tree, "<snippet>", "exec"), names)
    for test in (value for name, value in names.items() if name.startswith("test_")):
        for ranks in test.pytestmark[0].args[1]:
            test(world_size=ranks)
    assert assertions.lines, "a snippet must check its own result"
    assert passed == assertions.lines


@pytest.fixture
def model_folder(tmp_path):
    families = pytest.importorskip("families")
    folder = tmp_path / "MODEL"
    families.tiny_model("mixtral", num_hidden_layers=2, num_local_experts=8).save_pretrained(folder)
    families.word_tokenizer().save_pretrained(folder)
    return folder


def test_the_readmes_two_lines_change_the_kernels_and_not_the_logits(model_folder):
    diff = re.search(r"```diff\n(.*?)```", PAGES["README.md"], re.DOTALL)[1]
    lines = GRANITE.sub(model_folder.as_posix(), diff).splitlines()

    def model_without(sign):
        names = {}
        exec("\n".join(line[1:] for line in lines if not line.startswith(sign)), names)
        return names["model"]

    before = model_without("+")
    after = model_without("-")
    tokens = torch.randint(before.config.vocab_size, (2, 8))
    assert sum(line.startswith("+") for line in lines) == 2
    assert before.config._experts_implementation != after.config._experts_implementation == "ep_moe"
    torch.testing.assert_close(after(tokens).logits, before(tokens).logits)


TRAINER_SCRIPT = """
import sys
import torch
import transformers
import ep_moe.integrations.transformers

name, folder = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
data = [dict(input_ids=row, labels=row) for row in torch.arange(32).view(4, 8).tolist()]
step = dict(max_steps=1, per_device_train_batch_size=2, optim="sgd", learning_rate=0.5, max_grad_norm=0)
args = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **step)
{two_lines}
trainer.train()
trainer.save_model()
"""


@pytest.mark.slow
def test_the_two_lines_for_a_trainer_take_the_step_of_one_process(model_folder, tmp_path):
    pytest.importorskip("accelerate")
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    two_lines = "\n".join(re.findall(r"^\+(.*)", PAGES["finetuning.md"], re.MULTILINE))
    script = tmp_path / "script.py"
    script.write_text(TRAINER_SCRIPT.format(two_lines=two_lines))
    succeeded(torchrun(2, script, model_folder, tmp_path / "tuned", **ON_CPUS))

    plain = load(model_folder, experts_implementation="eager")
    tokens = torch.arange(32).view(4, 8)
    plain(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    torch.testing.assert_close(load(tmp_path / "tuned").state_dict(), plain.state_dict())


@pytest.mark.slow
def test_the_whole_recipe_lowers_the_held_out_loss(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    families = pytest.importorskip("families")
    page = PAGES["finetuning.md"]
    tokenizer = families.letter_tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = "!"
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}!{% endfor %}"
    monkeypatch.chdir(tmp_path)
    tokenizer.save_pretrained("MODEL")
    families.tiny_model("granitemoe", vocab_size=len(tokenizer), max_position_embeddings=128).save_pretrained("MODEL")
    Path("tune.py").write_text(GRANITE.sub("MODEL", re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]))
    report = succeeded(torchrun(2, "tune.py", **ON_CPUS))
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", report).groups())
    assert after < before
    assert main([*shlex.split(re.search(r"ep-moe (run tuned .*)", page)[1]), "--max-new-tokens=2"]) == 0
    assert "Add 30 and 12." in capsys.readouterr().out


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_report_and_write_their_results(page, model_folder, monkeypatch, capsys):
    """The commands run in order, on simulated ranks, with tiny models and a few steps."""
    monkeypatch.chdir(model_folder.parent)
    for name in ("book.txt", "prompts.txt"):
        Path(name).write_text("w1 w2 w3 w4 w5\n" * 3)
    Path("chats.jsonl").write_text('{"instruction": "w1 w2", "output": "w3"}\n' * 3)
    for number, (ranks, command) in enumerate(COMMANDS[page], 1):
        verb, *options = GRANITE.sub("MODEL", command).replace("deepseek-v3", "tiny").split()
        brief = dict(train=[f"--steps={number}", "--length=4"], run=["--max-new-tokens=2"]).get(verb, [])
        where = [] if verb in ("balance", "plan") else ["--device=cpu", *([f"--ranks={ranks}"] if ranks else [])]
        assert main([verb, *options, *brief, *where, "--traceback"]) == 0
        assert re.search(REPORTS[verb], capsys.readouterr().out), command
        for path in map(Path, OUTPUT_FLAG.findall(command)):
            assert any(path.iterdir()) if path.is_dir() else path.read_bytes(), command


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", FILES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def printed_losses(report):
    return [float(loss) for loss in re.findall(r"step \d: loss (\S+)", report)]


def losses_in_one_process(model, loss_of, batches, lr, max_norm=float("inf")):
    """The first batch's loss at each step of AdamW on the mean of all batches' losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    first_losses = []
    for _ in range(STEPS):
        losses = torch.stack([loss_of(batch) for batch in batches])
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        first_losses.append(losses[0].item())
    return pytest.approx(first_losses, abs=PRINTED_PRECISION)


def losses_in_plain_transformers(folder, batches, max_norm=float("inf")):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()
    return losses_in_one_process(model, lambda tokens: model(tokens, labels=tokens).loss, batches, 1e-4, max_norm)


def run_as_its_docstring_says(name, folder):
    """Returns the printed losses, and each rank's random generator as the example seeds it."""
    script = ROOT / "examples" / name
    ranks, arguments = re.search(rf"(\d+) examples/{name} (.*)", script.read_text()).groups()
    paths = [folder / argument for argument in arguments.split()]
    report = succeeded(torchrun(ranks, script, *paths, **ON_CPUS))
    assert all(any(path.iterdir()) for path in paths)
    return printed_losses(report), [torch.Generator().manual_seed(rank) for rank in range(int(ranks))]


def test_the_one_device_example_trains_as_plain_transformers_does(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["with_transformers.py", str(model_folder)])
    tokens = runpy.run_path(str(ROOT / "examples/with_transformers.py"))["tokens"]
    assert printed_losses(capsys.readouterr().out) == losses_in_plain_transformers(model_folder, [tokens.cpu()])


@pytest.mark.slow
def test_the_ddp_example_trains_as_one_process_does(tmp_path):
    losses, generators = run_as_its_docstring_says("with_ddp.py", tmp_path)
    torch.manual_seed(0)
    layer = MoE(MoEConfig(hidden_size=64, intermediate_size=32, num_experts=8, top_k=2))

    def loss_of(x):
        out, routing = layer(x, return_routing=True)
        return (out - x).square().mean() + 0.01 * routing.balance_loss()

    batches = [torch.randn(128, 64, generator=generator) for generator in generators]
    assert losses == losses_in_one_process(layer, loss_of, batches, lr=1e-2, max_norm=1.0)


SHARDED_EXAMPLES = {"with_fsdp.py": 1.0, "with_deepspeed.py": 1.0, "with_autoep.py": float("inf")}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARDED_EXAMPLES)
def test_a_sharded_example_trains_as_plain_transformers_does(name, model_folder):
    if name != "with_fsdp.py" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    losses, generators = run_as_its_docstring_says(name, model_folder.parent)
    batches = [torch.randint(64, (2, 32), generator=generator) for generator in generators]
    assert losses == losses_in_plain_transformers(model_folder, batches, max_norm=SHARDED_EXAMPLES[name])


def test_every_example_has_a_test():
    tested = {"with_transformers.py", "with_ddp.py", *SHARDED_EXAMPLES}
    tested.add("rl_with_vllm.py")  # It needs vLLM, so its test is in tests/integrations/serving.
    assert {script.name for script in ROOT.glob("examples/*.py")} == tested
