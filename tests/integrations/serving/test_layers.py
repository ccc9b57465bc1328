"""Single layers, built as vLLM's models build them, for the settings that no tiny model has."""

import functools

import pytest
import torch
from engines import DEVICE, is_ours, logged, on_ranks, start_engine, write_model
from vllm.config import CompilationMode, LoRAConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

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
    yield "not for blocks of 128", overriding(config), dict(quant_config=Fp8Config(True, weight_block_size=[64, 64]))
    yield "size of 64 cuts", overriding(config), dict(quant_config=Fp8Config(True, weight_block_size=[128, 128]))
    if DEVICE == "cpu":
        yield "--enforce-eager", overriding(config.compilation_config, mode=CompilationMode.DYNAMO_TRACE_ONCE), {}


def test_a_layer_that_we_cannot_serve_gets_vllms_own_choice_and_one_line(tmp_path):
    def outcome_of(make_layer):
        """vLLM has few kernels for a CPU, so its own choice is often to raise."""
        try:
            return type(make_layer().routed_experts.quant_method)
        except (NotImplementedError, ValueError) as error:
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
