"""Checkpoints in the published fp8 and MXFP4 layouts, beside what transformers' own dequantisers make of them."""

import copy
import json
import re

import pytest
import torch

from ep_moe import Fp8Weight, Mxfp4Weight, integrations, reference, simulate
from ep_moe.cli import main
from ep_moe.formats import FORMATS

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
safetensors = pytest.importorskip("safetensors.torch")
from quantized_folders import FP8, SIZES, dequantized, rewrite, write_fp8, write_mxfp4  # noqa: E402

from_pretrained = integrations.transformers.from_pretrained
TOKENS = torch.randint(3, 60, (2, 7), generator=torch.Generator().manual_seed(0))


def assert_alike(model, plain, fp8):
    """fp8 rounds the activations too, and a later router may then choose otherwise. So it is held to one layer."""

    def results(model):
        x, ids = (torch.randn(6, 256, generator=torch.Generator().manual_seed(0)), torch.arange(12).view(6, 2) % 3)
        experts = [module for name, module in model.named_modules() if name.endswith(".experts")][-1]
        out, logits = experts(x.requires_grad_(), ids, torch.ones(6, 2)), model(TOKENS).logits
        return [out, *torch.autograd.grad(out, x, x)] + ([] if fp8 else [logits])

    for got, want in zip(results(model), results(plain), strict=True):
        assert reference.relative_error(got, want) < (0.06 if fp8 else 1e-5)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe", "mixtral", "gpt_oss"])
def test_published_layouts(family, tmp_path):
    from ep_moe.integrations.transformers.interface import expert_modules
    from ep_moe.integrations.transformers.packing import packed_weight

    fp8 = family != "gpt_oss"
    write_fp8(tmp_path, family, torch.float32) if fp8 else write_mxfp4(tmp_path)
    plain = dequantized(tmp_path, fp8)
    whole = dict(plain.named_parameters())

    def on_rank(group):
        model = from_pretrained(tmp_path, group, dtype=torch.float32)
        for prefix, module in expert_modules(model).items():
            for name in ("gate_up_proj", "down_proj"):
                parts, want = (
                    packed_weight(module, name),
                    whole[f"{prefix}.{name}"][module.transport.local_experts],
                )
                got = torch.cat([part.decode() for part in (parts if isinstance(parts, tuple) else [parts])], dim=1)
                assert torch.equal(got, want if fp8 else want.mT)
            packed_bytes = sum(p.nbytes for p in module.parameters() if not p.is_floating_point())
            assert packed_bytes <= (0.51 if fp8 else 0.27) * 2 * 3 * 256 * 128 * len(got)
        assert all(torch.equal(p, whole[name]) for name, p in model.named_parameters() if ".experts." not in name)
        assert_alike(model, plain, fp8)
        model.bfloat16()
        assert torch.equal(packed_weight(module, "down_proj").decode(), got)

    simulate(on_rank, 2)


def assert_decodes_to(folder, want):
    """`want` has every packed matrix. Returns the classes of the experts' weights."""
    from ep_moe.integrations.transformers.interface import expert_modules
    from ep_moe.integrations.transformers.packing import packed_weight

    def on_rank(group):
        model = from_pretrained(folder, group, dtype=torch.float32)
        assert type(model).__name__ == type(want).__name__
        for prefix, module in expert_modules(model).items():
            for name in ("gate_up_proj", "down_proj"):
                parts = parts if isinstance(parts := packed_weight(module, name), tuple) else [parts]
                got = torch.cat([part.decode() for part in parts], dim=1)
                assert torch.equal(got, want.get_parameter(f"{prefix}.{name}")[module.transport.local_experts])
        assert all(torch.equal(p, want.get_parameter(n)) for n, p in model.named_parameters() if ".experts." not in n)
        assert model(TOKENS).logits.isfinite().all()
        return type(parts[0])

    return set(simulate(on_rank, 2))


@pytest.mark.parametrize(
    "changes",
    [dict(quantization_config=None), dict(model_type="kimi_k2", auto_map={"AutoConfig": "its_own.DeepseekV3Config"})],
    ids=["no quantization_config", "Kimi-K2"],
)
def test_fp8_under_another_config(changes, tmp_path):
    write_fp8(tmp_path, "deepseek_v3")
    want, config = dequantized(tmp_path, fp8=True), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert assert_decodes_to(tmp_path, want) == {Fp8Weight}


