"""Choosing the part that computes a rank's experts."""

from ep_moe.activation import FusedActivation
from ep_moe.experts.compute import ExpertCompute
from ep_moe.experts.custom import CustomActivation
from ep_moe.experts.fp8 import FrozenFp8, FusedFp8
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.lora import FusedLora
from ep_moe.experts.normed import WithNorm
from ep_moe.experts.weights import ExpertWeights
from ep_moe.options import ExpertOptions


def needs_decoding(format_names: set[str]) -> bool:
    """Whether any of these formats has scales that the fp8 tensor cores cannot apply."""
    return not format_names <= {"fp8", "mxfp4"}


def choose_compute(options: ExpertOptions, experts: ExpertWeights) -> ExpertCompute:
    activation = options.activation
    if not isinstance(activation, FusedActivation) or options.post_expert is not None:
        assert experts.norm is None, "with the caller's own code, a norm is a post_expert"
        return CustomActivation(activation, options.interleaved, options.post_expert)
    is_decoded = needs_decoding(experts.format_names)
    options.check(lora=experts.has_lora, decoded_format=is_decoded, norm=experts.norm is not None)
    kind: type[FusedSwiGLU]
    if options.precision == "fp8":
        kind = FrozenFp8 if experts.is_packed else FusedFp8
    else:
        kind = FusedLora if experts.has_lora else FusedSwiGLU
    part = kind(activation, options.interleaved and activation.parts == 2)
    return part if experts.norm is None else WithNorm(part)
