"""Single layers, built as vLLM's models build them, for the settings that no tiny model has."""

import functools
import json

import library_checkpoints
import pytest
import torch
from engines import DEVICE, is_ours, logged, on_ranks, start_engine, write_model
from safetensors.torch import load_file
from vllm.config import CompilationMode, LoRAConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config

from ep_moe import reference
from ep_moe.integrations.subclassing import overriding

EXPERTS = 4
WIDTH = 64


def build(name, top_k=2, **settings):
    with torch.device(DEVICE):
        return FusedMoEFactory(EXPERTS, top_k, WIDTH, WIDTH, prefix=name, params_dtype=torch.float32, **settings)


def in_an_engine(folder, function):
    """Returns `function(config)`, which runs where vLLM's groups and config are set up."""
    write_model(folder, num_hidden_layers=1)

    def on_rank(_):
        config = start_engine(folder).llm_engine.vllm_config
        with set_current_vllm_config(config), set_forward_context(None, config):
            return function(config)

    return on_ranks(1, on_rank)[0]


# The settings of a layer, and vLLM's own activation for them.
ACTIVATIONS = {
    "clamped": (dict(swiglu_limit=1.5), lambda: activations.SiluAndMulWithClamp(1.5)),
    "gpt_oss": (dict(activation="swigluoai", has_bias=True), activations.SwigluOAIAndMul),
    "minimax": (
        dict(activation="swigluoai_uninterleave", swiglu_limit=1.5, swiglu_alpha=1.702, swiglu_beta=1.0),
        lambda: activations.SiluAndMulWithClamp(1.5, 1.702, 1.0),
    ),
    "step": (dict(activation="swiglustep", swiglu_limit=1.5), lambda: activations.SwigluStepAndMul(1.5)),
    "gelu": (dict(activation="gelu"), activations.GeluAndMul),
    "gemma": (dict(activation="gelu_tanh"), lambda: activations.GeluAndMul("tanh")),
    "kimi": (
        dict(activation="situ", activation_situ_beta=2.0, activation_situ_linear_beta=3.0),
        lambda: activations.SituAndMul(2.0, 3.0),
    ),
    "nemotron": (dict(activation="relu2_no_mul", ckpt_names=("up", "down", None)), activations.ReLUSquaredActivation),
    "weighted_input": (dict(top_k=1, apply_router_weight_on_input=True), activations.SiluAndMul),
}


def outputs_of(name):
    """Ours, and a loop's with vLLM's activation. The last token is padding."""
    settings, make_activation = ACTIVATIONS[name]
    layer = build(name, **settings).routed_experts
    assert is_ours(layer)
    for weight in layer.parameters():
        weight.normal_(std=0.5)
    x = torch.randn(9, WIDTH, device=DEVICE)
    weights, ids = torch.rand(9, EXPERTS, device=DEVICE).topk(layer.top_k)
    ids[-1] = -1

    activate = make_activation().forward_native
    want = torch.zeros_like(x)
    for token, choice in (ids >= 0).nonzero():
        expert = ids[token, choice]
        weight = weights[token, choice]
        before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
        b13, b2 = (layer.w13_bias[expert], layer.w2_bias[expert]) if layer.moe_config.has_bias else (0, 0)
        hidden = activate(layer.w13_weight[expert] @ (before * x[token]) + b13)
        want[token] += after * (layer.w2_weight[expert] @ hidden + b2)
    return layer.forward_modular(x, weights, ids.int()).cpu(), want.cpu()


def test_each_activation_is_vllms(tmp_path):
    results = in_an_engine(tmp_path, lambda _: {name: outputs_of(name) for name in ACTIVATIONS})
    for name, (got, want) in results.items():
        assert (got - want).norm() < 1e-5 * want.norm(), name


# For each library's checkpoint, vLLM's name for its config and the method that this gives.
CHECKPOINTS = {
    "compressed_nvfp4": ("compressed-tensors", "CompressedTensorsW4A4Nvfp4MoEMethod"),
    "compressed_mxfp4": ("compressed-tensors", "PackedMxfp4MoEMethod"),
    "compressed_int4": ("compressed-tensors", "CompressedTensorsWNA16MoEMethod"),
    "compressed_int4_zero_points": ("compressed-tensors", "CompressedTensorsWNA16MoEMethod"),
    "compressed_fp8_tensor": ("compressed-tensors", "CompressedTensorsW8A8Fp8MoEMethod"),
    "compressed_fp8_channels": ("compressed-tensors", "CompressedTensorsW8A8Fp8MoEMethod"),
    "compressed_fp8_32_by_32": ("compressed-tensors", "CompressedTensorsW8A8Fp8MoEMethod"),
    "compressed_mxfp8": ("compressed-tensors", "CompressedTensorsW8A8Mxfp8MoEMethod"),
    "modelopt_nvfp4": ("modelopt_fp4", "ModelOptNvFp4FusedMoE"),
    "modelopt_fp8": ("modelopt", "ModelOptFp8MoEMethod"),
    "modelopt_mxfp8": ("modelopt_mxfp8", "ModelOptMxFp8FusedMoE"),
    "gptq": ("auto_gptq", "MoeWNA16Method"),
    "gptq for Marlin": ("auto_gptq", "AutoGPTQMoEMethod"),
    "awq": ("auto_awq", "MoeWNA16Method"),
    "awq for Marlin": ("auto_awq", "AutoAWQMoEMethod"),
}
EXPERTS_KEY = "model.layers.0.mlp.experts"


