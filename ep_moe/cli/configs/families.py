"""What the MoE block of each transformers family computes, in the words of `ep_moe.cli.configs.model_config`.

A family is absent if `MoEConfig` cannot express its block: another score, a norm after each expert, and so on.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Family(NamedTuple):
    fixed: Mapping[str, object]  # Its code does this, whatever the config says.
    defaults: Mapping[str, object] = {}  # The config may change these.
    width: str = "moe_intermediate_size"  # This key holds an expert's intermediate size.
    only: Mapping[str, object] = {}  # `MoEConfig` cannot express other values of these keys.
    activation: tuple[str, str] = "hidden_act", "silu"  # This key names the activation, and has this default.
    has_gate: bool = True
    clamps: str | None = None  # This key has each layer's limit for a clamp after SiLU, or 0.


_DENSE_WIDTH = "intermediate_size"
_NORMALIZED = dict(normalize=True)
_BIASED = dict(score="sigmoid", selection_bias=True)
_GROUPED = dict(normalize=True, scale=1.0, num_groups=1, top_groups=1)
_OPENAI = dict(normalize=True, logit_bias=True, expert_bias=True, up_offset=1.0)
_CLAMPED = dict(alpha=1.702, limit=7.0)


def _like_deepseek_v3(**defaults: object) -> Family:
    return Family(_BIASED, _GROUPED | dict(shared_experts=1) | defaults)


_MIXTRAL = Family(_NORMALIZED, width=_DENSE_WIDTH)
_OLMOE = Family({}, dict(normalize=False), _DENSE_WIDTH)
_GRANITE_SHARED = Family(_NORMALIZED, dict(shared_size=0), _DENSE_WIDTH)
_QWEN3_NEXT = Family(dict(gated=True), dict(normalize=True, shared_size=512))
_DEEPSEEK_V2 = Family({}, dict(scale=1.0, shared_experts=2), only=dict(topk_method="greedy", mlp_bias=False))
_DEEPSEEK_V3 = _like_deepseek_v3(scale=2.5, num_groups=8, top_groups=4)

# By `model_type`, without the `_text` of a multimodal model's language part.
FAMILIES = {
    "afmoe": Family(_BIASED | _NORMALIZED, dict(scale=1.0, shared_experts=2)),
    "aria": Family(_NORMALIZED, dict(shared_experts=2), _DENSE_WIDTH, dict(mlp_bias=False)),
    "axk2": _like_deepseek_v3(scale=2.5),
    "bailing_hybrid": _DEEPSEEK_V3._replace(clamps="expert_swiglu_limit_list"),
    "beam": Family(_BIASED, _GROUPED | dict(scale=2.5, num_groups=8, top_groups=4)),
    "cohere2_moe": Family(
        _NORMALIZED, dict(score="softmax"), _DENSE_WIDTH, dict(num_shared_experts=0, norm_topk_prob=True)
    ),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "dots1": _like_deepseek_v3(normalize=False, shared_experts=0),
    "dots3_note": _like_deepseek_v3(shared_size=1536),
    "ernie4_5_moe": Family(_NORMALIZED | dict(selection_bias=True), dict(shared_experts=2), only=dict(use_bias=False)),
    "exaone_moe": _like_deepseek_v3(scale=2.5),
    "flex_olmo": _OLMOE,
    "flint": Family(dict(score="sigmoid"), dict(normalize=True, shared_size=1024)),
    # The norm and the scales in its router are left out, and so is the dense block beside its experts.
    "gemma4": Family(_NORMALIZED, activation=("hidden_activation", "gelu_pytorch_tanh")),
    "glm4_moe": _like_deepseek_v3(),
    "glm4_moe_lite": _like_deepseek_v3(scale=1.8),
    "glm4v_moe": _like_deepseek_v3(),
    "glm5_next": _like_deepseek_v3(scale=2.5, limit=10.0),
    "glm_moe_dsa": _like_deepseek_v3(scale=2.5),
    "gpt_oss": Family(_OPENAI | dict(interleaved=True), _CLAMPED, _DENSE_WIDTH),
    "granitemoe": _MIXTRAL,
    "granitemoe_swa": _GRANITE_SHARED,
    "granitemoehybrid": Family(_NORMALIZED, dict(shared_size=1024), _DENSE_WIDTH),
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": Family(_NORMALIZED | dict(shared_experts=1), width=_DENSE_WIDTH),
    "hy_v3": Family(_BIASED | _NORMALIZED, dict(scale=2.826, shared_experts=1)),
    "jamba": Family({}, width=_DENSE_WIDTH),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _like_deepseek_v3(scale=2.446),
    "laguna": Family(
        _BIASED | _NORMALIZED,
        dict(scale=1.0, shared_size=512),
        only=dict(moe_router_logit_softcapping=0, moe_apply_router_weight_on_input=False),
    ),
    "lara_mini": Family({}, dict(normalize=True, shared_size=512)),
    "lfm2_moe": Family(dict(score="sigmoid"), dict(normalize=True, scale=1.0, selection_bias=True)),
    "mellum": Family({}, _NORMALIZED),
    "mimo_v2_flash": Family(_BIASED, _GROUPED),
    "minicpm5_moe": _like_deepseek_v3(scale=3.66),
    "minimax": _MIXTRAL,
    "minimax_m2": Family(_BIASED | _NORMALIZED, width=_DENSE_WIDTH),
    "minimax_m3_vl": Family(
        _BIASED | dict(normalize=True, up_offset=1.0), _CLAMPED | dict(scale=2.0, shared_size=3072), _DENSE_WIDTH
    ),
    "mistral4": Family({}, _GROUPED | dict(shared_experts=1)),
    "mistral_large4": Family(_NORMALIZED, dict(scale=1.0, num_groups=1, top_groups=1, shared_experts=1)),
    "mixtral": _MIXTRAL,
    "nemotron_h": Family(
        _BIASED,
        _GROUPED | dict(shared_size=7688),
        only=dict(moe_latent_size=None, mlp_bias=False),
        activation=("mlp_hidden_act", "relu2"),
        has_gate=False,
    ),
    "olmoe": _OLMOE,
    "openai_privacy_filter": Family(_OPENAI, _CLAMPED, _DENSE_WIDTH),
    "qwen2_moe": Family(dict(gated=True), dict(normalize=False, shared_size=5632)),
    "qwen3_5_moe": Family(dict(gated=True, normalize=True), dict(shared_size=512)),
    "qwen3_moe": Family({}, dict(normalize=False)),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_omni_moe": Family({}, _NORMALIZED),
    "qwen3_vl_moe": Family(_NORMALIZED),
    "qwen4_exp": _QWEN3_NEXT,
    "qwen4_moe": _QWEN3_NEXT,
    "solar_open": _like_deepseek_v3(),
    "step3p5": Family(_BIASED | _NORMALIZED, dict(scale=1.0, shared_size=1280), clamps="swiglu_limits"),
    "unlimited_ocr": _DEEPSEEK_V2,
}