def write_qwen3_vl(folder):
    want = families.tiny_vision_language_model("qwen3_vl_moe", **SIZES, moe_intermediate_size=128, **families.MROPE)
    want.save_pretrained(folder)
    state = safetensors.load_file(folder / "model.safetensors")
    for key, weight in want.named_parameters():
        if ".experts." in key:  # gate_up_proj is square
            weight.data = (packed := Fp8Weight.quantize(weight)).decode()
            state[key], state[f"{key}_scale_inv"] = (tensor.mT.contiguous() for tensor in packed.tensors)
    rewrite(folder, state, **FP8)
    return want


def test_qwen3_vl_stacks_its_fp8_experts_transposed(tmp_path):
    assert assert_decodes_to(tmp_path, write_qwen3_vl(tmp_path)) == {Fp8Weight}


@pytest.mark.parametrize("kind", [Fp8Weight, Mxfp4Weight])
def test_deepseek_v4_has_exponents_for_scales(kind, tmp_path):
    families.tiny_model("deepseek_v4", **SIZES, moe_intermediate_size=128).save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    for key in [key for key in state if "experts." in key]:
        rows, columns = state[key].shape
        if kind is Mxfp4Weight and ".experts." in key:
            state[key], blocks = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), (rows, columns // 32)
        else:
            state[key], blocks = torch.randn(rows, columns).to(torch.float8_e4m3fn), (rows // 128, columns // 128)
        exponents = torch.randint(119, 123, blocks, dtype=torch.uint8)
        state[key.removesuffix("weight") + "scale"] = exponents.view(torch.float8_e8m0fnu)
    rewrite(tmp_path, state, **FP8, scale_fmt="ue8m0")
    assert assert_decodes_to(tmp_path, dequantized(tmp_path, fp8=True)) == {kind}


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int8, torch.uint8])
def test_codes_with_unknown_scales_are_not_taken_for_weights(dtype, tmp_path):
    families.tiny_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    key = next(key for key in state if "experts.5." in key)
    rewrite(tmp_path, state | {key: state[key].to(dtype), f"{key}_scale": torch.ones(())})

    def on_rank(group):
        with pytest.raises((ValueError, NotImplementedError), match=f"{key} .*{dtype}"):
            from_pretrained(tmp_path, group)

    simulate(on_rank, 2)


@pytest.mark.parametrize(
    ("fp8", "suffix", "change", "message"),
    [
        (True, "experts.1.w3.weight_scale_inv", None, r"but not its scales, .*experts\.1\.w3\.weight_scale_inv"),
        (True, "experts.1.w2.weight_scale_inv", torch.t, r"experts\.1\.w2\.weight_scale_inv is \[1, 2\]"),
        (True, "experts.1.w2.weight", None, r"experts\.1\.w2\.weight is missing"),
        (False, "down_proj_scales", None, "but not its scales, .*down_proj_scales"),
        (False, "gate_up_proj_scales", lambda t: t[..., :3], r"gate_up_proj_scales is \[6, 256, 3\]"),
    ],
)
def test_a_bad_scale_is_named(fp8, suffix, change, message, tmp_path):
    state = write_fp8(tmp_path, "mixtral", torch.bfloat16) if fp8 else write_mxfp4(tmp_path)
    tensor = state.pop(key := next(key for key in state if key.endswith(suffix)))
    rewrite(tmp_path, state | ({key: change(tensor).contiguous()} if change else {}))
    with pytest.raises(ValueError, match=message):
        simulate(lambda group: from_pretrained(tmp_path, group), 1)


def test_what_is_refused(tmp_path):
    write_mxfp4(tmp_path)
    families.tiny_model("mixtral").save_pretrained(tmp_path / "plain")

    def on_rank(group):
        with pytest.raises(ValueError, match="quantized already"):
            from_pretrained(tmp_path, group, quantize="fp8")
        model = from_pretrained(tmp_path / "plain", group, quantize="int4")
        with pytest.raises(ValueError, match=r"repack=True needs a model .* from a quantized checkpoint"):
            integrations.transformers.export(model, tmp_path / "out", repack=True)

    simulate(on_rank, 1)


@pytest.mark.parametrize(("name", "kind"), FORMATS.items())
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "mixtral"])
def test_packing_while_loading(name, kind, family, tmp_path, capsys):
    plain = families.tiny_model(family, **SIZES, num_local_experts=3)
    for part in (plain, families.word_tokenizer()):
        part.save_pretrained(tmp_path)
    for key, weight in plain.named_parameters():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored = weight.data.mT if family == "gpt_oss" else weight.data
            stored.copy_(kind.quantize(stored).decode())
    simulate(lambda group: assert_alike(from_pretrained(tmp_path, group, quantize=name), plain, name == "fp8"), 4)
    assert (
        main(["run", str(tmp_path), f"--quantize={name}", "--prompt=w1 w2", "--max-new-tokens=2", "--device=cpu"]) == 0
    )
    assert "expert memory" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["--ep=1", "--ep=2 --fsdp"])
