"""Checking that the tensors of a call agree with one another. No check reads a value, which may be on a GPU."""

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp, bases_of, parts_of
from ep_moe.formats import Matrices, PackedWeight
from ep_moe.options import ExpertOptions

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MOST_ASSIGNMENTS = 2**30


def check_experts(
    options: ExpertOptions, x: Tensor, w13: GateUp, w2: Projection, b13: Tensor | None, b2: Tensor | None
) -> torch.dtype:
    """Check the tokens against the weights. Returns the dtype to compute in, as autocast would for a linear layer."""
    ups = bases_of(parts_of(w13))
    down, *others = bases_of((w2,))
    if others:
        raise ValueError("w2 must be one weight, not a pair")
    _check_shapes(options, x, ups, down, b13, b2)

    if x.dtype not in _FLOATS:
        raise TypeError(f"x is {x.dtype}; use bf16, fp16, fp32 or fp64")
    is_autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    for up in ups:
        _check_against_tokens("w13", up, x, may_differ=is_autocast)
    _check_against_tokens("w2", down, x, may_differ=is_autocast)
    for name, bias in (("b13", b13), ("b2", b2)):
        if bias is not None:
            _check_against_tokens(name, bias, x, may_differ=True)
    return torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype


def check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    shape = _shape("ids", ids, "[T, K]", 2)
    tokens, top_k = shape
    if shape != _shape("weights", weights, "[T, K]", 2) or tokens != x.shape[0] or not top_k:
        shapes = f"{tuple(ids.shape)} and {tuple(weights.shape)}"
        raise ValueError(f"ids and weights must both be [{x.shape[0]}, K] with K > 0, not {shapes}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    if weights.dtype not in _FLOATS:
        raise TypeError(f"weights must be floating point, not {weights.dtype}")
    if ids.device != x.device or weights.device != x.device:
        raise ValueError(f"ids are on {ids.device} and weights on {weights.device}, but x is on {x.device}")
    if tokens * top_k >= _MOST_ASSIGNMENTS:
        raise ValueError(f"{ids.numel()} assignments exceed the limit of 2**30 a call")


def _check_shapes(
    options: ExpertOptions, x: Tensor, ups: list[Matrices], w2: Matrices, b13: Tensor | None, b2: Tensor | None
) -> None:
    _, token_width = _shape("x", x, "[T, H]", 2)
    count, hidden, intermediate = _shape("w2", w2, "[E, H, I]", 3)
    up_shapes = [_shape("w13", up, "[E, 2I, H], or a pair of [E, I, H]", 3) for up in ups]
    if len(ups) not in (1, 2) or (options.interleaved and len(ups) == 2):
        raise ValueError("w13 must be one tensor, or a (gate, up) pair that is not interleaved")
    if token_width != hidden or not hidden or not intermediate:
        raise ValueError(f"x is {tuple(x.shape)} and w2 is {tuple(w2.shape)}: want [T, H] and [E, H, I], with H, I > 0")

    # Another activation may take any width, and is checked by what it returns.
    width = len(ups) * up_shapes[0][1]
    if isinstance(options.activation, FusedActivation):
        width = options.activation.parts * intermediate
        if len(ups) > options.activation.parts:
            raise ValueError(f"{options.activation} has no gate, so w13 must be one tensor [E, I, H], not a pair")
    wanted = (count, width // len(ups), hidden)
    for up, shape in zip(ups, up_shapes, strict=True):
        if type(up) is not type(w2) and not (isinstance(up, Tensor) and isinstance(w2, Tensor)):
            kinds = f"{type(up).__name__} and {type(w2).__name__}"
            raise TypeError(f"w13 and w2 must be packed in the same format, or not at all; they are {kinds}")
        if shape != wanted:
            raise ValueError(f"w13 is {tuple(shape)}, but w2 {tuple(w2.shape)} calls for {wanted}")
    gate = ups[0]
    up = ups[-1]
    if isinstance(gate, PackedWeight) and isinstance(up, PackedWeight) and gate.format != up.format:
        raise TypeError(f"the gate and the up projection must have one format, not {gate.format} and {up.format}")
    for name, bias, size in (("b13", b13, width), ("b2", b2, hidden)):
        if bias is not None and _shape(name, bias, (count, size), 2) != (count, size):
            raise ValueError(f"{name} is {tuple(bias.shape)}, but w2 {tuple(w2.shape)} calls for {count, size}")


def _check_against_tokens(name: str, weight: Matrices, x: Tensor, may_differ: bool) -> None:
    """If its dtype `may_differ`, any floating-point one will do. A packed weight suits tokens of any dtype."""
    if weight.device != x.device:
        raise ValueError(f"{name} is on {weight.device}, but x is on {x.device}")
    if isinstance(weight, Tensor) and weight.dtype != x.dtype and not (may_differ and weight.dtype in _FLOATS):
        raise TypeError(f"{name} is {weight.dtype}, but x is {x.dtype}; cast one, or use autocast")


def _shape(name: str, value: object, wanted: object, dims: int) -> torch.Size:
    if not isinstance(value, (Tensor, PackedWeight)):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    shape = value.shape
    if len(shape) != dims:
        raise ValueError(f"{name} must be {wanted}, not {tuple(shape)}")
    return shape
