"""Tiny checkpoints as the quantization libraries write them, each with what that library decodes from it."""

import json
import shutil
from pathlib import Path

import families
import torch
from safetensors.torch import load_file, save_file

STORED = Path(__file__).parent / "quantized"  # tests/programs/write_quantized.py fills it.
PROBE = torch.arange(1.0, 257).sin()
# These are compressed-tensors' presets, each with the changes that suit a tiny model.
COMPRESSED = {
    "nvfp4": ("NVFP4", {}),
    "mxfp4": ("MXFP4A16", {}),
    "int4": ("W4A16", dict(group_size=32)),
    "int4_zero_points": ("W4A16_ASYM", dict(group_size=16)),
    "int4_channels": ("W4A16", dict(strategy="channel", group_size=None)),
    "fp8_tensor": ("FP8", {}),
    "fp8_channels": ("FP8_DYNAMIC", {}),
    "fp8_blocks": ("FP8_BLOCK", {}),
    "fp8_32_by_32": ("FP8_BLOCK", dict(block_structure=[32, 32])),
    "fp8_24_by_40": ("FP8_BLOCK", dict(block_structure=[24, 40])),
    "mxfp8": ("MXFP8", {}),
}
NAMES = [*(f"compressed_{name}" for name in COMPRESSED), *sorted(path.name for path in STORED.glob("*"))]


def plain_model():
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=1, hidden_size=64, moe_intermediate_size=96, num_local_experts=4, num_experts=4)
    model = families.tiny_model("qwen3_moe", **sizes, head_dim=8, architectures=["Qwen3MoeForCausalLM"])
    return model.bfloat16()


def write(name, folder):
    """Returns each packed matrix, as its library decodes it, times `PROBE`."""
    if name.startswith("compressed_"):
        return write_compressed(folder, plain_model(), *COMPRESSED[name.removeprefix("compressed_")])
    shutil.copytree(STORED / name, folder, ignore=shutil.ignore_patterns("products.pt"))
    return torch.load(STORED / name / "products.pt")


def write_compressed(folder, model, preset, changes, is_target=lambda key: key.endswith("_proj.weight"), ignore=()):
    """llm-compressor gives each expert a linear layer, and has compressed-tensors pack each. So does this."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    model.save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    products = {}
    for key in [key for key in state if is_target(key)]:
        packed = compressor.compress(calibrated(state.pop(key), scheme), scheme)
        state |= {key.removesuffix("weight") + name: tensor.contiguous() for name, tensor in packed.items()}
        matrix = decoded(compressor, packed, scheme)
        products[key] = matrix @ PROBE[: matrix.shape[1]]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings = QuantizationConfig(
        config_groups=dict(group_0=scheme),
        format=scheme.format,
        quantization_status="compressed",
        ignore=["lm_head", *ignore],
    )
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings.model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(config))
    return products


def calibrated(weight, scheme):
    """A layer's state, with the scales that compressed-tensors takes from the weight's least and largest values."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = scheme.weights
    rows, columns = weight.shape
    sides = dict(tensor=(rows, columns), channel=(1, columns), block=args.block_structure)
    height, width = sides.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = dict(weight=weight)
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["input_global_scale"] = torch.ones(1)
    scale, zero_point = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=state.get("weight_global_scale")
    )
    if args.strategy == "tensor":
        scale, zero_point = scale.reshape(1), zero_point.reshape(1)
        state["input_scale"] = torch.ones(1, dtype=weight.dtype)
    return state | dict(weight_scale=scale, weight_zero_point=zero_point)


def decoded(compressor, packed, scheme):
    """In fp32. compressed-tensors rounds NVFP4 to bf16, so its global scale is applied here."""
    exact = {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in packed.items()}
    global_scale = exact.pop("weight_global_scale", 1)
    return compressor.decompress(exact, scheme)["weight"].float() / global_scale
