"""The conformance suite for transports: ours, and yours."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from ep_moe import reference
from ep_moe.kernels import Backend
from ep_moe.layout.placement import Placement
from ep_moe.pipeline.functions import expert_parallel, start_expert_parallel
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice, make_transport

MOST_TOKENS = 12  # that the suite passes on one rank
_HIDDEN, _INTERMEDIATE, _TOP_K = 144, 16, 3  # the first is no multiple of fp8's block
_PER_TOKEN = ("x", "ids", "weights", "grad")
Layer = Callable[..., Tensor]


@dataclass(frozen=True)
class _Case:
    name: str
    tokens: tuple[int, ...] = (MOST_TOKENS, 5, 1)  # for each rank, repeated as needed
    experts: Callable[[int], int] = lambda ranks: 2 * ranks + 1
    ids: Callable[[Tensor], Tensor] = lambda ids: ids  # from random ones, with repeats and -1 among them
    frozen: tuple[str, ...] = ()
    model: Callable[..., Tensor] = lambda layer, **arguments: layer(**arguments)
    nan_token: bool = False


def _two_layers(layer: Layer, ids: Tensor, **arguments: Any) -> Tensor:
    return layer(ids=ids, **arguments) * layer(ids=ids.clamp(max=1), **arguments)


def _nested(layer: Layer, ids: Tensor, **arguments: Any) -> Tensor:
    return layer(ids=ids, meanwhile=lambda: layer(ids=ids.clamp(max=1), **arguments), **arguments)


_CASES = (
    _Case("uneven tokens and experts"),
    _Case("an empty rank, and all tokens to one expert", (0, MOST_TOKENS, MOST_TOKENS), ids=torch.zeros_like),
    _Case("no tokens at all", (0,)),
    _Case("a rank with no expert", (3,), experts=lambda ranks: max(ranks - 1, 1)),
    _Case("frozen input and routing", (3,), frozen=("x", "weights")),
    _Case("frozen experts", (3,), frozen=("w13", "w2", "b2")),
    _Case("inference with a NaN token", frozen=("x", "weights", "w13", "w2", "b2"), nan_token=True),
    _Case("two layers before one backward", (4, 2), model=_two_layers),
    _Case("a call while another's results travel", (4, 2), model=_nested),
    _Case("recomputation", (4, 2), model=lambda layer, **rest: checkpoint(layer, use_reentrant=False, **rest)),
    _Case(
        "the caller's activation", (4, 0, 2), model=lambda f, **rest: f(activation=lambda p: p[:, ::2].sin(), **rest)
    ),
)


def check_transport(
    transport: TransportChoice,
    group: ProcessGroup,
    *,
    placement: Callable[[int, int], Placement] | None = None,
    backend: Backend = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> dict[str, float]:
    """Compare outputs and all gradients with the fp64 oracle's, in the cases that break expert-parallel systems.

    A collective: call it on every rank, under `simulate` or torchrun. `transport` is a `TransportConfig`, or a function
    of `(num_experts, group)`; a `max_tokens` must be at least 12. `placement` is a function of
    `(num_experts, world_size)`. Returns each case's largest relative error, or raises AssertionError on every rank.
    """
    results = {}
    for seed, case in enumerate(_CASES):
        built = make_transport(transport, case.experts(group.size()), _TOP_K, group, placement)
        by_rank: list[dict[str, float]] = [{}] * group.size()
        dist.all_gather_object(by_rank, dict(_errors(case, seed, built, backend, device, dtype)), group=group)
        errors = [(e, name, rank) for rank, found in enumerate(by_rank) for name, e in found.items()]
        for error, name, rank in errors:
            if not error <= reference.TOLERANCE[dtype]:
                raise AssertionError(f"{case.name}: on rank {rank}, {name} is off by {error:.1e}")
        results[case.name] = max(errors)[0]
    return results


def _errors(
    case: _Case, seed: int, transport: Transport, backend: Backend, device: torch.device | str, dtype: torch.dtype
) -> Iterator[tuple[str, float]]:
    rank, ranks = transport.group.rank(), transport.group.size()
    tokens = (case.tokens * ranks)[:ranks]
    whole = _problem(case, seed, sum(tokens), transport.num_experts, dtype)

    def my_share(name: str, tensor: Tensor) -> Tensor:
        return tensor.split(tokens)[rank] if name in (*_PER_TOKEN, "out") else tensor[transport.local_experts]

    def layer(meanwhile: Callable[[], Tensor] | None = None, **arguments: Any) -> Tensor:
        if meanwhile is None:
            return expert_parallel(**arguments, transport=transport, backend=backend)
        pending = start_expert_parallel(**arguments, transport=transport, backend=backend)
        return meanwhile() + pending.wait()

    def oracle(x: Tensor, meanwhile: Callable[[], Tensor | int] = lambda: 0, **arguments: Any) -> Tensor:
        return reference.experts(reference.through_fp8(x) if transport.fp8 else x, **arguments) + meanwhile()

    got = _solve(case, layer, {name: my_share(name, tensor).to(device) for name, tensor in whole.items()})
    want = _solve(case, oracle, {name: t.double() if t.is_floating_point() else t for name, t in whole.items()})
    for name, exact in want.items():
        mine, exact, label = (
            got[name],
            my_share(name, exact),
            "the output" if name == "out" else f"the gradient of {name}",
        )
        if mine is None or mine.shape != exact.shape or not torch.equal(mine.isnan().cpu(), exact.isnan()):
            yield label, math.inf
        else:
            yield label, reference.relative_error(mine.cpu().nan_to_num(), exact.nan_to_num())


def _problem(case: _Case, seed: int, tokens: int, experts: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors of all ranks. Every rank draws the same."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    ids = case.ids(torch.randint(-1, experts, (tokens, _TOP_K), generator=generator))
    x, weights = normal(tokens, _HIDDEN), normal(tokens, _TOP_K).abs().masked_fill(ids < 0, math.nan)
    if case.nan_token:
        x[0], ids[0], weights[0] = math.nan, 0, 1.0
    w13, w2 = normal(experts, 2 * _INTERMEDIATE, _HIDDEN, scale=0.1), normal(experts, _HIDDEN, _INTERMEDIATE, scale=0.3)
    return dict(
        x=x, ids=ids, weights=weights, grad=normal(tokens, _HIDDEN), w13=w13, w2=w2, b2=normal(experts, _HIDDEN)
    )


def _solve(case: _Case, layer: Layer, tensors: dict[str, Tensor]) -> dict[str, Any]:
    arguments = {name: tensor.detach() for name, tensor in tensors.items() if name != "grad"}
    leaves = {name: t.requires_grad_() for name, t in arguments.items() if name not in ("ids", *case.frozen)}
    with torch.enable_grad():
        out = case.model(layer, **arguments)
    if leaves:
        out.backward(tensors["grad"])
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}
