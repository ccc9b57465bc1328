"""`from_pretrained` with an adapter's folder or a class of one's choice, beside plain transformers and PEFT."""

import shutil

import pytest
import torch
from hosts import TOKENS

from ep_moe import integrations, reference, simulate

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
ours = integrations.transformers
CAUSAL = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    families.tiny_model("qwen3_moe", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def save_adapter(base, folder, kind=CAUSAL, task="CAUSAL_LM"):
    targets = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    lora = peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, **targets)
    model = peft.get_peft_model(kind.from_pretrained(base), lora).eval()
    model.save_pretrained(folder)
    return model


def load_and_compare(folder, want, **options):
    def on_rank(group):
        model = ours.from_pretrained(folder, group, **options)
        with torch.no_grad():
            assert reference.relative_error(model(TOKENS)[0], want(TOKENS)[0]) < 1e-5
        return model

    return simulate(on_rank, 2)[0]


@pytest.mark.parametrize(
    ("kind", "task"),
    [(CAUSAL, "CAUSAL_LM"), (CLASSIFIER, "SEQ_CLS"), (transformers.AutoModel, None)],
    ids=["language model", "classifier", "no task"],
)
def test_an_adapter_finds_its_base_and_its_class(kind, task, base, tmp_path):
    want = save_adapter(base, tmp_path / "adapter", kind, task)
    model = load_and_compare(tmp_path / "adapter", want)
    assert not model.training
    assert not any(weight.requires_grad for name, weight in model.named_parameters() if "lora_" in name)


def test_an_adapter_can_train_on(base, tmp_path):
    want = save_adapter(base, tmp_path / "adapter")
    model = load_and_compare(tmp_path, want, subfolder="adapter", is_trainable=True)
    assert model.get_nb_trainable_parameters() == want.get_nb_trainable_parameters()


def test_a_model_beside_the_adapter_is_its_base(base, tmp_path):
    want = save_adapter(base, base)
    load_and_compare(shutil.move(base, tmp_path / "moved"), want)


def test_an_adapter_of_qwen3_omni_goes_on_its_thinker(tmp_path):
    published = families.tiny_published_model("qwen3_omni_moe_text", num_hidden_layers=2)
    published.save_pretrained(tmp_path / "base")
    published.thinker.name_or_path = str(tmp_path / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"], init_lora_weights=False)
    want = peft.get_peft_model(published.thinker, lora).eval()
    want.save_pretrained(tmp_path / "adapter")
    load_and_compare(tmp_path / "adapter", want)


def test_a_lost_base_is_named(base, tmp_path):
    save_adapter(base, tmp_path / "adapter")
    shutil.rmtree(base)
    with pytest.raises(OSError, match=r"adapter is an adapter for .*base, which did not load"):
        simulate(lambda group: ours.from_pretrained(tmp_path / "adapter", group), 2)


def test_an_adapter_for_another_class_is_not_left_out_silently(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", transformers.AutoModel, None)
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        simulate(lambda group: ours.from_pretrained(tmp_path / "adapter", group, model_class=CAUSAL), 2)


class RewardModel(transformers.Qwen3MoeForSequenceClassification):
    def forward(self, tokens):
        return (super().forward(tokens).logits.tanh(),)


@pytest.mark.parametrize("kind", [CLASSIFIER, transformers.Qwen3MoeForSequenceClassification, RewardModel])
def test_a_class_of_ones_choice(kind, base, tmp_path):
    def on_rank(group):
        torch.manual_seed(0)
        model = ours.from_pretrained(base, group, model_class=kind, num_labels=1)
        ours.export(model, tmp_path / "reward")
        with torch.no_grad():
            return model(TOKENS)[0]

    rewards, _ = simulate(on_rank, 2)
    exported = kind.from_pretrained(tmp_path / "reward")
    assert rewards.shape == (len(TOKENS), 1)
    assert reference.relative_error(rewards, exported(TOKENS)[0]) < 1e-5
    torch.testing.assert_close(exported.model.state_dict(), CAUSAL.from_pretrained(base).model.state_dict())


def test_a_class_of_another_family_is_refused(base):
    with pytest.raises(ValueError, match="no class of qwen3_moe"):
        simulate(lambda group: ours.from_pretrained(base, group, model_class=transformers.MixtralForCausalLM), 2)
