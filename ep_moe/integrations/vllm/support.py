"""Which of vLLM's layers we can serve. Every rank finds the same, since only the configs decide."""

from collections.abc import Iterator
from typing import Any

from vllm.config import CompilationMode, get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.platforms import current_platform

from ep_moe.integrations.vllm.activations import options_for
from ep_moe.integrations.vllm.experts import sends_tokens

# The subclasses among these change only how the weights load.
_PLAIN_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
# vLLM picks one of these by itself. Any other is the user's own choice.
_DEFAULT_ALL_TO_ALLS = "allgather_reducescatter", "flashinfer_nvlink_one_sided"


def layer_unsupported_reason(layer: Any) -> str | None:
    """Why a `RoutedExperts` must keep vLLM's kernels whatever its format, or None."""
    return next(_engine_reasons(get_current_vllm_config()), None) or next(_layer_reasons(layer), None)


def _engine_reasons(config: Any) -> Iterator[str]:
    parallel = config.parallel_config
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"ep_moe does not run on {current_platform.device_name}"
    if current_platform.is_cpu() and config.compilation_config.mode != CompilationMode.NONE:
        yield "on a CPU, vLLM would trace the experts; pass --enforce-eager"
    if config.kernel_config.monokernel:
        yield "--monokernel reads the weights in the layouts of vLLM's kernels"
    if parallel.use_ubatching:
        yield "dual-batch overlap would interleave two calls on one transport"
    if parallel.enable_elastic_ep:
        yield "elastic expert parallelism would change the ranks of our transports"
    if parallel.prefill_context_parallel_size > 1:
        yield "ep_moe does not serve prefill context parallelism"


def _layer_reasons(layer: Any) -> Iterator[str]:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if type(layer).__name__ not in _PLAIN_LAYERS:
        yield f"{type(layer).__name__} has code of its own for the experts"
    if moe.is_lora_enabled:
        yield "each request may bring its own adapter; merge the adapter, or leave the experts out of the LoRA targets"
    if moe.moe_backend != "auto":
        yield f"the MoE backend is set to {moe.moe_backend}"
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _DEFAULT_ALL_TO_ALLS:
        yield f"the all-to-all backend is set to {parallel.all2all_backend}"
    if options_for(moe) is None:
        yield f"ep_moe has no fused {moe.activation.value} activation"
    if getattr(layer.quant_config, "online_quantization_config", None) is not None:
        yield "vLLM quantizes the model as it loads"
    if layer.expert_map_manager.num_fused_shared_experts:
        yield "its shared experts are fused into the routed ones"
    if sends_tokens(moe) and moe.ep_size != get_ep_group().world_size:
        yield "its experts are spread over only some of the ranks"
    if sends_tokens(moe) and layer.expert_placement_strategy != "linear":
        yield f"our transports need the linear placement of experts here, not {layer.expert_placement_strategy}"
