"""The door of the pipeline: the checks that a call's arguments agree with one another."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.config import Precision, require_precision
from ep_moe.experts.adapters import Adapter, LoraWeight, Projection
from ep_moe.experts.compute import ExpertCompute
from ep_moe.experts.custom import CustomActivation
from ep_moe.experts.fp8 import FrozenFp8, FusedFp8
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.lora import FusedLora
from ep_moe.experts.weights import TRAINABLE, Activation, ExpertWeights, GateUp, Needs, PostExpert
from ep_moe.formats import Matrices, PackedWeight
from ep_moe.kernels import Backend

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NO_NEEDS = Needs()


class ExpertOptions(TypedDict, total=False):
    """The options of `fused_experts` that describe the experts."""

    activation: Activation
    interleaved: bool
    b13: Tensor | None
    b2: Tensor | None
    post_expert: PostExpert | None
    precision: Precision


class Call(NamedTuple):
    """Checked arguments."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: ExpertWeights
    compute: ExpertCompute
    backend: Backend
    needs: Needs
    layer: int = 0  # which of the layers that share the transport makes the call
    invariant: bool = False


def check_call(
    x: Tensor,
    w13: GateUp,
    w2: Projection,
    ids: Tensor,
    weights: Tensor,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
    invariant: bool = False,
    precision: Precision = "full",
) -> Call:
    require_precision(precision)
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(f"activation must be a SwiGLU or a function of the first projection, not {activation!r}")
    if not (post_expert is None or callable(post_expert)):
        raise TypeError(f"post_expert must be a function, not {post_expert!r}")
    x, experts = check_experts(x, w13, w2, b13, b2, isinstance(activation, SwiGLU), interleaved)
    _check_routing(x, ids, weights)
    compute: ExpertCompute
    if isinstance(activation, SwiGLU) and post_expert is None:
        compute = fused_compute(experts, activation, interleaved, precision)
    elif invariant:
        raise ValueError("invariant=True needs a SwiGLU activation and no post_expert, whose rounding it cannot fix")
    elif precision == "fp8":
        raise ValueError("precision='fp8' needs a SwiGLU activation and no post_expert")
    else:
        compute = CustomActivation(activation, interleaved, post_expert)
    return Call(x, ids, weights, experts, compute, backend, needed_gradients(x, weights, experts), 0, invariant)


def fused_compute(
    experts: ExpertWeights, activation: SwiGLU, interleaved: bool, precision: Precision = "full"
) -> FusedSwiGLU:
    has_lora = experts.lora13 is not None or experts.lora2 is not None
    if precision == "full":
        return (FusedLora if has_lora else FusedSwiGLU)(activation, interleaved)
    if has_lora:
        raise ValueError("precision='fp8' takes no LoRA; an Fp8Weight as the base gives fp8 GEMMs")
    return (FrozenFp8 if experts.is_packed else FusedFp8)(activation, interleaved)


def needed_gradients(x: Tensor, weights: Tensor, experts: ExpertWeights) -> Needs:
    if not torch.is_grad_enabled():
        return _NO_NEEDS
    return Needs._make([t is not None and t.requires_grad for t in (x, weights, *experts.tensors()[:TRAINABLE])])


