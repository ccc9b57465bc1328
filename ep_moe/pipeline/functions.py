"""The public ways into the pipeline."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.config import Precision
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.adapters import LoraWeight, Projection
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import Activation, GateUp, PostExpert
from ep_moe.formats import PackedWeight
from ep_moe.kernels import Backend
from ep_moe.pipeline import autograd, operator
from ep_moe.pipeline.checks import Call, check_call
from ep_moe.pipeline.modes import Modes
from ep_moe.transport.base import Transport
from ep_moe.transport.local import local_transport


def fused_experts(
    x: Tensor,
    w13: GateUp,
    w2: Projection,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
    invariant: bool = False,
    precision: Precision = "full",
) -> Tensor:
    """Run each token through its experts and return the weighted sums, `[T, H]`.

    Differentiable in every floating-point argument. The Triton backend never syncs with the host.

    Args:
        x: Tokens, `[T, H]`.
        w13: `[E, 2I, H]` with the gate rows first, or a `(gate, up)` pair of `[E, I, H]`. Any strides.
        w2: `[E, H, I]`. Any strides. Both may instead be an `Fp8Weight`, or both an `Mxfp4Weight`. Any
            of them may be a `LoraWeight`.
        ids: Each token's experts, `[T, K]`, int32 or int64. -1 means none.
        weights: Routing weights, `[T, K]`. Ignored where the id is -1.
        activation: A form of `SwiGLU`, which is fused into the GEMMs. Or any function of each row of the first
            projection, `[A, N]` to `[A, I]`, which runs between them; `w13` is then `[E, N, H]`.
        interleaved: The rows of `w13` and the columns of `b13` alternate gate, up, gate, up.
        b13: Bias of the first projection, `[E, 2I]`.
        b2: Bias of the second projection, `[E, H]`. The routing weight multiplies it too.
        post_expert: A function of the experts' outputs `[A, H]` and each row's index into `w2`, `[A]`, applied
            before the routing weight. With it, nothing is fused.
        backend: "triton", "torch", or "auto" for Triton on a GPU.
        invariant: Give a token the same output bits in any batch, at any number of ranks, and in training as in
            decoding. Across ranks, a row then travels for each assignment.
        precision: "fp8" runs the GEMMs in block fp8, but for the weights' own gradients. With packed weights, it rounds
            only the forward's activations.
    """
    options = activation, interleaved, b13, b2, post_expert, backend, invariant, precision
    call = check_call(x, w13, w2, ids, weights, *options)
    return start(call, None).wait()


def expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Projection,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
    invariant: bool = False,
    precision: Precision = "full",
) -> Tensor:
    """`fused_experts` across ranks, with its options: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank is an error on
    all. An expert's gradient is the sum over all ranks' tokens, unscaled, on each of its replicas.
    """
    with shared_errors(transport, x, w2):
        options = activation, interleaved, b13, b2, post_expert, backend, invariant, precision
        call = check_call(x, w13, w2, ids, weights, *options)
    return start(call, transport).wait()


def start_expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Projection,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
    invariant: bool = False,
    precision: Precision = "full",
) -> Pending[Tensor]:
    """`expert_parallel`, returning while the results travel back. Work issued before `.wait()` overlaps that.

    The call keeps the grad mode and the autocast of its start, whichever are in force at the wait.
    """
    with shared_errors(transport, x, w2):
        options = activation, interleaved, b13, b2, post_expert, backend, invariant, precision
        call = check_call(x, w13, w2, ids, weights, *options)
    pending = start(call, transport)
    return pending if torch.compiler.is_compiling() else Modes.current(x.device.type).finishing(pending)


def shared_errors(transport: Transport, x: object, weight: object = None) -> AbstractContextManager[None]:
    """A group may have a backend for each device. If `x` is on no GPU, an expert `weight` says where the peers are."""
    if not isinstance(transport, Transport):
        raise TypeError(f"transport must be a Transport, such as AllToAll(num_experts, group), not {transport!r}")
    if isinstance(x, Tensor) and x.is_cuda:
        return transport.shared_errors(x.device)
    if isinstance(weight, LoraWeight):
        weight = weight.parts[0]
    if isinstance(weight, (Tensor, PackedWeight)) and weight.device.type == "cuda":
        return transport.shared_errors(weight.device)
    return transport.shared_errors(x.device if isinstance(x, Tensor) else torch.device("cpu"))


def start(call: Call, transport: Transport | None) -> Pending[Tensor]:
    """Eagerly, or under `torch.compile` as the operator."""
    if not torch.compiler.is_compiling():
        return _start_eagerly(call, transport)
    if not isinstance(call.compute, FusedSwiGLU):
        torch._dynamo.graph_break(msg="ep_moe runs an activation that is no SwiGLU, or a post_expert, eagerly")
    elif transport is not None and any(call.needs) and not transport.has_empty_plan:
        torch._dynamo.graph_break(msg="ep_moe runs a transport that has no empty_plan method eagerly")
    elif transport is not None and any(call.needs) and call.invariant and transport.max_tokens:
        torch._dynamo.graph_break(msg="ep_moe trains with invariant=True and a max_tokens eagerly")
    else:
        return Ready(operator.run(call, call.compute, transport))
    return torch.compiler.disable(_start_unnamed)(call, transport)


def _start_unnamed(call: Call, transport: Transport | None) -> Pending[Tensor]:
    """Compiled code does not say which layer it is."""
    if transport is not None:
        transport.call_order.is_hidden = True
    return _start_eagerly(call, transport)


def _start_eagerly(call: Call, transport: Transport | None) -> Pending[Tensor]:
    return autograd.start(call, local_transport(call.experts.w2.shape[0]) if transport is None else transport)
