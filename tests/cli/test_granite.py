import functools
import json
import re

import pytest
import torch

from ep_moe import integrations, plan_placement, reference, simulate
from ep_moe.cli import main
from ep_moe.cli.run import DEFAULT_MODEL
from ep_moe.training import LoadMeter

transformers = pytest.importorskip("transformers")
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Water boils at", "One, two, three, four, five,"]


def observe(model, tokens, **options):
    with torch.no_grad():
        return model(tokens).logits, model.generate(tokens, max_new_tokens=10, do_sample=False, **options).tolist()


def expert_bytes(model):
    return sum(p.untyped_storage().nbytes() for name, p in model.named_parameters() if ".experts." in name)


@pytest.mark.download
def test_granite_equals_plain_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    want, all_expert_bytes = [observe(plain, tokens) for tokens in prompts], expert_bytes(plain)
    del plain

    def on_rank(placement, share, group):
        model = integrations.transformers.from_pretrained(
            DEFAULT_MODEL, group, placement=placement, dtype=torch.float32
        )
        meter = LoadMeter(model)
        logits, text = observe(model, prompts[group.rank()], synced_gpus=True)
        want_logits, want_text = want[group.rank()]
        assert text[0][: len(want_text[0])] == want_text[0]
        assert expert_bytes(model) == share * all_expert_bytes
        error = reference.relative_error(logits, want_logits)
        print(f"{group.size()} ranks: logits differ by {error:.1e}")
        assert error < 1e-4
        return meter.take(group)

    loads = simulate(functools.partial(on_rank, None, 1 / 2), 2)[0]
    planned = {name: plan_placement(load, 4, spare_slots=4) for name, load in loads.items()}
    simulate(functools.partial(on_rank, planned, 9 / 32), 4)


@pytest.mark.download
def test_an_adapter_learns_and_gives_the_same_loss_in_plain_peft(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    chats = [
        [
            dict(role="system", content="Be brief."),
            dict(role="user", content=f"Double {n}."),
            dict(role="assistant", content=f"Twice {n} makes {2 * n}, friend."),
        ]
        for n in range(10, 31)
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(dict(messages=chat)) for chat in chats))
    options = (
        f"--text={tmp_path}/chats.jsonl --export={tmp_path}/adapter --lora=4 --steps=3 --batch=2 --warmup=1 --lr=1e-3"
    )
    assert main(["train", DEFAULT_MODEL, *options.split(), "--ranks=2", "--device=cpu", "--traceback"]) == 0
    before, after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))

    plain = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    plain, tokenizer = (
        peft.PeftModel.from_pretrained(plain, tmp_path / "adapter"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter"),
    )
    prompt = tokenizer.apply_chat_template(chats[-1][:2], add_generation_prompt=True, return_dict=False)
    reply = tokenizer(chats[-1][2]["content"] + tokenizer.eos_token).input_ids
    with torch.no_grad():
        loss = plain(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
    print(f"held-out loss {before} before, {after} after, and {loss} in plain PEFT")
    assert after < before / 2
    assert loss == pytest.approx(after, 1e-4)
