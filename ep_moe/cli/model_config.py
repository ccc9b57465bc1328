"""Reading a layer's sizes and router from a transformers model's `config.json`, without transformers."""

from typing import Any

from ep_moe.activation import SwiGLU
from ep_moe.config import MoEConfig, RouterConfig, SharedExpertConfig, require_positive

# Each family has its own words. The first that is present counts.
_KEYS = {
    "num_experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
}
_GROUPED_SIGMOID = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "kimi_k2")  # which need not say so


def from_model_config(values: dict[str, Any]) -> MoEConfig:
    if isinstance(values.get("text_config"), dict):
        values = values["text_config"]
    values = {key.lower(): value for key, value in values.items() if value is not None}
    sizes = {}
    for field, keys in _KEYS.items():
        if (key := next((key for key in keys if key in values), None)) is None:
            raise ValueError(f"this is no Mixture-of-Experts model's config: it has none of {', '.join(keys)}")
        require_positive(**{key: values[key]})
        sizes[field] = values[key]
    if (family := values.get("model_type")) == "gpt_oss":
        activation = SwiGLU(1.702, values.get("swiglu_limit", 7.0), 1.0)
        return MoEConfig(
            **sizes, router=RouterConfig(logit_bias=True), activation=activation, interleaved=True, expert_bias=True
        )
    return MoEConfig(**sizes, router=_router(values, family), shared_expert=_shared(values, sizes["intermediate_size"]))


def _router(values: dict[str, Any], family: Any) -> RouterConfig:
    biased = values.get("topk_method") == "noaux_tc" or family in _GROUPED_SIGMOID
    return RouterConfig(
        score=values.get("scoring_func", "sigmoid" if biased else "softmax"),
        normalize=bool(values.get("norm_topk_prob", True)),
        scale=values.get("routed_scaling_factor", 1.0),
        selection_bias=biased,
        num_groups=values.get("n_group", 1) if biased else 1,
        top_groups=values.get("topk_group", 1) if biased else 1,
    )


def _shared(values: dict[str, Any], intermediate_size: int) -> SharedExpertConfig | None:
    if size := values.get("shared_expert_intermediate_size"):
        return SharedExpertConfig(size, gated=True)
    size = values.get("shared_intermediate_size") or values.get("n_shared_experts", 0) * intermediate_size
    return SharedExpertConfig(size) if size else None