def test_tuning_around_frozen_experts(layout, tmp_path, capsys):
    write_fp8(tmp_path, "mixtral")
    families.word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("w1 w2 w3 w4 " * 20)
    options = f"--text={tmp_path}/text.txt --device=cpu --ranks=2 --batch=2 --length=8 --lr=1e-2 --log-every=1 {layout}"
    command = [
        "train",
        str(tmp_path),
        *options.split(),
        "--train-last=1",
        f"--checkpoint={tmp_path}/run",
        "--traceback",
    ]
    if "fsdp" in layout and torch.__version__ < "2.13":
        with pytest.raises(NotImplementedError, match="use DDP"):
            main(command)
        return
    assert main([*command, "--steps=2"]) == main([*command, "--steps=4", "--resume"]) == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses == sorted(losses, reverse=True)
    assert len(losses) == 4


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_vl_moe"])
def test_a_stack_or_a_list_of_experts_is_exported_with_its_bytes_or_packed_again(family, tmp_path):
    """gpt-oss and Qwen3-VL each have a square projection, which their plain checkpoints store transposed."""
    source = tmp_path / "source"
    if family == "qwen3_vl_moe":
        write_qwen3_vl(source)
    else:
        write_mxfp4(source) if family == "gpt_oss" else write_fp8(source, family)

    def experts_of(folder, group, scale=1):
        model = from_pretrained(folder, group, dtype=torch.float32, quantization_config=dict(dequantize=True))
        matrices = [weight for key, weight in model.named_parameters() if ".experts." in key and weight.dim() == 3]
        return model, torch.cat([weight.data.mul_(scale).flatten() for weight in matrices])

    def on_rank(group):
        export = integrations.transformers.export
        export(from_pretrained(source, group, dtype=torch.float32), tmp_path / "same")
        model, want = experts_of(source, group, scale=2)
        export(model, tmp_path / "doubled", repack=True)
        assert reference.relative_error(experts_of(tmp_path / "doubled", group)[1], want) < 1e-6

    simulate(on_rank, 2)
    want = safetensors.load_file(source / "model.safetensors")
    got = {
        key: t for file in (tmp_path / "same").glob("*.safetensors") for key, t in safetensors.load_file(file).items()
    }
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def shapes(folder):
    return {key: t.shape for file in folder.glob("*.safetensors") for key, t in safetensors.load_file(file).items()}


@pytest.mark.parametrize("way", ["dequantized", "merged", "dequantized by transformers"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_unpacked_model_is_exported_as_its_bf16_form(family, way, tmp_path):
    fp8 = family != "gpt_oss"
    base = tmp_path / "base"
    state = write_fp8(base, family) if fp8 else write_mxfp4(base)
    want = dequantized(base, fp8)
    rewrite(base, state | {"model.layers.0.self_attn.k_scale": torch.ones(())})
    families.tiny_model(family, **SIZES).save_pretrained(tmp_path / "plain")
    settings = transformers.FineGrainedFP8Config if fp8 else transformers.Mxfp4Config

    def on_rank(group):
        if way == "merged":
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
            model = peft.get_peft_model(from_pretrained(base, group, dtype=torch.float32), config).merge_and_unload()
        elif way == "dequantized":
            model = from_pretrained(base, group, dtype=torch.float32, quantization_config=settings(dequantize=True))
            model(TOKENS, labels=TOKENS).loss.backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
        else:
            model = integrations.transformers.parallelize(copy.deepcopy(want), group)
        integrations.transformers.export(model, tmp_path / "out")

    simulate(on_rank, 2)
    assert shapes(tmp_path / "out") == shapes(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_the_command_trains_and_exports_the_experts_of_a_packed_checkpoint(tmp_path):
    write_mxfp4(tmp_path / "base")
    families.word_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "text.txt").write_text("w1 w2 w3 w4 " * 20)
    options = f"--text={tmp_path}/text.txt --device=cpu --ranks=2 --batch=2 --length=8 --checkpoint={tmp_path}/run"
    command = ["train", f"{tmp_path}/base", *options.split()]
    assert main([*command, "--steps=1"]) == main([*command, "--steps=2", "--resume", f"--export={tmp_path}/out"]) == 0
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    before, after = (
        model.model.layers[0].mlp.experts.down_proj for model in (dequantized(tmp_path / "base", False), tuned)
    )
    assert 0 < (after - before).abs().max() < 1e-3