def loaded_layer(case, folder, config):
    """vLLM's own loader fills it from the library's file."""
    quantization, method = CHECKPOINTS[case]
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    quant_config = get_quantization_config(quantization).from_config(settings)
    quant_config.maybe_update_config(str(folder))
    config.compilation_config.static_forward_context.pop(EXPERTS_KEY)
    with pytest.MonkeyPatch.context() as patch, torch.device(DEVICE):
        patch.setattr(auto_awq.AutoAWQConfig, "get_min_capability", lambda: -1)  # A CPU has this capability.
        for module in (auto_gptq, auto_awq):  # Marlin takes no experts as small as these.
            patch.setattr(module, "check_moe_marlin_supports_layer", lambda *_, **__: case.endswith("Marlin"))
        runner = FusedMoEFactory(
            4, 2, 64, 96, prefix=EXPERTS_KEY, params_dtype=torch.float32, quant_config=quant_config
        )
    layer = runner.routed_experts
    assert (type(layer.quant_method).__name__, is_ours(layer)) == (method, True)
    state = load_file(folder / "model.safetensors", DEVICE)
    keys = [key for key in state if EXPERTS_KEY in key and "g_idx" not in key]  # vLLM's models drop that too.
    list(layer.load_weights((key.removeprefix(f"{EXPERTS_KEY}."), state[key]) for key in keys))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def errors_of(layer, products):
    """Those of the weights beside the library's decoding, and of the layer's output beside a loop's."""
    method = layer.quant_method
    w13 = method.format.view(layer, "w13", method.w13_block).decode().cpu()
    w2 = method.format.view(layer, "w2", method.w2_block).decode().cpu()
    gate, up = w13.chunk(2, 1)
    errors = []
    for name, matrices in dict(gate=gate, up=up, down=w2).items():
        want = torch.stack([products[f"{EXPERTS_KEY}.{expert}.{name}_proj.weight"] for expert in range(4)])
        errors.append(reference.relative_error(matrices @ library_checkpoints.PROBE[: matrices.shape[2]], want))
    x = torch.randn(9, 64)
    weights, ids = torch.rand(9, 4).topk(2)
    hidden = torch.nn.functional.silu(torch.einsum("tkih,th->tki", gate[ids], x))
    hidden *= torch.einsum("tkih,th->tki", up[ids], x)
    want = torch.einsum("tk,tkhi,tki->th", weights, w2[ids], hidden)
    output = layer.forward_modular(x.to(DEVICE), weights.to(DEVICE), ids.int().to(DEVICE))
    return [*errors, reference.relative_error(output.cpu(), want)]


def test_each_library_s_checkpoint_has_that_library_s_values(tmp_path):
    def check(case, config):
        folder = tmp_path / case
        products = library_checkpoints.write(case.split()[0], folder)
        return errors_of(loaded_layer(case, folder, config), products)

    results = in_an_engine(tmp_path / "engine", lambda config: {case: check(case, config) for case in CHECKPOINTS})
    assert {case: errors for case, errors in results.items() if max(errors) > 1e-5} == {}


class OwnExperts(RoutedExperts):
    pass


def refusals(config):
    """For each cause, what to change in the engine's config and in the layer's settings."""
    lora = LoRAConfig()
    yield "its own adapter", overriding(config, lora_config=lora), {}
    yield "is set to triton", overriding(config.kernel_config, moe_backend="triton"), {}
    yield "--monokernel", overriding(config.kernel_config, monokernel=True), {}
    yield "dual-batch overlap", overriding(config.parallel_config, enable_dbo=True), {}
    yield "elastic", overriding(config.parallel_config, enable_elastic_ep=True), {}
    yield "no fused gelu_no_mul", overriding(config), dict(activation="gelu_no_mul", ckpt_names=("up", "down", None))
    yield "OwnExperts has code of its own", overriding(config), dict(routed_experts_cls=OwnExperts)
    yield "no fused situ", overriding(config), dict(activation="situ", activation_situ_beta=4.0)
    yield "8 bits", overriding(config), dict(quant_config=MoeWNA16Config("gptq", 8, 32, False, False, None, {}))
    channels = dict(targets=["Linear"], weights=dict(num_bits=4, strategy="channel"))
    settings = dict(format="pack-quantized", config_groups=dict(all=channels))
    by_channel = get_quantization_config("compressed-tensors").from_config(settings)
    yield "a kernel of its own", overriding(config), dict(quant_config=by_channel)
    yield "size of 64 cuts", overriding(config), dict(quant_config=Fp8Config(True, weight_block_size=[128, 128]))
    if DEVICE == "cpu":
        yield "--enforce-eager", overriding(config.compilation_config, mode=CompilationMode.DYNAMO_TRACE_ONCE), {}


def test_a_layer_that_we_cannot_serve_gets_vllms_own_choice_and_one_line(tmp_path):
    def outcome_of(make_layer):
        """vLLM has few kernels for a CPU, so its own choice is often to raise."""
        try:
            return type(make_layer().routed_experts.quant_method)
        except (AssertionError, NotImplementedError, ValueError) as error:
            return str(error)

    def check_all(config):
        stock = vars(RoutedExperts)["_get_quant_method"].args[0]
        for number, (cause, change, settings) in enumerate(refusals(config)):
            with change, logged() as lines:
                outcome = outcome_of(functools.partial(build, f"layer.{number}", **settings))
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(RoutedExperts, "_get_quant_method", stock)
                    assert outcome == outcome_of(functools.partial(build, f"stock.{number}", **settings)), cause
            assert len(lines) == 1, (cause, outcome)
            (line,) = lines
            assert line.startswith(f"ep_moe leaves layer.{number} to vLLM's kernels: ")
            assert cause in line

    in_an_engine(tmp_path, check_all)
