import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from processes import succeeded, torchrun

from ep_moe.cli import main, train_loop


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = (torch.arange(600) ** 2 % 23).tolist()
    (tmp_path / "text.txt").write_text(" ".join(f"w{word}" for word in words))

    def run(config, options):
        common = f"--text={tmp_path}/text.txt --device=cpu --batch=8 --length=16 --log-every=1 --warmup=2 --traceback"
        assert main(["train", str(config), *common.split(), *options.split()]) == 0
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize("router", ["", "[router]\nselection_bias = true"], ids=["loss", "bias"])
def test_resuming_at_other_sizes_gives_the_losses_of_an_uninterrupted_run(train, router, tmp_path):
    config = tmp_path / "layer.toml"
    config.write_text(f"hidden_size = 32\nintermediate_size = 16\nnum_experts = 8\ntop_k = 2\n{router}")
    want = train(config, "--steps=8")
    assert want[-1] < want[0] - 0.5
    assert train(config, f"--steps=4 --ranks=4 --ep=2 --checkpoint={tmp_path}/saved") == pytest.approx(want[:4], 1e-5)
    for number, layout in enumerate(
        ["--ranks=1", "--ranks=4 --recompute --transport=static", "--ranks=4 --fsdp --chunks=2"]
    ):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / str(number))
        assert train(config, f"--steps=8 --checkpoint={folder} --resume {layout}") == pytest.approx(want[4:], 1e-5)


@pytest.mark.gpu
def test_in_bf16_over_nccl(train, tmp_path):
    want = train("tiny", "--steps=4")
    options = f"--text={tmp_path}/text.txt --batch=8 --length=16 --log-every=1 --warmup=2 --steps=4 --fsdp --share-gpu"
    report = succeeded(torchrun(2, "-m", "--", "ep_moe", "train", "tiny", *options.split()))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", report)]
    assert losses == pytest.approx(want, rel=0.1)  # a GPU draws other random weights
    assert losses[-1] < losses[0]


def test_fine_tuning_and_export(train, tmp_path):
    families = pytest.importorskip("families")
    plain = families.tiny_model("granitemoe")
    for part in (plain, families.word_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    options = "--steps=6 --lr=1e-2 --train-last=1"
    losses = train(tmp_path / "model", f"{options} --ranks=2 --accumulate=2 --export={tmp_path}/tuned")
    assert losses == pytest.approx(train(tmp_path / "model", options), 1e-4)
    assert losses[-1] < losses[0]
    assert (tmp_path / "tuned-2/config.json").exists()  # The second run named no destination.
    tuned = type(plain).from_pretrained(tmp_path / "tuned")
    changed = {name for name, p in tuned.named_parameters() if not torch.equal(p, plain.get_parameter(name))}
    assert changed == {name for name, _ in plain.model.layers[3].named_parameters("model.layers.3")}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("--ranks=3", ValueError, "--batch 8 must be a multiple of 3 ranks"),
        ("--ranks=4 --ep=3", ValueError, "--ep 3 must divide"),
        ("--length=9999", ValueError, "text.txt has 2... tokens"),
        ("--export=x", ValueError, "needs a pretrained model"),
        (f"--checkpoint={os.devnull}/x", OSError, "--checkpoint .* is not a writable folder"),
        ("--save-every=1", ValueError, "--save-every needs --checkpoint"),
        ("--train-last=3", ValueError, "exceeds the model's 2 layers"),
        ("--lr=1e30", RuntimeError, "not finite"),
        ("--layers=1000000000", ValueError, "within the limit of 1024"),
    ],
)
def test_bad_options_are_named(train, options, error, message):
    with pytest.raises(error, match=message):
        train("tiny", options)


def test_a_checkpoint_is_not_overwritten_unasked(train, tmp_path):
    train("tiny", f"--steps=1 --checkpoint={tmp_path} --ranks=2")
    with pytest.raises(FileExistsError, match="pass --resume"):
        train("tiny", f"--steps=1 --checkpoint={tmp_path}")


