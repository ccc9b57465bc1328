import pytest
import torch

from ep_moe import integrations, reference, simulate
from ep_moe.cli.run import DEFAULT_MODEL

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

    def on_rank(group):
        model = integrations.transformers.from_pretrained(DEFAULT_MODEL, group, dtype=torch.float32)
        logits, text = observe(model, prompts[group.rank()], synced_gpus=True)
        want_logits, want_text = want[group.rank()]
        assert text[0][: len(want_text[0])] == want_text[0]
        assert expert_bytes(model) * group.size() == all_expert_bytes
        return reference.relative_error(logits, want_logits)

    for ranks in (2, 4):
        errors = simulate(on_rank, ranks)
        print(f"{ranks} ranks: logits differ by {max(errors):.1e}")
        assert max(errors) < 1e-4
