"""Each format of weights and each activation, in the engine."""

import functools
import itertools

import library_checkpoints
import pytest
import quantized_folders
import torch
import transformers
from engines import (
    PROMPTS,
    assert_generates_as,
    generate,
    is_ours,
    layers_of,
    on_ranks,
    record_calls,
    start_engine,
    write_model,
)
from safetensors.torch import load_file

from ep_moe import Fp8Weight, reference
from ep_moe.integrations.transformers import export, from_pretrained

DATA_EXPERT = dict(data_parallel_size=2, enable_expert_parallel=True)


def write_fp8(folder):
    """Only the experts are quantized, because vLLM's fp8 for linear layers needs its compiled operators."""
    write_model(folder, hidden_size=128, moe_intermediate_size=256)
    state = load_file(folder / "model.safetensors")
    for key in [key for key in state if ".experts." in key]:
        uneven = state[key] * torch.rand(state[key].shape[1] // 128).add(0.5).repeat_interleave(128)
        data, scale = Fp8Weight.quantize(uneven[None]).tensors
        state[key] = data[0]
        state[f"{key}_scale_inv"] = scale[0]
    dense = [key.removesuffix(".weight") for key in state if ".experts." not in key]
    quantized_folders.rewrite(folder, state, **quantized_folders.FP8, modules_to_not_convert=dense)
    return quantized_folders.dequantized(folder, fp8=True)


def write_mxfp4(folder):
    """Half of the intermediate size is no whole number of blocks, as with gpt-oss on four ranks."""
    write_model(folder, "gpt_oss", intermediate_size=96)
    state = load_file(folder / "model.safetensors")
    for key in [key for key in state if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = state.pop(key).shape
        state[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.randint(120, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    quantized_folders.rewrite(folder, state, quant_method="mxfp4")
    return quantized_folders.dequantized(folder, fp8=False)


def write_compressed(name, folder):
    """Tensor parallelism cuts these experts between two groups."""
    model = write_model(folder, moe_intermediate_size=128)
    dense = ["re:.*self_attn.*", "re:.*mlp.gate$"]
    preset = library_checkpoints.COMPRESSED[name]
    library_checkpoints.write_compressed(
        folder, model.bfloat16(), *preset, is_target=lambda key: ".experts." in key, ignore=dense
    )
    return decoded_model(folder)


def decoded_model(folder):
    """In plain transformers. It runs in a process of its own, because the ranks cannot be forked after threads."""

    def decode(_):
        model = from_pretrained(folder, dtype=torch.float32, quantization_config=dict(dequantize=True))
        export(model, f"{folder}-plain")

    on_ranks(1, decode)
    return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}-plain", experts_implementation="eager")


# The tolerances are for a layer's relative error. fp8 rounds the activations too, and the rest is bf16's rounding.
FORMATS = {
    "fp8": (write_fp8, 0.06),
    "mxfp4": (write_mxfp4, 0.01),
    "nvfp4": (functools.partial(write_compressed, "nvfp4"), 0.01),
}


@pytest.mark.parametrize("settings", [dict(tensor_parallel_size=2), DATA_EXPERT], ids=["tensor", "data_expert"])
@pytest.mark.parametrize("kind", FORMATS)
def test_packed_experts_give_what_transformers_makes_of_the_checkpoint(kind, settings, tmp_path):
    write, tolerance = FORMATS[kind]
    plain = write(tmp_path)

    def on_rank(_):
        engine = start_engine(tmp_path, dtype="bfloat16", **settings)
        assert all(map(is_ours, layers_of(engine)))
        calls = record_calls(engine)
        generate(engine, tokens=1)
        return calls[:2]

    for call in itertools.chain(*on_ranks(2, on_rank)):
        want = plain.model.layers[call.layer].mlp.experts(call.x.float(), call.ids.long(), call.weights)
        assert reference.relative_error(call.output, want) < tolerance


def test_converted_experts_survive_eplb_and_a_reload(tmp_path):
    """The plug-in unpacks these zero points after loading."""
    plain = write_compressed("int4_zero_points", tmp_path / "model")
    balancing = dict(num_redundant_experts=2, window_size=2, step_interval=2, use_async=False)

    def on_rank(rank):
        engine = start_engine(tmp_path / "model", enable_eplb=True, eplb_config=balancing, **DATA_EXPERT)
        weights = [weight for layer in layers_of(engine) for weight in layer.parameters()]
        addresses = [weight.data_ptr() for weight in weights]
        for weight in weights:
            weight.data.zero_()
        engine.collective_rpc("reload_weights")
        assert [weight.data_ptr() for weight in weights] == addresses
        before = [weight.clone() for weight in weights]
        assert_generates_as(engine, plain, PROMPTS[rank:], tokens=8)
        assert all(map(is_ours, layers_of(engine)))
        return not all(map(torch.equal, weights, before))

    assert any(on_ranks(2, on_rank))


def test_a_model_that_vllm_runs_through_transformers(tmp_path):
    plain = write_model(tmp_path, "qwen2_moe")

    def on_rank(_):
        engine = start_engine(tmp_path)
        assert [(type(layer).__name__, is_ours(layer)) for layer in layers_of(engine)] == [
            ("TransformersRoutedExperts", True)
        ] * 2
        assert_generates_as(engine, plain)

    on_ranks(1, on_rank)
