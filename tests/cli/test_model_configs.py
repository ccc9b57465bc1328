"""A model's config.json gives the layer that transformers builds from it, or is refused by name."""

import dataclasses
import json

import pytest
import torch

from ep_moe import MoE, PostClampSwiGLU, reference
from ep_moe.cli.configs.families import FAMILIES
from ep_moe.cli.configs.model_config import from_model_config

families, transformers = pytest.importorskip("families"), pytest.importorskip("transformers")
INSTALLED = {family.removesuffix("_text"): family for family in families.all_families()}
# No two widths are alike, and no setting is at its default, so that a key read for another shows.
UNUSUAL = {
    24: "intermediate_size",
    40: "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size share_expert_dim",
    44: "moe_shared_expert_intermediate_size",
    3: "n_shared_experts num_shared_experts moe_num_shared_experts n_group num_expert_group",
    2: "topk_group num_experts_per_token",
    1.5: "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor",
    0.4: "swiglu_limit",
    "sigmoid": "expert_selection_fn",
}
SWITCHES = ["norm_topk_prob", "moe_renormalize", "use_expert_bias"]
OPTIONAL = {*SWITCHES, "swiglu_alpha", *" ".join(UNUSUAL.values()).split()} - {"intermediate_size"}


def saved(config):
    return json.loads(config.to_json_string())


def unusual_model(name):
    defaults = {field.name: field.default for field in dataclasses.fields(transformers.CONFIG_MAPPING[INSTALLED[name]])}
    changes = {key: value for value, keys in UNUSUAL.items() for key in keys.split()}
    changes |= {key: not defaults.get(key) for key in SWITCHES}
    changes = {key: value for key, value in changes.items() if key in defaults and key not in FAMILIES[name].only}
    return families.tiny_model(INSTALLED[name], **changes)


def last_block(model):
    """The parts of the last MoE layer whose outputs add up. Two families keep the shared expert beside the block."""
    path = [*families.expert_modules(model)][-1].rpartition(".")[0]
    beside = model.get_submodule(path.rpartition(".")[0]).named_children()
    return [model.get_submodule(path), *(part for name, part in beside if name.startswith("shared"))]


def as_our_state(parts):
    tensors = {name: tensor for part in parts[::-1] for name, tensor in part.state_dict().items()}
    experts = parts[0].experts
    state, shared = {}, {}
    for name, tensor in tensors.items():
        if name.startswith("experts."):
            ours = dict(
                gate_up_proj="w13", up_proj="w13", down_proj="w2", gate_up_proj_bias="b13", down_proj_bias="b2"
            )[name[8:]]
            state[f"experts.{ours}"] = tensor.mT if tensor.dim() == 3 and experts.is_transposed else tensor
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            state["router.selection_bias"] = tensor.normal_(std=0.05).flatten()
        elif name.startswith(("gate.", "router.")):
            state[f"router.{name.rpartition('.')[2]}"] = tensor.normal_(std=0.3)
        else:
            shared[name.split(".")[-2]] = tensor
    if "shared_expert_gate" in shared:
        state["shared.gate"] = shared.pop("shared_expert_gate")
    if shared:
        state["shared.w2"] = shared.pop("down_proj" if "down_proj" in shared else "output_linear")
        state["shared.w13"] = torch.cat([shared[name] for name in sorted(shared)])
    return state


@torch.no_grad()
def test_gemma_s_experts_and_router_but_for_the_norm_and_scales():
    model = families.tiny_model("gemma4_text")
    config, layer = from_model_config(saved(model.config)), model.model.layers[-1]
    x = torch.nn.functional.rms_norm(torch.randn(50, 32), (32,))
    state = {"experts.w13": layer.experts.gate_up_proj, "experts.w2": layer.experts.down_proj}
    state["router.weight"] = layer.router.proj.weight / 32**0.5
    _, weights, ids = layer.router(x)
    assert reference.relative_error(layer.experts(x, ids, weights), reference.moe(x, state, config)) < 1e-5


def test_the_largest_clamp_after_silu_stands_for_all_layers():
    values = saved(families.tiny_config("step3p5")) | dict(swiglu_limits=[0, None, 7.0, 5])
    assert from_model_config(values).activation == PostClampSwiGLU(7.0)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() & INSTALLED.keys() - {"gemma4"}))
@torch.no_grad()
def test_the_layer_computes_what_the_familys_block_does(name):
    model = unusual_model(name)
    config, parts = from_model_config(saved(model.config)), last_block(model)
    state, x = as_our_state(parts), torch.randn(1, 50, config.hidden_size)
    shapes = {key: tensor.shape for key, tensor in MoE(config, device="meta").state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in state.items()}
    want = sum(out[0] if isinstance(out := part(x), tuple) else out for part in parts)
    assert reference.relative_error(want.view(50, -1), reference.moe(x[0], state, config)) < 1e-5


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() & INSTALLED.keys()))
def test_a_setting_that_is_left_out_has_the_familys_default(name):
    values = saved(transformers.CONFIG_MAPPING[INSTALLED[name]]()) | dict(num_experts_per_tok=1, n_routed_experts=64)
    values["moe_intermediate_size"] = values.get("moe_intermediate_size") or 8
    assert from_model_config({key: values[key] for key in values.keys() - OPTIONAL}) == from_model_config(values)


@pytest.mark.parametrize("name", [*sorted(INSTALLED.keys() - FAMILIES.keys()), "llama4", "dbrx", "llama"])
def test_another_family_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"'{name}.* is no Mixture-of-Experts family .* TOML"):
        from_model_config(saved(transformers.MixtralConfig()) | dict(model_type=INSTALLED.get(name, name)))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", dict(hidden_act="relu2"), "mixtral with hidden_act = 'relu2'"),
        ("nemotron_h", dict(moe_latent_size=16), "nemotron_h with moe_latent_size = 16"),
        ("deepseek_v2", dict(topk_method="group_limited_greedy"), "deepseek_v2 with topk_method"),
        ("cohere2_moe", dict(num_shared_experts=4), "cohere2_moe with num_shared_experts = 4"),
        ("hunyuan_v1_moe", dict(moe_topk=[1, 2]), "moe_topk must be .* the same in every layer"),
        ("qwen3_moe", dict(moe_intermediate_size=None), "lacks moe_intermediate_size"),
    ],
)
def test_a_setting_that_cannot_be_expressed(family, changes, message):
    with pytest.raises(ValueError, match=message):
        from_model_config(saved(families.tiny_config(family)) | changes)


def test_a_multimodal_config_and_a_value_for_each_layer():
    text = saved(families.tiny_config("hunyuan_v1_moe"))
    whole = dict(model_type="other", thinker_config=dict(text_config=text | dict(moe_topk=[2, 2])))
    assert from_model_config(whole) == from_model_config(text)
