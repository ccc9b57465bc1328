"""vLLM's Marlin kernels for 4-bit experts, as a peer for `quantized.py`. They need vLLM 0.36 itself.

Marlin runs on weights that it has rearranged beforehand. Its time includes its sort, as ours does.
"""

import functools
from types import SimpleNamespace

import torch
from measure import Inputs
from peers import Call
from torch import Tensor

from ep_moe import Int4Weight, Nvfp4Weight

_BITS = 4


def marlin(inputs: Inputs, _: Tensor) -> Call:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    rearrange = _nvfp4_arguments if isinstance(inputs.w2, Nvfp4Weight) else _int4_arguments
    return functools.partial(
        fused_marlin_moe,
        inputs.x,
        bias1=None,
        bias2=None,
        topk_weights=inputs.weights,
        topk_ids=inputs.ids.int(),
        workspace=marlin_utils.get_marlin_workspace(inputs.x.device),
        **rearrange(inputs.w13, inputs.w2, inputs.x.dtype),
    )


def _nvfp4_arguments(w13: Nvfp4Weight, w2: Nvfp4Weight, dtype: torch.dtype) -> dict[str, object]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin
    from vllm.scalar_type import scalar_types

    experts, hidden, intermediate = w2.shape
    layer = SimpleNamespace(
        num_experts=experts, hidden_size=hidden, intermediate_size_per_partition=intermediate, params_dtype=dtype
    )
    stored = [tensor for weight in (w13, w2) for tensor in (weight.codes, weight.scales, weight.global_scale)]
    rearranged = prepare_nvfp4_moe_layer_for_marlin(layer, *stored, is_act_and_mul=True)
    names = "w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"
    return dict(zip(names, rearranged, strict=True), quant_type_id=scalar_types.float4_e2m1f.id)


def _int4_arguments(w13: Int4Weight, w2: Int4Weight, dtype: torch.dtype) -> dict[str, object]:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    arguments = {"quant_type_id": (scalar_types.uint4b8 if w2.zero_points is None else scalar_types.uint4).id}
    for name, weight in ("w1", w13), ("w2", w2):
        _, rows, columns = weight.shape
        words = weight.codes.view(torch.int32).mT.contiguous()  # GPTQ packs eight columns into a word in this way.
        arguments[name] = _custom_ops.gptq_marlin_moe_repack(words, columns, rows, _BITS)
        scales = weight.scales.mT.to(dtype).contiguous()
        arguments[f"{name}_scale"] = marlin_utils.marlin_moe_permute_scales(scales, columns, rows, weight.group_size)
        if weight.zero_points is not None:
            by_expert = weight.zero_points.mT.int()
            zeros = [marlin_utils.marlin_zero_points(points, len(points), rows, _BITS) for points in by_expert]
            arguments[f"{name}_zeros"] = torch.stack(zeros)
    return arguments