def test_balancing_leaves_the_losses_as_they_are(train, tmp_path):
    want = train("tiny", f"--steps=6 --record-load={tmp_path}/load.json")
    assert {sum(load) for load in json.loads((tmp_path / "load.json").read_text())["load"].values()} == {6 * 8 * 16 * 2}
    assert main(["balance", f"{tmp_path}/load.json", "--ranks=2", f"--output={tmp_path}/placement.json"]) == 0
    for options in ("--ranks=4 --spare-slots=2", f"--ranks=4 --ep=2 --recompute --placement={tmp_path}/placement.json"):
        assert train("tiny", f"--steps=6 --rebalance-every=2 {options}") == pytest.approx(want, 1e-5)


def write_chats():
    chats = [dict(question=f"Why {'so ' * (7 * n % 30)}?", answer="As" + " is" * (n % 4)) for n in range(12)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


def test_the_loss_is_the_mean_over_the_steps_replies(train, monkeypatch, capsys):
    """Most windows of these chats have no reply, and the others have unequal shares of one."""
    pytest.importorskip("datasets")
    chat_tokens = pytest.importorskip("chat_tokens")
    plain = pytest.importorskip("families").tiny_model("mixtral", num_hidden_layers=1, vocab_size=264)
    tokenizer = chat_tokens.byte_tokenizer()
    for part in (plain, tokenizer):
        part.save_pretrained("model")
    write_chats()
    parts = []
    backward = train_loop._backward
    monkeypatch.setattr(train_loop, "_backward", lambda *given: parts.extend(given[2]) or backward(*given))
    command = "train model --text=chats.jsonl --device=cpu --batch=8 --length=16 --steps=1 --ranks=2 --accumulate=2"
    assert main(command.split()) == 0
    report = capsys.readouterr().out
    assert r"<|start|>user\nWhy ?<|end|>\n<|start|>assistant\n[[As<|end|>]]\n" in report.partition("step 1")[0]

    inputs, labels = (torch.cat([part[field] for part in parts]) for field in (0, 1))
    assert set(tokenizer.convert_ids_to_tokens(labels[labels >= 0])) <= {"A", "s", "i", "\u0120", "<|end|>"}
    assert len({int((part.labels >= 0).sum()) for part in parts}) > 1
    loss = torch.nn.functional.cross_entropy(plain(inputs).logits.flatten(0, 1), labels.flatten())
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(plain.parameters())))
    assert float(re.search(r"loss (\S+)", report)[1]) == pytest.approx(loss.item(), 1e-5)
    assert float(re.search(r"norm (\S+)", report)[1]) == pytest.approx(norm.item(), abs=2e-3)


def test_a_byte_level_model_learns_replies_alike_at_any_number_of_ranks(train, capsys):
    pytest.importorskip("datasets")
    write_chats()

    def report(options):
        assert main(f"train tiny --text=chats.jsonl --device=cpu --batch=4 --length=8 --steps=3 {options}".split()) == 0
        out = capsys.readouterr().out
        return out.splitlines()[2].strip(), float(re.search(r"loss (\S+)", out)[1])

    example, loss = report("--accumulate=2")
    assert example == r"user: Why ?\nassistant: [[As\n]]"
    assert report("--accumulate=2 --ranks=2")[1] == pytest.approx(loss, 1e-5)
    assert report("--learn-prompts")[0] == r"[[user: Why ?\nassistant: As\n]]"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl_moe_text", "--ep=1"),
        ("qwen3_vl_moe_text", "--fsdp --recompute"),
        ("glm_moe_dsa", "--train-last=1 --recompute"),
        ("glm_moe_dsa", "--train-last=1 --fsdp"),
    ],
)
def test_parameters_that_text_never_reaches(family, options, train):
    """The first has a vision tower, and the second an indexer in each layer."""
    families = pytest.importorskip("families")
    for part in (families.tiny_published_model(family, num_hidden_layers=2), families.word_tokenizer()):
        part.save_pretrained("model")
    options += " --lr=1e-2"
    want = train("model", f"--steps=3 {options.replace('--fsdp', '')}")
    spread = f"{options} --ranks=2 --accumulate=2 --checkpoint=run --resume"
    assert train("model", f"--steps=2 {spread}") + train("model", f"--steps=3 {spread}") == pytest.approx(want, 1e-4)
