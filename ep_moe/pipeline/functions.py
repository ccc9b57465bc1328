"""The public ways into the pipeline."""

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.config import Precision
from ep_moe.distributed.pending import Pending
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.kernels import Backend
from ep_moe.options import Activation, ExpertOptions, PostExpert
from ep_moe.pipeline.modes import Modes
from ep_moe.pipeline.runner import ExpertRunner, share_error
from ep_moe.transport.base import Transport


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
        w2: `[E, H, I]`. Any strides. Both may instead be an `Fp8Weight`, `Mxfp4Weight`, `Nvfp4Weight` or
            `Int4Weight`, of one class. Any of them may be a `LoraWeight`.
        ids: Each token's experts, `[T, K]`, int32 or int64. -1 means none.
        weights: Routing weights, `[T, K]`. Ignored where the id is -1.
        activation: A `SwiGLU`, `PostClampSwiGLU`, `GeGLU`, `SiTU` or `ReLU2`, which is fused into the GEMMs. `ReLU2`
            has no gate, so `w13` is then `[E, I, H]`. Or any function of each row of the first projection, `[A, N]` to
            `[A, I]`, which runs between them; `w13` is then `[E, N, H]`.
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
    options = ExpertOptions(activation, post_expert, interleaved, precision, invariant, backend)
    return ExpertRunner(options)(x, ids, weights, w13, w2, b13, b2)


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
    options = ExpertOptions(activation, post_expert, interleaved, precision, invariant, backend)
    return runner_across_ranks(options, transport, x, w2)(x, ids, weights, w13, w2, b13, b2)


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
    options = ExpertOptions(activation, post_expert, interleaved, precision, invariant, backend)
    pending = runner_across_ranks(options, transport, x, w2).start(x, ids, weights, w13, w2, b13, b2)
    if torch.compiler.is_compiling():
        return pending
    return Modes.current(x.device.type).finishing(pending)


def runner_across_ranks(
    options: ExpertOptions, transport: Transport, x: Tensor, w2: Projection, for_phases: bool = False
) -> ExpertRunner:
    """The runner for one call. The other ranks are already in that call, so they must hear of bad options."""
    if not isinstance(transport, Transport):
        raise TypeError(f"transport must be a Transport, such as AllToAll(num_experts, group), not {transport!r}")
    try:
        if for_phases:
            options.check(phases=True, chunks=transport.chunks > 1)
        return ExpertRunner(options, transport)
    except Exception as error:
        share_error(transport, error, x, w2)
        raise
