"""Reading a layer from a transformers model's `config.json`, without transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ep_moe.activation import FusedActivation, GeGLU, PostClampSwiGLU, ReLU2, SwiGLU
from ep_moe.cli.configs.families import FAMILIES, Family
from ep_moe.config import MoEConfig, RouterConfig, SharedExpertConfig, require_positive

_EXPERTS = "n_routed_experts num_local_experts num_experts moe_num_experts"
_TOP_K = "num_experts_per_tok num_experts_per_token experts_per_token moe_k moe_topk moe_top_k top_k_experts"
# The type of each setting, and the families' words for it.
_SETTINGS = {
    "score": (str, "expert_selection_fn"),
    "normalize": (bool, "norm_topk_prob moe_renormalize"),
    "scale": (
        float,
        "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor",
    ),
    "selection_bias": (bool, "use_expert_bias"),
    "num_groups": (int, "n_group num_expert_group"),
    "top_groups": (int, "topk_group"),
    "alpha": (float, "swiglu_alpha"),
    "limit": (float, "swiglu_limit"),
    "shared_experts": (int, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    "shared_size": (
        int,
        "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size "
        "share_expert_dim share_expert_dims moe_shared_expert_intermediate_size",
    ),
}
_GATED = {
    "silu": SwiGLU(),
    "swish": SwiGLU(),
    "gelu": GeGLU(),
    "gelu_new": GeGLU("tanh"),
    "gelu_pytorch_tanh": GeGLU("tanh"),
}
_UNGATED = {"relu2": ReLU2()}
_REMEDY = "describe the nearest layer in a TOML file"


@dataclass(frozen=True)
class _Block:
    """All that differs between families. The defaults are what a setting that is absent, or null, comes to."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    scale: float = 1.0
    logit_bias: bool = False
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    expert_bias: bool = False
    shared_experts: int | None = None  # Side by side, they are one wider expert.
    shared_size: int | None = None  # This is each one's width, by default a routed expert's.
    gated: bool = False

    def router(self) -> RouterConfig:
        biases, groups = (self.logit_bias, self.selection_bias), (self.num_groups, self.top_groups)
        return RouterConfig(self.score, self.normalize, self.scale, *biases, *groups)

    def shared_expert(self, width: int) -> SharedExpertConfig | None:
        size = self.shared_size or 0
        if self.shared_experts is not None:
            size = self.shared_experts * (size or width)
        return SharedExpertConfig(size, self.gated) if size else None


def from_model_config(values: Mapping[str, object]) -> MoEConfig:
    values = _language_model(values)
    name = values.get("model_type")
    if (family := FAMILIES.get(str(name).removesuffix("_text"))) is None:
        raise ValueError(f"model_type {name!r} is no Mixture-of-Experts family that a layer can express; {_REMEDY}")
    experts, top_k, hidden, width = (_size(values, keys) for keys in (_EXPERTS, _TOP_K, "hidden_size", family.width))
    block = _block(values, family)
    for key, expressible in family.only.items():
        if (value := _of_every_layer(values.get(key))) not in (None, expressible):
            raise _inexpressible(values, key, value)
    return MoEConfig(
        hidden,
        width,
        experts,
        top_k,
        block.router(),
        _activation(values, family, block),
        interleaved=block.interleaved,
        expert_bias=block.expert_bias,
        shared_expert=block.shared_expert(width),
    )


def _activation(values: Mapping[str, object], family: Family, block: _Block) -> FusedActivation:
    """Where only some layers clamp, it is that of the layer with the largest limit."""
    key, usual = family.activation
    name = "silu" if block.up_offset else _of_every_layer(values.get(key)) or usual  # An offset overrides the key.
    named = (_GATED if family.has_gate else _UNGATED).get(str(name))
    limits = values.get(family.clamps or "") or 0
    limit = max(each or 0 for each in limits) if isinstance(limits, list) else limits
    if not isinstance(limit, (int, float)):
        raise ValueError(f"a value has the wrong type: {family.clamps} must be a list of numbers, not {limits!r}")
    if named == SwiGLU():
        return PostClampSwiGLU(limit) if limit else SwiGLU(block.alpha, block.limit, block.up_offset)
    if named is None or limit or block.limit:
        raise _inexpressible(values, key, name)
    return named


def _inexpressible(values: Mapping[str, object], key: str, value: object) -> ValueError:
    return ValueError(f"a layer cannot express {values.get('model_type')} with {key} = {value!r}; {_REMEDY}")


def _language_model(values: Mapping[str, object]) -> dict[str, object]:
    """Its settings under lower-case keys, wherever a multimodal model keeps them."""
    lowered = {key.lower(): value for key, value in values.items()}
    for key in ("thinker_config", "text_config"):
        if isinstance(part := lowered.get(key), dict):
            return _language_model({"model_type": lowered.get("model_type")} | part)
    return lowered


def _size(values: Mapping[str, object], keys: str) -> int:
    if (key := next((key for key in keys.split() if values.get(key) is not None), None)) is None:
        raise ValueError(f"this is no Mixture-of-Experts model's config: it lacks {' or '.join(keys.split())}")
    if not isinstance(size := _of_every_layer(values[key]), int):
        raise ValueError(f"{key} must be a positive integer, the same in every layer, not {size!r}")
    require_positive(**{key: size})
    return size


def _block(values: Mapping[str, object], family: Family) -> _Block:
    settings = {**family.fixed, **family.defaults}
    for setting, (kind, keys) in _SETTINGS.items():
        if (key := next((key for key in keys.split() if key in values), None)) is None:
            continue
        value = _of_every_layer(values[key])
        if value is not None and type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"a value has the wrong type: {key} must be of type {kind.__name__}, not {value!r}")
        if setting in family.defaults:
            settings[setting] = value
    return _Block(**{name: value for name, value in settings.items() if value is not None})  # type: ignore[arg-type]


def _of_every_layer(value: object) -> object:
    """Some families list a value for each layer. A list whose values differ stays a list."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value