def check_experts(
    x: Tensor, w13: GateUp, down: Projection, b13: Tensor | None, b2: Tensor | None, gated: bool, interleaved: bool
) -> tuple[Tensor, ExpertWeights]:
    """Check the tokens against the weights, and cast both as autocast would for a linear layer."""
    ups = tuple(w13) if isinstance(w13, (tuple, list)) else (w13,)
    parts, (w2, *others) = _bases(ups), _bases((down,))
    if others:
        raise ValueError("w2 must be one weight, not a pair")
    _, depth = _shape("x", x, "[T, H]", 2)
    count, hidden, inter = _shape("w2", w2, "[E, H, I]", 3)
    shapes = [_shape("w13", part, "[E, 2I, H], or a pair of [E, I, H]", 3) for part in parts]
    if len(parts) not in (1, 2) or (interleaved and len(parts) == 2):
        raise ValueError("w13 must be one tensor, or a (gate, up) pair that is not interleaved")
    if depth != hidden or not hidden or not inter:
        raise ValueError(f"x is {tuple(x.shape)} and w2 is {tuple(w2.shape)}: want [T, H] and [E, H, I], with H, I > 0")
    width, device, dtype = 2 * inter if gated else len(parts) * shapes[0][1], x.device, x.dtype
    for part, shape in zip(parts, shapes, strict=True):
        if type(part) is not type(w2) and not (isinstance(part, Tensor) and isinstance(w2, Tensor)):
            kinds = f"{type(part).__name__} and {type(w2).__name__}"
            raise TypeError(f"w13 and w2 must be packed in the same format, or not at all; they are {kinds}")
        if shape != (want := (count, width // len(parts), hidden)):
            raise ValueError(f"w13 is {tuple(shape)}, but w2 {tuple(w2.shape)} calls for {want}")
    named = [*[("w13", part) for part in parts], ("w2", w2)]
    for name, bias, size in (("b13", b13, width), ("b2", b2, hidden)):
        if bias is not None:
            if _shape(name, bias, (count, size), 2) != (count, size):
                raise ValueError(f"{name} is {tuple(bias.shape)}, but w2 {tuple(w2.shape)} calls for {count, size}")
            named.append((name, bias))

    if dtype not in _FLOATS:
        raise TypeError(f"x is {dtype}; use bf16, fp16, fp32 or fp64")
    autocast = torch.is_autocast_enabled(device.type) and dtype != torch.float64
    for name, tensor in named:
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {device}")
        its = tensor.dtype if isinstance(tensor, Tensor) else dtype  # a packed weight suits any
        if its != dtype and not (its in _FLOATS and (autocast or name in ("b13", "b2"))):
            raise TypeError(f"{name} is {its}, but x is {dtype}; cast one, or use autocast")
    if autocast:
        x = x.to(torch.get_autocast_dtype(device.type))
        w2, *cast = (w.to(x.dtype) if isinstance(w, Tensor) else w for w in (w2, *parts))
        parts = tuple(cast)
    biases = None if b13 is None else b13.contiguous(), None if b2 is None else b2.contiguous()
    return x, ExpertWeights(parts, w2, *biases, Adapter.of(ups, x.dtype), Adapter.of((down,), x.dtype))


def _bases(parts: tuple[Projection, ...]) -> tuple[Matrices, ...]:
    """Without their adapters."""
    bases: list[Matrices] = []
    for part in parts:
        bases.extend(part.parts if isinstance(part, LoraWeight) else (part,))
    return tuple(bases)


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Everything but the ids' values, which may live on a GPU."""
    tokens, top_k = shape = _shape("ids", ids, "[T, K]", 2)
    if shape != _shape("weights", weights, "[T, K]", 2) or tokens != x.shape[0] or not top_k:
        shapes = f"{tuple(ids.shape)} and {tuple(weights.shape)}"
        raise ValueError(f"ids and weights must both be [{x.shape[0]}, K] with K > 0, not {shapes}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    if weights.dtype not in _FLOATS:
        raise TypeError(f"weights must be floating point, not {weights.dtype}")
    if ids.device != x.device or weights.device != x.device:
        raise ValueError(f"ids are on {ids.device} and weights on {weights.device}, but x is on {x.device}")
    if tokens * top_k >= 2**30:
        raise ValueError(f"{ids.numel()} assignments exceed the limit of 2**30 a call")


def _shape(name: str, value: object, wanted: object, dims: int) -> torch.Size:
    if not isinstance(value, (Tensor, PackedWeight)):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if len(shape := value.shape) != dims:
        raise ValueError(f"{name} must be {wanted}, not {tuple(shape)}")
    return shape
