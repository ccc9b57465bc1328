"""Experts that compute nothing, but allocate what the pipeline would on a GPU, and in its order."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.autograd import Gradients
from ep_moe.cli.planning.ledger import Ledger
from ep_moe.cli.planning.terms import Cluster, Part
from ep_moe.experts.weights import ExpertWeights, WeightTensors
from ep_moe.kernels.choice.rules import UNPACKING_ROWS_PER_BYTE
from ep_moe.kernels.torch_ops.activation import split_parts
from ep_moe.layer.shard import ExpertShard
from ep_moe.options import ExpertOptions
from ep_moe.transport.streaming.memory import LEAST_ROOM, Room

_INDEX_BYTES = 8  # An assignment's place among the sorted ones has a routing weight, or a row's number, beside it.


class Load(NamedTuple):
    """The busiest rank's part of one call."""

    tokens: int
    top_k: int
    sent_rows: int
    rows: int
    assignments: int


def expected_load(tokens: int, top_k: int, experts: int, held: int, ranks: int, imbalance: float) -> Load:
    """For a rank that holds `held` experts, and gets `imbalance` times what uniform routing would give it."""
    top_k = min(top_k, experts)
    all_tokens = ranks * tokens
    # A token travels to a rank unless all its experts are elsewhere.
    even_rows = all_tokens * (1 - math.comb(experts - held, top_k) / math.comb(experts, top_k))
    assignments = min(imbalance * all_tokens * top_k * held / experts, all_tokens * min(top_k, held))
    rows = min(imbalance * even_rows, all_tokens, assignments)
    return Load(tokens, top_k, math.ceil(even_rows), math.ceil(rows), math.ceil(assignments))


class StandIns:
    """`run` takes the place of `ExpertShard.run` in all layers, which share their transport's buffers."""

    def __init__(self, ledger: Ledger, cluster: Cluster, imbalance: float, is_packed: bool) -> None:
        self.ledger = ledger
        self.cluster = cluster
        self.imbalance = imbalance
        self.is_packed = is_packed
        self._shared_buffers = ledger.hold(Part.TRANSPORT, 0)

    def run(
        self, shard: ExpertShard, x: Tensor, ids: Tensor, weights: Tensor, w13: Any, w2: Any, *others: Any
    ) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        b13, b2, norm = others or (None, None, None)
        experts = ExpertWeights.of(w13, w2, b13, b2, dtype, norm)
        layout = shard.layout
        tokens, top_k = ids.shape
        load = expected_load(tokens, top_k, layout.num_experts, len(experts.w2), layout.world_size, self.imbalance)
        options = shard.runner.options
        streams = self.cluster.streams and layout.is_split and options.is_fused
        if streams:
            self._grow_shared_buffers(load, x.shape[1] * dtype.itemsize, layout.world_size)
        parts = sum(matrix.shape[1] for matrix in experts.w13) // experts.w2.shape[2]
        call = _Call(self, load, parts, has_temporary_buffers=shard.transport is not None and not streams)
        if options.is_fused:
            return _Fused.apply(call, torch.is_grad_enabled(), x.to(dtype), weights, *experts.tensors())
        return _unfused(call, options, x.to(dtype), weights, experts)

    def _grow_shared_buffers(self, load: Load, row_bytes: int, ranks: int) -> None:
        assignments = load.tokens * load.top_k
        needed = Room(assignments, load.rows * row_bytes, load.sent_rows * row_bytes, load.sent_rows * load.top_k * 4)
        nbytes = LEAST_ROOM.grown_for(needed).total_bytes(ranks)
        self._shared_buffers.nbytes = max(self._shared_buffers.nbytes, nbytes)


class _Call(NamedTuple):
    stand_ins: StandIns
    load: Load
    parts: int  # The first projection has this many times the intermediate size.
    has_temporary_buffers: bool

    def transfer(self, rows: Tensor, count: int, is_kept: bool = False) -> Tensor:
        """A dispatch or a combine, which turns `rows` into `count` others."""
        ledger = self.stand_ins.ledger
        row_bytes = rows.shape[1] * rows.itemsize
        buffered_rows = 0
        if self.has_temporary_buffers:
            is_combine = count == self.load.tokens
            relayed_rows = 2 * self.load.rows if self.stand_ins.cluster.nodes > 1 else 0
            buffered_rows = self.load.sent_rows + relayed_rows + (self.load.rows if is_combine else 0)
        buffers = ledger.hold(Part.TRANSPORT, buffered_rows * row_bytes)
        result = rows.new_empty(count, rows.shape[1])
        if not (is_kept or self.has_temporary_buffers):  # These rows are in the shared buffers, or have not moved.
            ledger.entry_of(result).nbytes = 0
        ledger.release(buffers)
        return result

    def dispatch(self, x: Tensor, is_kept: bool) -> Tensor:
        return self.transfer(x, self.load.rows, is_kept)

    def combine(self, unreduced: Tensor) -> Tensor:
        return self.transfer(unreduced, self.load.tokens, is_kept=True)

    def product(self, like: Tensor, width: int, weight: Tensor | None = None) -> Tensor:
        """A GEMM's result, with a row for each assignment. A packed `weight` may be unpacked meanwhile."""
        result = like.new_empty(self.load.assignments, width)
        if weight is None or not self.stand_ins.is_packed:
            return result
        if self.load.assignments >= len(weight) * UNPACKING_ROWS_PER_BYTE * like.itemsize:
            torch.empty_like(weight)
        return result


