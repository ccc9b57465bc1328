"""Has ModelOpt or AutoRound quantize a tiny model into tests/quantized/. usage: write_quantized.py modelopt|auto-round

Both patch transformers when they are imported, and are slow to install, so the tests read what they wrote. Beside each
checkpoint, `products.pt` has each matrix as the library itself decodes it, times `PROBE`.
Written with nvidia-modelopt 0.49.0, auto-round 0.16.1 and transformers 5.17.0.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import families
import torch
from library_checkpoints import PROBE, STORED, plain_model
from safetensors.torch import load_file, save_file


def keep(name, folder, decode, suffix):
    """`decode` takes one module's tensors, by the last part of their keys."""
    target = STORED / name
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("tokenizer*", "generation_config.json"))
    state = load_file(target / "model.safetensors")
    products = {}
    for stem in [key.removesuffix(suffix) for key in state if key.endswith(suffix)]:
        matrix = decode({key.removeprefix(f"{stem}."): t for key, t in state.items() if key.startswith(f"{stem}.")})
        products[f"{stem}.weight"] = matrix.float() @ PROBE[: matrix.shape[1]]
    torch.save(products, target / "products.pt")


def by_modelopt(scratch):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    def nvfp4(tensors):
        rows, pairs = tensors["weight"].shape
        packed = qtensor.NVFP4QTensor(torch.Size((rows, 2 * pairs)), torch.float32, tensors["weight"])
        scales = dict(scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"])
        return packed.dequantize(**scales, block_sizes={-1: 16})

    def fp8(tensors):
        packed = qtensor.FP8QTensor(tensors["weight"].shape, torch.float32, tensors["weight"])
        return packed.dequantize(scale=tensors["weight_scale"].reshape(-1, 1))

    def mxfp8(tensors):
        packed = qtensor.MXFP8QTensor(tensors["weight"].shape, torch.float32, tensors["weight"])
        return packed.dequantize(scale=tensors["weight_scale"])

    tokens = torch.randint(64, (4, 32))
    for name, settings, decode in [
        ("nvfp4", mtq.NVFP4_DEFAULT_CFG, nvfp4),
        ("fp8", mtq.FP8_DEFAULT_CFG, fp8),
        ("fp8_channels", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, fp8),
        ("mxfp8", mtq.MXFP8_DEFAULT_CFG, mxfp8),
    ]:
        model = mtq.quantize(plain_model(), settings, lambda model: model(tokens))
        export_hf_checkpoint(model, export_dir=scratch / name)
        keep(f"modelopt_{name}", scratch / name, decode, ".weight_scale")


def by_auto_round(scratch):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def gptq(tensors):
        """With a `g_idx`, AutoRound decodes no more outputs than inputs, so each of its layers gets 32."""
        words, outputs = tensors["qweight"].shape
        pieces = []
        for piece in range(outputs // 32):
            layer = QuantLinear(4, 32, 8 * words, 32, bias=False)
            for name, tensor in tensors.items():
                part = tensor if name == "g_idx" else tensor.chunk(outputs // 32, 1)[piece]
                setattr(layer, name, part.float() if name == "scales" else part)
            pieces.append(layer(torch.eye(8 * words)).T)
        return torch.cat(pieces)

    def awq(tensors):
        return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 32).T

    for part in (plain_model(), families.word_tokenizer()):
        part.save_pretrained(scratch / "plain")

    def quantized(name, packing, symmetric):
        options = dict(scheme="W4A16", group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True, device_map="cpu")
        _, folders = AutoRound(str(scratch / "plain"), **options).quantize_and_save(str(scratch / name), format=packing)
        return Path(folders if isinstance(folders, str) else folders[0])

    keep("gptq", quantized("gptq", "auto_gptq", symmetric=True), gptq, ".qweight")
    keep("auto_round", quantized("auto_round", "auto_round", symmetric=True), gptq, ".qweight")
    keep("awq", quantized("awq", "auto_awq", symmetric=False), awq, ".qweight")
    keep("gptq_reordered", reordered(quantized("reordered", "auto_gptq", symmetric=False)), gptq, ".qweight")


def reordered(folder):
    """AutoRound decodes a `g_idx` but never reorders, so these columns get their groups at random."""
    state = load_file(folder / "model.safetensors")
    for key in [key for key in state if key.endswith(".qweight")]:
        state[key.replace(".qweight", ".g_idx")] = (torch.randperm(8 * len(state[key])) // 32).int()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["desc_act"] = True
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for stale in folder.glob("quantiz*.json"):
        stale.unlink()
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"modelopt": by_modelopt, "auto-round": by_auto_round}[sys.argv[1]](Path(scratch))
