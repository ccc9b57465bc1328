"""`ep-moe train` on every causal family, as it is published, with and without `--lora`."""

import contextlib
import copy
import json
import re
import string

import pytest
import torch

from ep_moe.cli import main

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
families = pytest.importorskip("families")
from safetensors.torch import load_file  # noqa: E402

from ep_moe.cli.training import adapter as train_adapter  # noqa: E402
from ep_moe.integrations.transformers.interface import expert_modules  # noqa: E402

TYPICAL = {"deepseek_v4", "jamba", "qwen3_5_moe_text"}
NOT_CAUSAL = {"diffusion_gemma_text", "openai_privacy_filter"}
CAUSAL = [
    pytest.param(family, marks=() if family in TYPICAL else pytest.mark.slow)
    for family in families.all_families()
    if family not in NOT_CAUSAL
]
TOKENS = torch.arange(30, 42)[None]
MIXER = re.compile(r"\.(self_attn|linear_attn|mamba|mixer|conv)$")


def shallow_model(family):
    """With two layers, if those show all the kinds of layer that the family's tiny model has."""

    def kinds(model):
        return {re.sub(r"\d+", "", name) for name, _ in model.named_parameters()}

    model = families.tiny_published_model(family)
    with contextlib.suppress(Exception):  # Some configs list their four layers.
        shallow = families.tiny_published_model(family, num_hidden_layers=2)
        if kinds(shallow) == kinds(model):
            return shallow
    return model


def publish(model, folder):
    for parameter in model.parameters():  # A gate that starts at zero would stop the gradient.
        parameter.data += 0.02 * torch.randn_like(parameter)
    tokenizer = families.letter_tokenizer()
    tokenizer.eos_token = "2"
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    (folder / "model/preprocessor_config.json").write_text("{}")
    texts = (string.printable[30 + first :][:11] for first in range(8))
    (folder / "data.jsonl").write_text("\n".join(json.dumps(dict(text=text)) for text in texts))
    return model


def train(folder, options):
    common = f"--text={folder}/data.jsonl --device=cpu --ranks=2 --batch=2 --length=12 --lr=1e-2 --warmup=1"
    return main(["train", f"{folder}/model", *common.split(), *options.split()])


def tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def language_model(model):
    return getattr(model, "thinker", model)


def assert_has_learned(model, before):
    losses = [
        torch.nn.functional.cross_entropy(m(TOKENS, use_cache=False).logits[0, :-1], TOKENS[0, 1:])
        for m in (model, before)
    ]
    assert losses[0].isfinite()
    assert losses[0] != losses[1]


def text_experts(model):
    decoder = set(model.get_decoder().modules())
    return [name for name, module in expert_modules(model).items() if module in decoder and "vision" not in name]


@pytest.mark.parametrize("family", CAUSAL)
def test_all_weights_train_and_are_exported_as_they_were_published(family, tmp_path):
    plain = publish(shallow_model(family), tmp_path)
    assert train(tmp_path, f"--steps=1 --export={tmp_path}/out --traceback") == 0

    source, exported = tensors(tmp_path / "model"), tensors(tmp_path / "out")
    assert {key: t.shape for key, t in exported.items()} == {key: t.shape for key, t in source.items()}
    assert max((exported[key] - source[key]).float().abs().max() for key in source) < 0.011  # One step of AdamW.
    assert (tmp_path / "out/preprocessor_config.json").exists()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == [type(plain).__name__]
    before = language_model(plain)
    after = language_model(type(plain).from_pretrained(tmp_path / "out", experts_implementation="eager"))
    for name in text_experts(before):
        assert not torch.equal(after.get_submodule(name).down_proj, before.get_submodule(name).down_proj), name
    assert_has_learned(after, before)


@pytest.mark.filterwarnings("error:.*Found (missing|unexpected) adapter keys")
@pytest.mark.parametrize("family", CAUSAL)
def test_an_adapter_reaches_every_mixer_and_all_experts_but_no_router(family, tmp_path):
    before = language_model(publish(shallow_model(family), tmp_path))
    assert train(tmp_path, f"--steps=1 --lora=2 --export={tmp_path}/out --traceback") == 0

    after = peft.PeftModel.from_pretrained(copy.deepcopy(before), tmp_path / "out")
    factors = {key: t for key, t in peft.get_peft_model_state_dict(after).items() if ".lora_B." in key}
    assert 2 * len(factors) == len(tensors(tmp_path / "out"))
    assert [key for key, factor in factors.items() if not factor.any()] == []
    adapted = {re.fullmatch(r"base_model\.model\.(.*?)(\.base_layer)?\.lora_B\.weight", key)[1] for key in factors}
    assert adapted >= set(text_experts(before))
    linears = adapted.difference(text_experts(before))
    decoder = set(before.get_decoder().modules())
    mixers = [
        name
        for name, module in before.named_modules()
        if MIXER.search(name) and module in decoder and "up_proj" not in str(module) and not expert_modules(module)
        if any(isinstance(part, torch.nn.Linear) for part in module.modules())
    ]
    assert mixers
    for mixer in mixers:
        inputs = [name for name in linears if name.startswith(f"{mixer}.") and not re.search(r"\.o(ut)?_", name)]
        assert inputs, mixer
    assert [name for name in linears if not name.startswith(tuple(mixers))] == []
    assert_has_learned(after, before)


@pytest.mark.parametrize("family", ["diffusion_gemma_text", "openai_privacy_filter", "mixtral"])
def test_a_model_that_is_no_causal_language_model_is_refused_by_name(family, tmp_path, capsys):
    model = families.tiny_model(family, num_hidden_layers=1)
    model = publish(model.model if family == "mixtral" else model, tmp_path)
    assert train(tmp_path, "--steps=1") == 1
    assert f"{type(model).__name__} that is no causal language model" in capsys.readouterr().err


def test_a_run_resumes_with_the_adapter_that_it_began_with(tmp_path, monkeypatch):
    """An earlier release adapted only `o_proj` of a latent attention."""
    publish(families.tiny_published_model("deepseek_v3", num_hidden_layers=2), tmp_path)
    choose = train_adapter.choose_targets

    def choose_fewer(*arguments):
        linears, experts = choose(*arguments)
        return train_adapter.Targets({name for name in linears if name.endswith("o_proj")}, experts)

    with monkeypatch.context() as earlier:
        earlier.setattr(train_adapter, "choose_targets", choose_fewer)
        assert train(tmp_path, f"--lora=2 --steps=2 --export={tmp_path}/straight") == 0
        assert train(tmp_path, f"--lora=2 --steps=1 --checkpoint={tmp_path}/run") == 0
    assert train(tmp_path, f"--lora=2 --steps=2 --checkpoint={tmp_path}/run --resume --export={tmp_path}/resumed") == 0
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "straight"))
