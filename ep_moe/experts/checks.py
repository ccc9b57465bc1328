"""The checks that a call's arguments agree with one another."""

from typing import Any

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.weights import Activation, Experts, GateUp, Matrices, PostExpert
from ep_moe.formats import PackedWeight

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def prepare(
    x: Tensor,
    w13: GateUp,
    w2: Matrices,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    post_expert: PostExpert | None = None,
) -> tuple[Tensor, Experts]:
    """Check the tokens against the weights, and cast both as autocast would for a linear layer."""
    parts: tuple[Any, ...] = tuple(w13) if isinstance(w13, (tuple, list)) else (w13,)
    _require_tensor("x", x, "[T, H]", 2)
    _require_tensor("w2", w2, "[E, H, I]", 3)
    for part in parts:
        _require_tensor("w13", part, "[E, 2I, H], or a pair of [E, I, H]", 3)
        if type(part) is not type(w2) and not (isinstance(part, Tensor) and isinstance(w2, Tensor)):
            kinds = f"{type(part).__name__} and {type(w2).__name__}"
            raise TypeError(f"w13 and w2 must be packed in the same format, or not at all; they are {kinds}")
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(f"activation must be a SwiGLU or a function of the first projection, not {activation!r}")
    if not (post_expert is None or callable(post_expert)):
        raise TypeError(f"post_expert must be a function, not {post_expert!r}")
    if len(parts) not in (1, 2) or (interleaved and len(parts) == 2):
        raise ValueError("w13 must be one tensor, or a (gate, up) pair that is not interleaved")
    (count, hidden, inter), device = w2.shape, x.device
    if x.shape[1] != hidden or not hidden or not inter:
        raise ValueError(f"x is {tuple(x.shape)} and w2 is {tuple(w2.shape)}: want [T, H] and [E, H, I], with H, I > 0")
    width = 2 * inter if isinstance(activation, SwiGLU) else len(parts) * parts[0].shape[1]
    expected: list[tuple[str, Any, tuple[int, ...]]]
    expected = [("w13", part, (count, width // len(parts), hidden)) for part in parts]
    expected += [("w2", w2, (count, hidden, inter))]
    for name, bias, size in (("b13", b13, width), ("b2", b2, hidden)):
        if bias is not None:
            _require_tensor(name, bias, (count, size), 2)
            expected.append((name, bias, (count, size)))
    autocast = torch.is_autocast_enabled(device.type) and x.dtype != torch.float64
    if x.dtype not in _FLOATS:
        raise TypeError(f"x is {x.dtype}; use bf16, fp16, fp32 or fp64")
    for name, tensor, shape in expected:
        if tensor.shape != shape:
            raise ValueError(f"{name} is {tuple(tensor.shape)}, but w2 {tuple(w2.shape)} calls for {shape}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {device}")
        dtype = tensor.dtype if isinstance(tensor, Tensor) else x.dtype  # a packed weight suits any
        if dtype != x.dtype and not (dtype in _FLOATS and (autocast or name in ("b13", "b2"))):
            raise TypeError(f"{name} is {dtype}, but x is {x.dtype}; cast one, or use autocast")
    if autocast:
        dtype = torch.get_autocast_dtype(device.type)
        x = x.to(dtype)
        if isinstance(w2, Tensor):
            w2, parts = w2.to(dtype), tuple(part.to(dtype) for part in parts)
    b13, b2 = (None if b is None else b.contiguous() for b in (b13, b2))
    return x, Experts(parts, w2, b13, b2, activation, interleaved, post_expert)


def check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Everything but the ids' values, which may live on a GPU."""
    _require_tensor("ids", ids, "[T, K]", 2)
    _require_tensor("weights", weights, "[T, K]", 2)
    if ids.shape != weights.shape or ids.shape[0] != x.shape[0] or not ids.shape[1]:
        shapes = f"{tuple(ids.shape)} and {tuple(weights.shape)}"
        raise ValueError(f"ids and weights must both be [{x.shape[0]}, K] with K > 0, not {shapes}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    if weights.dtype not in _FLOATS:
        raise TypeError(f"weights must be floating point, not {weights.dtype}")
    if ids.device != x.device or weights.device != x.device:
        raise ValueError(f"ids are on {ids.device} and weights on {weights.device}, but x is on {x.device}")
    if ids.numel() >= 2**30:
        raise ValueError(f"{ids.numel()} assignments exceed the limit of 2**30 a call")


def _require_tensor(name: str, value: object, shape: object, dims: int) -> None:
    if not isinstance(value, (Tensor, PackedWeight)):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if len(value.shape) != dims:
        raise ValueError(f"{name} must be {shape}, not {tuple(value.shape)}")
