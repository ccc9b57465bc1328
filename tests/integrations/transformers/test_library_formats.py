"""Checkpoints that compressed-tensors, ModelOpt and AutoRound wrote, beside what those libraries decode from them."""

import json
import logging
import pickle
import re
import shutil

import pytest
import torch

from ep_moe import integrations, reference, simulate
from ep_moe.cli import main
from ep_moe.layer.packed import is_packed

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
pytest.importorskip("compressed_tensors")
import library_checkpoints as checkpoints  # noqa: E402
from quantized_folders import rewrite  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from ep_moe.integrations.transformers.interface import expert_modules  # noqa: E402

from_pretrained = integrations.transformers.from_pretrained
export = integrations.transformers.export
TOKENS = torch.randint(3, 60, (2, 7), generator=torch.Generator().manual_seed(0))
IN_FP8 = {"compressed_fp8_tensor", "compressed_fp8_blocks", "modelopt_fp8"}  # These quantize the activations too.
every_format = pytest.mark.parametrize("name", checkpoints.NAMES)


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def as_bytes(state):
    return {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for key, t in state.items()}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def unpacked(folder, target):
    """A plain transformers model with the weights that we decode."""

    def on_rank(group):
        export(from_pretrained(folder, group, dtype=torch.float32, quantization_config=dict(dequantize=True)), target)

    simulate(on_rank, 1)
    return transformers.AutoModelForCausalLM.from_pretrained(target, experts_implementation="eager")


@every_format
def test_the_experts_stay_packed_and_have_their_library_s_values(name, tmp_path):
    products = checkpoints.write(name, tmp_path / "source")
    plain = unpacked(tmp_path / "source", tmp_path / "plain")
    decoded = stored(tmp_path / "plain")
    assert len(products) == 4 * 3 + 4
    for key, want in products.items():
        assert reference.relative_error(decoded[key] @ checkpoints.PROBE[: decoded[key].shape[1]], want) < 1e-6, key
    assert decoded.keys() == {key for key in decoded if key.endswith(".weight")}
    want = plain(TOKENS).logits

    def on_rank(group):
        model = from_pretrained(tmp_path / "source", group, dtype=torch.float32)
        experts = model.model.layers[0].mlp.experts
        held = len(experts.layout.local_experts)
        assert sum(p.nbytes for p in experts.parameters()) <= (1.1 if "fp8" in name else 0.7) * held * 3 * 64 * 96
        return model(TOKENS).logits

    for logits in simulate(on_rank, 5):  # One rank holds no expert.
        assert reference.relative_error(logits, want) < (0.06 if name in IN_FP8 else 1e-5)


