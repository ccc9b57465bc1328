"""Tiny checkpoints in the published fp8 and MXFP4 layouts."""

import json

import families
import torch
import transformers
from safetensors import torch as safetensors

from ep_moe import Fp8Weight

SIZES = dict(num_hidden_layers=2, hidden_size=256, intermediate_size=128)
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])


def write_fp8(folder, family, scale_dtype=torch.float32):
    """As DeepSeek-V3 and Qwen3 have it: a matrix and a `weight_scale_inv` for each expert and some dense layers."""
    sizes = SIZES if family == "mixtral" else SIZES | dict(moe_intermediate_size=128)
    families.tiny_model(family, **sizes).save_pretrained(folder)
    state = safetensors.load_file(folder / "model.safetensors")
    for key in [key for key, t in state.items() if "experts." in key and t.dim() == 2]:
        ragged = state[key] * torch.rand(state[key].shape[1] // 128).add(0.5).repeat_interleave(128)
        data, scale = Fp8Weight.quantize(ragged[None]).tensors
        state[key], state[f"{key}_scale_inv"] = data[0], scale[0].to(scale_dtype)
    return rewrite(folder, state, **FP8)


def write_mxfp4(folder):
    """As gpt-oss has it, with random codes."""
    families.tiny_model("gpt_oss", **SIZES).save_pretrained(folder)
    state = safetensors.load_file(folder / "model.safetensors")
    for key in [key for key in state if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = state.pop(key).shape
        state[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.randint(119, 123, (experts, rows, columns // 32), dtype=torch.uint8)
    return rewrite(folder, state, quant_method="mxfp4")


def rewrite(folder, state, **quantization):
    safetensors.save_file({key: t.clone() for key, t in state.items()}, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | dict(quantization_config=quantization)))
    return state


def dequantized(folder, fp8):
    settings = transformers.FineGrainedFP8Config if fp8 else transformers.Mxfp4Config
    options = dict(quantization_config=settings(dequantize=True), dtype=torch.float32, experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()
