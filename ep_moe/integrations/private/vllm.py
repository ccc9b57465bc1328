"""What `vllm/` relies on in vLLM, and what it patches there.

vLLM's layers are internal, and change their behaviour between releases without changing their names. So the plug-in
also refuses any series of releases but the one that it has run with.

The patches:

- `RoutedExperts._get_quant_method` is wrapped. vLLM's registry of layers matches exact class names, so it would miss
  every model's own subclass, and such a layer would get neither our kernels nor a line in the log.
- `extend_class` gives a subclass to the method of each layer that we serve.
- vLLM's table of environment variables gets `EP_MOE_VLLM`.
"""

from ep_moe.integrations.private import PrivateNames

SERIES = "0.36"
_MOE = "vllm.model_executor.layers.fused_moe"

VLLM = PrivateNames(
    "vllm",
    "0.36.0",
    members={
        "vllm.envs": ("environment_variables",),
        "vllm.model_executor.layers.quantization.online.requantization": ("skip_checkpoint_backend_selection",),
        "vllm.model_executor.utils": ("replace_parameter",),
        f"{_MOE}.routed_experts:RoutedExperts": ("_get_quant_method", "expert_map"),
        f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase": (
            "apply",
            "get_fused_moe_quant_config",
            "has_unpadded_output",
            "is_monolithic",
            "maybe_roundup_sizes",
            "process_weights_after_loading",
            "skip_forward_padding",
            "supports_eplb",
            "supports_internal_mk",
            "supports_pre_processed_weights",
        ),
    },
    attributes={"vllm.forward_context": ("num_tokens_across_dp_cpu",)},
)