@every_format
@pytest.mark.slow_unless("nvfp4|gptq|awq")
def test_an_export_has_its_source_s_bytes(name, tmp_path):
    source = tmp_path / "source"
    checkpoints.write(name, source)
    shutil.copytree(source, tmp_path / "copy")

    def on_rank(group):
        model = from_pretrained(tmp_path / "copy", group, dtype=torch.bfloat16)
        torch.distributed.barrier(group)
        (tmp_path / "copy/model.safetensors").unlink(missing_ok=True)
        export(model, tmp_path / "out")

    simulate(on_rank, 2)
    assert as_bytes(stored(tmp_path / "out")) == as_bytes(stored(source))
    assert settings_in(tmp_path / "out") == settings_in(source)
    for path in source.glob("*quant*.json"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def merged(source, group, **targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=2, **dict(target_modules=[]) | targets)
    model = peft.get_peft_model(from_pretrained(source, group, dtype=torch.float32), config)
    for key, weight in model.named_parameters():
        if "lora_" in key:
            weight.data = 0.3 * torch.arange(weight.shape[-2:].numel()).sin().view(weight.shape[-2:]).expand_as(weight)
    return model.merge_and_unload()


@every_format
@pytest.mark.slow_unless("nvfp4|gptq|awq")
def test_a_merged_adapter_is_plain_or_packed_again(name, tmp_path):
    source = tmp_path / "source"
    checkpoints.write(name, source)

    def on_rank(group):
        model = merged(source, group, target_parameters=["experts.down_proj"])
        export(model, tmp_path / "merged")
        export(model, tmp_path / "repacked", repack=True)

    simulate(on_rank, 2)
    assert settings_in(tmp_path / "merged") is None
    assert settings_in(tmp_path / "repacked") == settings_in(source)
    assert stored(tmp_path / "repacked").keys() == stored(source).keys()
    before = as_bytes(stored(source))
    after = as_bytes(stored(tmp_path / "repacked"))
    assert {key: value[:2] for key, value in after.items()} == {key: value[:2] for key, value in before.items()}
    assert {key.split(".")[-2] for key in before if before[key] != after[key]} == {"down_proj"}

    unpacked(source, tmp_path / "plain")
    unpacked(tmp_path / "repacked", tmp_path / "rounded")
    key = "model.layers.0.mlp.experts.3.down_proj.weight"
    original, want, got = (stored(tmp_path / folder)[key] for folder in ("plain", "merged", "rounded"))
    assert reference.relative_error(original, want) > 0.3
    assert reference.relative_error(got, want) < (0.04 if "fp8" in name else 0.14)


@pytest.mark.parametrize("name", ["compressed_int4", "compressed_fp8_channels"])
def test_transformers_loads_what_was_packed_again(name, tmp_path):
    checkpoints.write(name, tmp_path / "source")

    def on_rank(group):
        model = merged(tmp_path / "source", group, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
        export(model, tmp_path / "out", repack=True)

    simulate(on_rank, 2)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=settings)
    want = unpacked(tmp_path / "out", tmp_path / "plain")
    for key, weight in want.named_parameters():
        assert reference.relative_error(loaded.get_parameter(key), weight) < 0.005, key  # It decodes in bf16.


class AsLinears:
    """llm-compressor and ModelOpt save each expert's matrices apart, even in a family that stacks them."""

    def __init__(self, model):
        self.model = model
        self.matrices = {}
        for prefix, module in expert_modules(model).items():
            for name, stack in module.named_parameters(recurse=False):
                projections = name.split("_")[:-1]
                parts = (stack.mT if module.is_transposed else stack).chunk(len(projections), 1)
                for projection, part in zip(projections, parts, strict=True):
                    self.matrices |= {f"{prefix}.{e}.{projection}_proj.weight": w for e, w in enumerate(part.detach())}

    def save_pretrained(self, folder):
        self.model.save_pretrained(folder, save_original_format=False)
        state = {key: tensor for key, tensor in stored(folder).items() if not re.search(r"experts\.\w+_proj$", key)}
        save_file(
            state | {key: w.contiguous().clone() for key, w in self.matrices.items()}, folder / "model.safetensors"
        )


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_vl_moe_text", "granitemoe", "ergo"])
@pytest.mark.slow_unless("gemma4")
def test_a_stacked_family_that_was_quantized_as_linear_layers(family, tmp_path):
    """The last layer's experts are left out of the quantization. Ergo's have no gate, and are transposed."""
    if family not in families.all_families():
        pytest.skip("this release of transformers lacks that family")
    source = tmp_path / "source"
    linears = AsLinears(families.tiny_published_model(family).bfloat16())
    *packed_layers, _ = expert_modules(linears.model)
    preset = checkpoints.COMPRESSED["fp8_channels"]

    def is_target(key):
        return key in linears.matrices and key.startswith(tuple(packed_layers))

    products = checkpoints.write_compressed(source, linears, *preset, is_target)

    def on_rank(group):
        model = from_pretrained(source, group, dtype=torch.float32)
        assert [name for name, module in model.named_modules() if is_packed(module)] == packed_layers
        export(model, tmp_path / "packed")
        dequantized = from_pretrained(source, group, dtype=torch.float32, quantization_config=dict(dequantize=True))
        export(dequantized, tmp_path / "plain")
        return model(TOKENS).logits

    logits, _ = simulate(on_rank, 2)
    assert as_bytes(stored(tmp_path / "packed")) == as_bytes(stored(source))
    plain = type(linears.model).from_pretrained(tmp_path / "plain", experts_implementation="eager")
    assert reference.relative_error(logits, plain(TOKENS).logits) < 1e-4
    for key, matrix in AsLinears(plain).matrices.items():
        probe = checkpoints.PROBE[: matrix.shape[1]]
        want = products[key] if is_target(key) else linears.matrices[key].float() @ probe
        assert reference.relative_error(matrix @ probe, want) < 1e-6, key


def test_a_changed_dense_matrix_is_never_rounded_unasked(tmp_path, caplog):
    checkpoints.write("gptq", tmp_path / "source")

    def on_rank(group):
        model = merged(tmp_path / "source", group, target_modules=["q_proj"])
        export(model, tmp_path / "out")
        return model(TOKENS).logits

    with caplog.at_level(logging.WARNING, "ep_moe"):
        want, _ = simulate(on_rank, 2)
    assert "not quantized, because model.layers.0.self_attn.q_proj.weight has changed" in caplog.text
    assert not list((tmp_path / "out").glob("*quant*"))
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    assert reference.relative_error(got, want) < 1e-5


def test_a_trained_norm_leaves_the_packed_weights_as_they_are(tmp_path):
    checkpoints.write("awq", tmp_path / "source")

    def on_rank(group):
        model = from_pretrained(tmp_path / "source", group, dtype=torch.bfloat16)
        model.model.norm.weight.data += 1
        export(model, tmp_path / "out")

    simulate(on_rank, 2)
    before, after = as_bytes(stored(tmp_path / "source")), as_bytes(stored(tmp_path / "out"))
    assert [key for key in before | after if before[key] != after[key]] == ["model.norm.weight"]


def test_what_is_known_of_the_source_can_be_pickled(tmp_path):
    from ep_moe.integrations.transformers.records import origin_of

    checkpoints.write("awq", tmp_path / "source")
    (origin,) = simulate(lambda group: origin_of(from_pretrained(tmp_path / "source", group)), 1)
    assert pickle.loads(pickle.dumps(origin)).packed.tensors().keys() == stored(tmp_path / "source").keys()


def compressed(**weights):
    return dict(quant_method="compressed-tensors", config_groups=dict(group_0=dict(weights=weights)))


ROTATED = dict(transform_config=dict(config_groups=dict(u=dict(apply=[dict(location="input")]))))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (dict(quant_method="bitsandbytes"), "bitsandbytes"),
        (dict(quant_method="gptq", bits=8), "gptq in 8 bits"),
        (dict(quant_method="gptq", bits=4, checkpoint_format="marlin"), "gptq in the format marlin"),
        (dict(quant_method="awq", bits=4, version="GEMV"), "awq in the format gemv"),
        (dict(quant_method="modelopt", quant_algo="W4A8_AWQ"), "ModelOpt's W4A8_AWQ"),
        (compressed(type="int", num_bits=8), "compressed-tensors in int8"),
        (compressed(type="float", num_bits=6), "compressed-tensors in float6"),
        (compressed(type="int", num_bits=4) | dict(format="marlin-24"), "compressed-tensors in the format marlin-24"),
        (compressed(type="int", num_bits=4) | ROTATED, "compressed-tensors and transforms"),
    ],
)
def test_another_format_is_refused_by_name_before_any_weight_is_needed(settings, name, tmp_path):
    families.tiny_config("qwen3_moe", quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=f"is quantized with {name}"):
        simulate(lambda group: from_pretrained(tmp_path, group), 1)