class _Fused(torch.autograd.Function):
    """It follows `pipeline/passes.py` with `FusedSwiGLU` or `FusedLora`, and any `WithNorm`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, saves: bool, x: Tensor, weights: Tensor, *tensors: Any) -> Tensor:
        experts = WeightTensors(*tensors)
        load = call.load
        _, hidden, intermediate = experts.w2.shape
        readers = experts.w13, experts.lora_a13
        keeps_rows = saves and any(weight is not None and weight.requires_grad for weight in readers)
        indices = x.new_empty(_INDEX_BYTES * (load.assignments + load.rows * load.top_k), dtype=torch.uint8)
        rows = call.dispatch(x, keeps_rows)
        shrunk = [call.product(x, a.shape[1]) for a in (experts.lora_a13, experts.lora_a2) if a is not None]
        pre = call.product(x, call.parts * intermediate if saves else 0)
        act = call.product(x, intermediate, experts.w13)
        outputs = call.product(x, hidden, experts.w2)
        del act
        before_norm = call.product(x, hidden) if saves and experts.eps is not None else None
        ctx.call = call
        ctx.weights = weights.shape, weights.dtype
        ctx.tensor_count = len(tensors)
        ctx.save_for_backward(*tensors, indices, pre, rows if keeps_rows else None, before_norm, *shrunk)
        return call.combine(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        call: _Call = ctx.call
        saved = ctx.saved_tensors
        experts = WeightTensors(*saved[: ctx.tensor_count])
        needs = dict(zip(WeightTensors._fields, ctx.needs_input_grad[-ctx.tensor_count :], strict=True))
        _, hidden, intermediate = experts.w2.shape

        def gradients_of(names: Sequence[str]) -> dict[str, Tensor]:
            return {name: torch.empty_like(getattr(experts, name)) for name in names if needs[name]}

        grad_outputs = call.dispatch(grad, is_kept=False)
        has_scale_terms = needs["scale_before"] or needs["scale_after"]
        through_norm = call.product(grad, hidden * ((experts.eps is not None) + has_scale_terms))
        grad_pre = call.product(grad, call.parts * intermediate)
        weighted_act = call.product(grad, intermediate, experts.w2)
        gradients = gradients_of(["w2", "lora_a2", "lora_b2", "lora_b13", "scale_before", "scale_after"])
        del weighted_act, through_norm
        grad_x = call.combine(call.product(grad, hidden, experts.w13))
        gradients |= gradients_of(["w13", "lora_a13", "b13", "b2"])
        del grad_outputs, grad_pre
        shape, dtype = ctx.weights
        return None, None, grad_x, grad.new_empty(shape, dtype=dtype), *map(gradients.get, WeightTensors._fields)


def _unfused(call: _Call, options: ExpertOptions, x: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """It follows `CustomActivation`. The model's own activation runs, so autograd keeps what it really would."""
    held = len(experts.w2)
    per_expert = math.ceil(call.load.assignments / held)

    def picked(rows: Tensor, count: int) -> Tensor:
        return rows.index_select(0, rows.new_empty(count, dtype=torch.int64))

    def linear(rows: Tensor, weight: Any, adapter: Any, bias: Tensor | None) -> Tensor:
        by_expert = rows.view(held, per_expert, -1)
        product = by_expert @ weight.mT
        if adapter is not None:
            product = product + by_expert @ adapter.a.mT @ adapter.b.mT
        if bias is not None:
            product += bias[:, None]
        return product.flatten(0, 1)

    arrived = picked(x, call.load.rows)
    inputs = picked(arrived, held * per_expert)
    pre = linear(inputs, experts.w13[0], experts.lora13, experts.b13)
    if isinstance(options.activation, FusedActivation):
        act = options.activation(*split_parts(pre, options.activation, options.interleaved))
    else:
        act = options.activation(pre)
    outputs = linear(act.to(x.dtype), experts.w2, experts.lora2, experts.b2)
    if options.post_expert is not None:
        outputs = options.post_expert(outputs, outputs.new_empty(len(outputs), dtype=torch.int64))
    weighted = (outputs * picked(weights.reshape(-1, 1), len(outputs))).to(x.dtype)
    return picked(picked(weighted, call.load.rows), len(x))
