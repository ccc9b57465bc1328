"""The experts on one device: eagerly under autograd, or as one operator under `torch.compile`."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts import compute, operators
from ep_moe.experts.checks import check_routing, prepare
from ep_moe.experts.operators import Call
from ep_moe.experts.unfused import run_unfused
from ep_moe.experts.weights import Activation, Experts, Form, GateUp, Inputs, Matrices, PostExpert, needed_gradients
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
    call = Call(x, ids, weights, experts, backend, needed_gradients(x, weights, experts))
    if not torch.compiler.is_compiling():
        return _run(call)
    return _operator(call) if experts.is_fusable else torch.compiler.disable(_run)(call)


def _run(call: Call) -> Tensor:
    x, ids, weights, experts, _, needs = call
    ops, count = _checked_ops(call), experts.w2.shape[0]
    few = x.shape[0] == 1 or 8 * ids.numel() <= count  # sorting pays only when tokens share experts
    if few and experts.is_fusable and not experts.is_packed and not any(needs):
        ids, weights = ids.contiguous(), weights.contiguous()
        act = ops.swiglu_matvec(x, ids, experts.w13, experts.b13, experts.activation, experts.interleaved)
        return ops.matvec_sum(act, ids, weights, experts.w2, experts.b2)
    return run_grouped(ops, x, experts, ops.group_by_key(ids, count), weights, needs)


def run_grouped(
    ops: ModuleType, x: Tensor, experts: Experts, grouping: Grouping, weights: Tensor, needs: Inputs
) -> Tensor:
    """For each row of `x [T, H]`, the sum of its experts' outputs times `weights [T, K]`. Differentiable."""
    if not experts.is_fusable:
        return run_unfused(ops, x, experts, grouping, weights)
    if any(needs):
        inputs, form = experts.split(x, weights)
        return _Fused.apply(ops, grouping, experts, form, *inputs)
    return ops.sum_rows(*compute.forward(ops, x, experts, grouping, weights, keep_pre=False)[0])


def _checked_ops(call: Call) -> ModuleType:
    ops = kernels.select(call.backend, call.x.device, call.x.dtype)
    if ops.NAME == "torch" or not call.ids.is_cuda:  # on a GPU, the first kernel asserts this
        check_ids(call.ids, call.experts.w2.shape[0])
    return ops


def _gradients(
    ops: ModuleType, x: Tensor, experts: Experts, weights: Tensor, kept: Any, grad: Tensor, needs: Inputs
) -> Inputs:
    pre, *indices = kept
    return compute.backward(
        ops, x, experts, Grouping(*indices), weights, pre, grad, needs, lambda terms: ops.sum_rows(*terms)
    )


class _Fused(torch.autograd.Function):
    """Keeps the input, the pre-activation and the indices; never the gathered input or the experts' outputs."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, grouping: Grouping, experts: Experts, form: Form, *inputs: Tensor) -> Tensor:
        x, weights, *_ = inputs
        terms, pre = compute.forward(ops, x, experts, grouping, weights, keep_pre=True)
        ctx.save_for_backward(*inputs, pre, *grouping.tensors)
        ctx.ops, ctx.form = ops, form
        return ops.sum_rows(*terms)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, kept), needs = Inputs.leading(ctx.saved_tensors), Inputs(*ctx.needs_input_grad[4:])
        experts = Experts.join(inputs, ctx.form)
        return None, None, None, None, *_gradients(ctx.ops, inputs.x, experts, inputs.weights, kept, grad, needs)


def _forward(call: Call) -> list[Tensor]:
    if not any(call.needs):
        return [_run(call)]
    ops = _checked_ops(call)
    grouping = ops.group_by_key(call.ids, len(call.experts.w2))
    terms, pre = compute.forward(ops, call.x, call.experts, grouping, call.weights, keep_pre=True)
    operators.blank_unused(grouping, pre)
    return [ops.sum_rows(*terms), pre, *grouping.tensors]


def _empty_kept(call: Call) -> list[Tensor]:
    (count, _, inter), (tokens, top_k) = call.experts.w2.shape, call.ids.shape
    grouping = Grouping.empty(call.ids, tokens * top_k, tokens, top_k, count)
    return [call.x.new_empty(tokens * top_k, 2 * inter), *grouping.tensors]


def _backward(call: Call, kept: list[Tensor], grad: Tensor) -> Inputs:
    ops = kernels.select(call.backend, grad.device, grad.dtype)
    return _gradients(ops, call.x, call.experts, call.weights, kept, grad, call.needs)


_operator = operators.define("fused_experts", _forward, _empty_kept, _backward)