MATRIX = "model.layers.0.mlp.experts.3.up_proj"


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("modelopt_nvfp4", "weight_scale_2", None, "but not its scales, .*weight_scale_2"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale, which ep_moe does not apply"),
        ("compressed_nvfp4", "weight_scale", torch.t, r"weight_scale is \[4, 96\] .*NVFP4"),
        ("compressed_fp8_32_by_32", "weight_scale", torch.t, "the scales fit none of the blocks"),
        ("compressed_int4", "weight_shape", lambda shape: shape // torch.tensor([1, 2]), "integers of 8 bits"),
        ("compressed_int4_zero_points", "weight_zero_point", None, "expert 3 .* has another shape or format"),
        ("gptq", "qzeros", lambda words: words.repeat(1, 2), "integers of 8 bits"),
        ("gptq", "bias", lambda _: torch.ones(96), "bias, which ep_moe does not apply"),
        ("awq", "scales", lambda scales: scales.repeat(3, 1), "the scales fit none of the blocks"),
    ],
)
def test_a_bad_tensor_is_named_on_every_rank(name, suffix, change, message, tmp_path):
    checkpoints.write(name, folder := tmp_path / "source")
    state = stored(folder)
    tensor = state.pop(f"{MATRIX}.{suffix}", None)
    rewrite(folder, state | ({f"{MATRIX}.{suffix}": change(tensor).contiguous()} if change else {}))

    def on_rank(group):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            from_pretrained(folder, group)

    simulate(on_rank, 2)


