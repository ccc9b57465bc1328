"""The public ways to run experts on one device."""

from types import ModuleType

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.config import require_positive
from ep_moe.experts import compute, operators
from ep_moe.experts.compute import needed_gradients, run_experts
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import Activation, Experts, GateUp, Matrices, PostExpert, check_routing, prepare
from ep_moe.kernels import Backend
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Grouping


def fused_experts(
    x: Tensor,
    w13: GateUp,
    w2: Matrices,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Run each token through its experts and return the weighted sums, `[T, H]`.

    Differentiable in every floating-point argument. The Triton backend never syncs with the host.

    Args:
        x: Tokens, `[T, H]`.
        w13: `[E, 2I, H]` with the gate rows first, or a `(gate, up)` pair of `[E, I, H]`. Any strides.
        w2: `[E, H, I]`. Any strides. Both may instead be an `Fp8Weight`, or both an `Mxfp4Weight`.
        ids: Each token's experts, `[T, K]`, int32 or int64. -1 means none.
        weights: Routing weights, `[T, K]`. Ignored where the id is -1.
        activation: A form of `SwiGLU`, which is fused into the products. Or any function of each row of the first
            projection, `[A, N]` to `[A, I]`, which runs between them; `w13` is then `[E, N, H]`.
        interleaved: The rows of `w13` and the columns of `b13` alternate gate, up, gate, up.
        b13: Bias of the first projection, `[E, 2I]`.
        b2: Bias of the second projection, `[E, H]`. The routing weight multiplies it too.
        post_expert: A function of the experts' outputs `[A, H]` and each row's index into `w2`, `[A]`, applied
            before the routing weight. With it, nothing is fused.
        backend: "triton", "torch", or "auto" for Triton on a GPU.
    """
    x, experts = prepare(x, w13, w2, b13, b2, activation, interleaved, post_expert)
    check_routing(x, ids, weights)
    if not torch.compiler.is_compiling():
        return _run(x, ids, weights, experts, backend)
    if not experts.is_fusable:
        return torch.compiler.disable(_run)(x, ids, weights, experts, backend)
    return _operator(*operators.arguments(x, ids, weights, experts, backend))[0]


def moe_experts_forward(
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    sorted_tok_ids: Tensor,
    sorted_weights: Tensor,
    expert_offsets: Tensor,
    topk: int,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """`fused_experts` for assignments that are already sorted by expert.

    Args:
        hidden_states: Tokens, `[T, H]`.
        w13: `[E, 2I, H]`, gate rows first.
        w2: `[E, H, I]`.
        sorted_tok_ids: The token of each assignment, `[A]`.
        sorted_weights: The routing weight of each assignment, `[A]`.
        expert_offsets: Where each expert's assignments start, `[E + 1]`. Those outside every group are ignored.
        topk: The most assignments that one token has.
        backend: As in `fused_experts`.
    """
    x, experts = prepare(hidden_states, w13, w2)
    require_positive(topk=topk)
    if sorted_tok_ids.dim() != 1 or sorted_weights.shape != sorted_tok_ids.shape:
        shapes = f"{tuple(sorted_tok_ids.shape)} and {tuple(sorted_weights.shape)}"
        raise ValueError(f"sorted_tok_ids and sorted_weights must both be [A], not {shapes}")
    if expert_offsets.shape != (len(w2) + 1,):
        raise ValueError(f"expert_offsets must be [{len(w2) + 1}], not {tuple(expert_offsets.shape)}")
    if sorted_tok_ids.is_floating_point() or expert_offsets.is_floating_point():
        raise TypeError("sorted_tok_ids and expert_offsets must be integers")
    offsets = expert_offsets.to(x.device, torch.int32).contiguous()
    ops = kernels.select(backend, x.device, x.dtype)
    grouping = ops.group_presorted(sorted_tok_ids.to(x.device), offsets, len(x), topk)
    # Position -1 picks some weight, which is then ignored.
    weights = sorted_weights if len(sorted_weights) else torch.nn.functional.pad(sorted_weights, (0, 1))
    return run_experts(ops, x, experts, grouping, weights.to(x.device)[grouping.positions])


def _run(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, backend: Backend) -> Tensor:
    count = experts.w2.shape[0]
    ops = _checked_ops(backend, x, ids, count)
    few = x.shape[0] == 1 or 8 * ids.numel() <= count  # sorting pays only when tokens share experts
    if few and experts.is_fusable and not experts.is_packed and not any(needed_gradients(x, experts, weights)):
        ids, weights = ids.contiguous(), weights.contiguous()
        act = ops.swiglu_matvec(x, ids, experts.w13, experts.b13, experts.activation, experts.interleaved)
        return ops.matvec_sum(act, ids, weights, experts.w2, experts.b2)
    return run_experts(ops, x, experts, ops.group_by_key(ids, count), weights)


def _checked_ops(backend: Backend, x: Tensor, ids: Tensor, num_experts: int) -> ModuleType:
    ops = kernels.select(backend, x.device, x.dtype)
    if ops.NAME == "torch" or not ids.is_cuda:  # on a GPU, the first kernel asserts this
        check_ids(ids, num_experts)
    return ops


def _forward(call: Call) -> list[Tensor]:
    x, ids, weights, experts, backend, _, needs = call
    if not any(needs):
        return [_run(x, ids, weights, experts, backend)]
    ops = _checked_ops(backend, x, ids, len(experts.w2))
    grouping = ops.group_by_key(ids, len(experts.w2))
    terms, pre = compute.forward(ops, x, experts, grouping, weights, keep_pre=True)
    operators.blank_unused(grouping, pre)
    return [ops.sum_rows(*terms), pre, *grouping.tensors]


def _empty_kept(call: Call) -> list[Tensor]:
    (count, _, inter), (tokens, top_k) = call.experts.w2.shape, call.ids.shape
    grouping = Grouping.empty(call.ids, tokens * top_k, tokens, top_k, count)
    return [call.x.new_empty(tokens * top_k, 2 * inter), *grouping.tensors]


def _backward(call: Call, kept: list[Tensor], grad: Tensor) -> compute.Gradients:
    x, _, weights, experts, backend, _, needs = call
    ops, (pre, slots, positions, offsets) = kernels.select(backend, x.device, x.dtype), kept
    return compute.local_backward(ops, x, experts, Grouping(slots, positions, offsets), weights, pre, grad, needs)


_operator = operators.define("fused_experts", _forward, _empty_kept, _backward)
