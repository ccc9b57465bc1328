"""Taking a layer's method over. vLLM still creates and loads the weights, and routes the tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import ep_moe
from ep_moe.formats import Block
from ep_moe.integrations.subclassing import extend_class, overrides
from ep_moe.integrations.vllm.activations import options_for
from ep_moe.integrations.vllm.experts import EpMoeExperts, sends_tokens
from ep_moe.integrations.vllm.formats import Format, UnservedFormat, format_of
from ep_moe.integrations.vllm.runners import Parameters
from ep_moe.integrations.vllm.support import layer_unsupported_reason
from ep_moe.kernels.integers import cdiv

_log = init_logger("vllm.ep_moe")  # vLLM's handlers and levels apply only below its own logger.


def patch_vllm() -> None:
    RoutedExperts._get_quant_method = functools.partialmethod(_choose_method, RoutedExperts._get_quant_method)
    # This enters the key of vLLM's compile cache. Code that was compiled around its own kernels may pad the tokens, or
    # leave out the sum over the ranks.
    envs.environment_variables["EP_MOE_VLLM"] = lambda: ep_moe.__version__


def _choose_method(layer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    build = functools.partial(stock, layer, *args, **kwargs)
    reason = layer_unsupported_reason(layer)
    if reason is None:
        try:
            return _served_method(build)
        except UnservedFormat as error:
            reason = str(error)
    _log.warning_once("ep_moe leaves %s to vLLM's kernels: %s", layer.layer_name, reason)
    return build()


def _served_method(build: Callable[[], Any]) -> Any:
    try:
        with skip_checkpoint_backend_selection():  # vLLM need not have a kernel of its own for this layer.
            method = build()
    except AssertionError as error:  # One such format is int4 with a scale for each channel, which needs Marlin.
        raise UnservedFormat("vLLM loads this format only for a kernel of its own") from error
    weight_format = format_of(method)
    extend_class(method, _Served).take_over(weight_format)
    return method


class _Served(FusedMoEMethodBase):
    """Goes on top of vLLM's method, which keeps its class name because vLLM's loaders go by that.

    There is no `moe_kernel`, so vLLM takes our output as it is, with no copy into a buffer of its own.
    """

    is_monolithic = False
    has_unpadded_output = False
    skip_forward_padding = False
    # EPLB moves experts within the parameters, and we read those anew in each call.
    supports_eplb = True
    w13_block: Block | None = None
    w2_block: Block | None = None

    def take_over(self, weight_format: Format) -> None:
        moe = self.moe
        self.format = weight_format
        options = options_for(moe)
        assert options is not None
        options = options._replace(invariant=envs.VLLM_BATCH_INVARIANT)
        self.experts = EpMoeExperts(moe, options)
        self.experts_cls = EpMoeExperts  # vLLM's summary of the layers shows this name.
        self.supports_pre_processed_weights = False  # Those are in the layouts of vLLM's kernels.
        _log.info_once("ep_moe %s runs the %s experts", ep_moe.__version__, self.format.name)
        if options.invariant and moe.tp_size > 1:
            _log.warning_once(
                "Each expert is cut over the ranks, so the sums round otherwise than a trainer's; "
                "for equal bits, pass --enable-expert-parallel"
            )

    @property
    def supports_internal_mk(self) -> bool:
        """If this is false, vLLM gathers the data-parallel ranks' tokens before the call, and scatters the sums."""
        return sends_tokens(self.moe)

    @overrides
    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        multiple = self.format.width_multiple
        return hidden_size, cdiv(intermediate_size_per_partition, multiple) * multiple

    @overrides
    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this after each reload too."""
        self.w13_block = self.format.convert(layer, "w13")
        self.w2_block = self.format.convert(layer, "w2")

    @overrides
    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    @overrides
    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, on a second stream where that pays."""
        if layer.apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise NotImplementedError("a routing weight on an expert's input needs one expert for each token")
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        parameters = Parameters(
            self.format.view(layer, "w13", self.w13_block),
            self.format.view(layer, "w2", self.w2_block),
            layer.w13_bias if self.moe.has_bias else None,
            layer.w2_bias if self.moe.has_bias else None,
        )
        return self.experts(x, topk_ids, topk_weights, layer.expert_map, parameters)
