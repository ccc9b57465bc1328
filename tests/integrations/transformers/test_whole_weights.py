"""`whole_weights` with adapters and packed experts, against the checkpoint of what plain PEFT merges."""

import copy

import pytest
import torch
from hosts import make_mesh, wrap

from ep_moe import Placement, simulate

peft = pytest.importorskip("peft")
families = pytest.importorskip("families")
quantized = pytest.importorskip("quantized_folders")
safetensors = pytest.importorskip("safetensors.torch")
ours = pytest.importorskip("ep_moe.integrations.transformers")

MATRICES = ["experts.gate_up_proj", "experts.down_proj"]
UNEVEN = Placement([[5, 0, 1], [], [2, 0, 4, 3]])


def adapted(model, **changes):
    torch.manual_seed(1)
    settings = dict(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=MATRICES, init_lora_weights=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings | changes))
    for name, weight in model.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:  # These start out changing nothing.
            weight.data *= 1.5
    return model


def checkpoint_of(plain, folder):
    plain.save_pretrained(folder)
    return safetensors.load_file(folder / "model.safetensors")


CASES = {
    "experts": ("qwen3_moe", {}),
    "transposed": ("gpt_oss", {}),
    "one_matrix": ("mixtral", dict(target_parameters=MATRICES[1:], use_rslora=True)),
    "copies": ("qwen3_moe", dict(target_modules=["embed_tokens", "o_proj"], modules_to_save=["lm_head", "norm"])),
    "dora": ("granitemoe", dict(target_parameters=None, use_dora=True)),
}


@pytest.mark.slow_unless("experts|copies")
@pytest.mark.parametrize("case", CASES)
def test_adapters_are_merged_and_the_model_stays_as_it_was(case, tmp_path):
    family, changes = CASES[case]
    base = families.tiny_model(family, num_hidden_layers=2)
    want = checkpoint_of(adapted(copy.deepcopy(base), **changes).merge_and_unload(), tmp_path / "merged")
    without = checkpoint_of(base, tmp_path / "base")

    def on_rank(group):
        model = adapted(ours.parallelize(copy.deepcopy(base), group, placement=UNEVEN), **changes)
        torch.testing.assert_close(dict(ours.whole_weights(model)), want)
        with model.disable_adapter():
            torch.testing.assert_close(dict(ours.whole_weights(model)), without, rtol=0, atol=0)
        model.merge_adapter()
        torch.testing.assert_close(dict(ours.whole_weights(model)), want)

    simulate(on_rank, 3)


@pytest.mark.slow_unless("mxfp4-fsdp|fp8-ddp")
@pytest.mark.parametrize("host", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_packed_experts_are_decoded_and_take_their_adapter(kind, host, tmp_path):
    source = tmp_path / "source"
    if kind == "fp8":
        quantized.write_fp8(source, "qwen3_moe")
    else:
        quantized.write_mxfp4(source)
    dequantized = quantized.dequantized(source, fp8=kind == "fp8")
    vars(dequantized.config).pop("quantization_config", None)
    plain = type(dequantized)(dequantized.config)  # This one is saved as a model that was never quantized.
    plain.load_state_dict(dequantized.state_dict())
    decoded = checkpoint_of(plain, tmp_path / "decoded")
    merged = checkpoint_of(adapted(plain).merge_and_unload(), tmp_path / "merged")

    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = ours.from_pretrained(source, mesh["ep"].get_group(), dtype=torch.float32)
        torch.testing.assert_close(dict(ours.whole_weights(model)), decoded, rtol=0, atol=0)
        model = wrap(adapted(model), host, mesh)
        torch.testing.assert_close(dict(ours.whole_weights(model)), merged)

    simulate(on_rank, 4)


def test_tied_embeddings_stay_one_weight(tmp_path):
    base = families.tiny_model("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True)
    changes = dict(modules_to_save=["embed_tokens"], target_parameters=None)
    with pytest.warns(UserWarning, match="tie"):
        untied = adapted(copy.deepcopy(base), **changes)
    with pytest.raises(NotImplementedError, match="set ensure_weight_tying=True"):
        next(ours.whole_weights(untied))
    weights = dict(ours.whole_weights(adapted(copy.deepcopy(base), ensure_weight_tying=True, **changes)))
    assert weights.keys() == checkpoint_of(base, tmp_path).keys()
    assert torch.equal(weights["model.embed_tokens.weight"], 1.5 * base.lm_head.weight)


def test_an_adapter_that_is_not_merged_is_refused():
    base = families.tiny_model("qwen3_moe", num_hidden_layers=1)
    with pytest.raises(NotImplementedError, match="has trainable_token_indices"):
        next(ours.whole_weights(adapted(copy.deepcopy(base), trainable_token_indices=[3])))
    scaled = peft.get_peft_model(base, peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    with pytest.raises(NotImplementedError, match="only LoRA is merged"):
        next(ours.whole_weights(scaled))