def test_a_config_that_hides_a_reordering_is_refused(tmp_path):
    checkpoints.write("gptq_reordered", folder := tmp_path / "source")
    rewrite(folder, stored(folder), **settings_in(folder) | dict(desc_act=False))
    with pytest.raises(ValueError, match="the config has no desc_act"):
        simulate(lambda group: from_pretrained(folder, group), 1)


def test_gptq_s_second_format_stores_its_zero_points_as_they_are(tmp_path):
    checkpoints.write("gptq", folder := tmp_path / "source")
    want = unpacked(folder, tmp_path / "first").state_dict()
    state = {key: t + 0x11111111 if key.endswith("qzeros") else t for key, t in stored(folder).items()}
    rewrite(folder, state, **settings_in(folder) | dict(checkpoint_format="gptq_v2"))
    torch.testing.assert_close(unpacked(folder, tmp_path / "second").state_dict(), want, rtol=0, atol=0)


def test_mistral_s_name_for_the_scales(tmp_path):
    checkpoints.write("compressed_fp8_blocks", folder := tmp_path / "source")
    want = unpacked(folder, tmp_path / "first").state_dict()
    state = {key.replace("weight_scale", "qscale_weight"): tensor for key, tensor in stored(folder).items()}
    rewrite(folder, state, quant_method="fp8")
    torch.testing.assert_close(unpacked(folder, tmp_path / "second").state_dict(), want, rtol=0, atol=0)


def test_fp8_precision_is_refused_while_loading(tmp_path):
    checkpoints.write("awq", tmp_path / "source")
    with pytest.raises(ValueError, match="precision='fp8' cannot be combined with NVFP4, int4"):
        simulate(lambda group: from_pretrained(tmp_path / "source", group, precision="fp8"), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("modelopt_nvfp4", "--ep=2"), ("gptq_reordered", "--ep=1 --fsdp")])
def test_the_command_tunes_and_runs_them(name, layout, tmp_path, capsys):
    if "fsdp" in layout and torch.__version__ < "2.13":
        pytest.skip("FSDP takes packed experts from torch 2.13 on")
    checkpoints.write(name, source := tmp_path / "source")
    families.word_tokenizer().save_pretrained(source)
    (tmp_path / "text.txt").write_text("w1 w2 w3 w4 " * 20)
    options = f"--text={tmp_path}/text.txt --device=cpu --ranks=2 --batch=2 --length=8 --lr=3e-2 --log-every=1 {layout}"
    command = ["train", str(source), *options.split(), "--lora=2", f"--checkpoint={tmp_path}/run", "--traceback"]
    assert main([*command, "--steps=2"]) == main([*command, "--steps=6", "--resume", f"--export={tmp_path}/out"]) == 0
    losses = [
        float(line.split("loss ")[1].split()[0]) for line in capsys.readouterr().out.splitlines() if "loss " in line
    ]
    assert losses[-1] < losses[0] - 0.2
    assert main(["run", f"{tmp_path}/out", "--prompt=w1 w2", "--max-new-tokens=2", "--device=cpu"]) == 0
