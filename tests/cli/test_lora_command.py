"""`ep-moe train --lora`, and which tokens of its data count."""

import json
import re

import pytest
import torch

from ep_moe.cli import main
from ep_moe.cli.corpus import read_corpus

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
# w1 to w3 open a turn of the user, the assistant or a tool, and w4 ends one.
TEMPLATE = (
    "{% for m in messages %}w{{ {'user': 1, 'assistant': 2, 'tool': 3}[m.role] }} {{ m.content }} "
    "{% for call in m.tool_calls or [] %}{{ call.function.name }} w9 {% endfor %}w4 w5 {% endfor %}"
)


def chat_tokenizer():
    tokenizer = families.word_tokenizer()
    tokenizer.add_special_tokens(dict(eos_token="w4"))
    tokenizer.add_tokens([transformers.AddedToken("w4", single_word=True, special=True)], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def chat(*said):
    return dict(messages=[dict(role=("user", "assistant")[i % 2], content=text) for i, text in enumerate(said)])


def example(number):
    return chat(
        " ".join(f"w{10 + (number + i) % 9}" for i in range(1 + number % 5)),
        f"w2{number % 3} w30" + " w31" * (number % 2),
    )


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    families.tiny_model("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=32).save_pretrained("model")
    chat_tokenizer().save_pretrained("model")
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(example(number)) for number in range(43)))

    def run(options):
        common = "train model --text=chats.jsonl --lora=2 --device=cpu --batch=8 --lr=0.02 --warmup=1 --log-every=1"
        assert main([*common.split(), "--traceback", *options.split()]) == 0
        report = capsys.readouterr().out
        return [[float(loss) for loss in re.findall(f"  {kind} (\\S+)", report)] for kind in ("loss", "held-out loss")]

    return run


def loss_on_replies(model, chats):
    tokenizer, losses = chat_tokenizer(), []
    for messages in (record["messages"] for record in chats):
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        reply = slice(ids.tolist().index(2) + 1, len(ids) - 1)
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[reply.start - 1 : reply.stop - 1].tolist()
    return sum(losses) / len(losses)


def test_the_adapter_gives_the_same_held_out_loss_in_plain_peft(train):
    _, (before, after) = train("--steps=6")
    assert after < before - 0.3
    model, held_out = transformers.AutoModelForCausalLM.from_pretrained("model"), [example(n) for n in (42, 28, 14)]
    assert loss_on_replies(model, held_out) == pytest.approx(before, 1e-5)
    assert loss_on_replies(peft.PeftModel.from_pretrained(model, "adapter"), held_out) == pytest.approx(after, 1e-5)
    assert transformers.AutoTokenizer.from_pretrained("adapter").chat_template == TEMPLATE


def test_run_answers_with_the_adapter_as_plain_peft_does(train, capsys):
    train("--steps=6")
    tokenizer = chat_tokenizer()
    prompt = tokenizer.apply_chat_template(chat("w11 w12")["messages"], return_tensors="pt")

    def answer(model):
        tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    untuned = answer(base)
    tuned = answer(peft.PeftModel.from_pretrained(base, "adapter"))
    assert main(["run", "adapter", "--prompt=w11 w12", "--max-new-tokens=4", "--ranks=2", "--device=cpu"]) == 0
    assert f"w11 w12\n{tuned}\n" in capsys.readouterr().out
    assert tuned != untuned
    assert main(["train", "adapter", "--text=chats.jsonl"]) == 1
    assert "adapter is an adapter; merge it" in capsys.readouterr().err


def test_resuming_at_other_sizes(train):
    losses, held_out = train("--steps=7 --ranks=1")  # past the end of an epoch
    first = train("--steps=3 --ranks=4 --ep=2 --fsdp --checkpoint=saved")
    second = train(
        "--steps=7 --ranks=2 --accumulate=2 --recompute --spare-slots=2 --rebalance-every=2 --checkpoint=saved --resume"
    )
    assert first[0] + second[0] == pytest.approx(losses, 1e-4)
    assert second[1] == pytest.approx([first[1][-1], held_out[-1]], 1e-4)


@pytest.mark.parametrize("packing", ["fp8", "mxfp4"])
def test_a_quantized_base(train, packing):
    _, (before, after) = train(f"--steps=4 --quantize={packing} --export=out")
    assert after < before - 0.2
    assert peft.PeftConfig.from_pretrained("out").r == 2


@pytest.mark.parametrize(
    ("record", "learned"),
    [
        (chat("w10", "w11 w12", "w11 w12", "w13"), [11, 12, 4, 13, 4]),
        (chat("w10", "w2"), [2, 4]),
        (chat("w10"), []),
        (dict(prompt="w10 w11 ", completion="w12"), [12, 4]),
        (dict(text="w10 w11"), [10, 11, 4]),
        (
            dict(
                messages=[
                    dict(role="assistant", tool_calls=[dict(type="function", function=dict(name="w20", arguments={}))]),
                    dict(role="tool", content="w21"),
                ]
            ),
            [20, 9, 4],
        ),
    ],
)
def test_only_replies_are_learned(record, learned, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(record))
    corpus = read_corpus([path], chat_tokenizer(), replies_only=True)
    assert corpus.tokens[corpus.is_target].tolist() == learned


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model --text=chats.jsonl --quantize=fp8", "--quantize needs --lora"),
        ("tiny --text=chats.jsonl --lora=2", "--lora needs a pretrained model"),
        ("model --text=chats.jsonl --lora=2 --train-last=1", "leave out --train-last"),
        ("model --text=chats.jsonl --lora=2 --export=model", "model already holds model.safetensors"),
        ("model --text=questions.jsonl --lora=2", "no text or reply to learn from"),
    ],
)
def test_refusals(options, message, train, tmp_path, capsys):
    (tmp_path / "questions.jsonl").write_text(json.dumps(chat("w10")))
    assert main(["train", *options.split()]) != 0
    assert message in capsys.readouterr().err


def test_a_folder_that_the_export_would_refuse_is_refused_before_training(train, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/generation_config.json").write_text("{}")
    assert main(["train", "model", "--text=chats.jsonl", "--lora=2", "--export=out", "--steps=1"]) == 1
    out, err = capsys.readouterr()
    assert "out already holds generation_config.json" in err
    assert "loss" not in out


def test_the_recorded_load_has_no_padding(train, tmp_path):
    """Two steps of 20 are one epoch over the 40 chats that are not held out."""
    train("--steps=2 --batch=20 --ranks=2 --recompute --record-load=load.json")
    model = transformers.AutoConfig.from_pretrained("model")
    trained = [example(number)["messages"] for number in range(43) if number not in (42, 28, 14)]
    inputs = sum(len(chat_tokenizer().apply_chat_template(messages, return_dict=False)) - 1 for messages in trained)
    loads = json.loads((tmp_path / "load.json").read_text())["load"].values()
    assert {sum(load) for load in loads} == {inputs * model.num_experts_per_tok}
