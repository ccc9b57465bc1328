"""The operations that every backend has. Its package is the implementation, and `torch_ops` documents each one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.config import RouterConfig
from ep_moe.formats import Fp8Weight, Matrices
from ep_moe.kernels.types import (
    Backpropagated,
    Flexpoint,
    Fp8Rows,
    Grouping,
    Inbox,
    Listed,
    LowRank,
    Returns,
    Rows,
    SortedRows,
    SplitTables,
    TilePlan,
    UnreducedRows,
    Weight,
)


class Kernels(Protocol):
    NAME: str

    def __hash__(self) -> int: ...

    # Routing
    def invariant_linear(self, x: Tensor, w: Tensor) -> Tensor: ...
    def route(
        self, logits: Tensor, selection_bias: Tensor | None, config: RouterConfig, top_k: int,
        mask: Tensor | None = None, given: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip
    def route_backward(
        self, logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig
    ) -> Tensor: ...
    def cut_groups(self, tables: SplitTables, offsets: Tensor, rank: int) -> Tensor: ...
    def choose_slots(
        self, tables: SplitTables, ids: Tensor, positions: Tensor | None, cuts: Tensor | None
    ) -> Tensor: ...

    # Sorting
    def group_by_key(self, keys: Tensor, num_groups: int, strict: bool = True) -> Grouping: ...
    def group_presorted(self, tokens: Tensor, offsets: Tensor, num_tokens: int, top_k: int) -> Grouping: ...
    def permute_indices(
        self, counts: Tensor, max_len: int, alignment: int, min_size: int
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    # The experts
    def count_sms(self, device: torch.device) -> int: ...
    def plan_tiles(
        self, grouping: Grouping, dtype: torch.dtype, bounds: Tensor | None = None, spare_sms: int = 0,
        invariant_for: Weight | None = None,
    ) -> TilePlan: ...  # fmt: skip
    def swiglu_matmul(
        self, plan: TilePlan, x: Rows, w13: Sequence[Weight], bias: Tensor | None, activation: SwiGLU,
        interleaved: bool, keep_pre: bool, low_rank: LowRank | None = None, pre: Tensor | None = None,
    ) -> tuple[Rows, Tensor | None]: ...  # fmt: skip
    def matmul(
        self, plan: TilePlan, a: Rows, w: Sequence[Weight], bias: Tensor | None = None, low_rank: LowRank | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip
    def mxfp4_mlp(
        self, plan: TilePlan, x: Tensor, w13: Sequence[Weight], b13: Tensor | None, activation: SwiGLU,
        interleaved: bool, w2: Weight, b2: Tensor | None, out: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip
    def shrink(self, plan: TilePlan, rows: Tensor, w: Tensor, gather: bool, out: Tensor | None = None) -> Tensor: ...
    def expansion_backward(
        self, plan: TilePlan, grad: Tensor, term: LowRank, weights: Tensor | None, out: LowRank | None = None
    ) -> LowRank: ...
    def swiglu_backward_matmul(
        self, plan: TilePlan, grad: Rows, w2: Weight, pre: Tensor, weights: Tensor, activation: SwiGLU,
        interleaved: bool, low_rank: LowRank | None = None, out: Backpropagated | None = None,
        rounded: Fp8Rows | None = None,
    ) -> Backpropagated: ...  # fmt: skip
    def weight_gradient(self, plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor) -> None: ...
    def bias_gradient(self, plan: TilePlan, rows: Tensor, weights: Tensor | None, out: Tensor) -> None: ...
    def quantize_weight(self, w: Tensor) -> Fp8Weight: ...
    def quantize_weight_beside(
        self, w: Tensor, plan: TilePlan, products: int
    ) -> AbstractContextManager[tuple[Fp8Weight, TilePlan]]: ...
    def quantize_columns_beside(
        self, rows: Fp8Rows, plan: TilePlan, products: int
    ) -> AbstractContextManager[tuple[Fp8Rows, TilePlan]]: ...
    def swiglu_matvec(
        self, x: Tensor, ids: Tensor, w13: Sequence[Matrices], bias: Tensor | None, activation: SwiGLU,
        interleaved: bool,
    ) -> Tensor: ...  # fmt: skip
    def matvec_sum(
        self, act: Tensor, ids: Tensor, weights: Tensor, w2: Matrices, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...
    def swiglu(self, a: Tensor, out: Tensor, activation: SwiGLU, flex: Flexpoint) -> None: ...
    def swiglu_backward(
        self, a: Tensor, grad: Tensor, activation: SwiGLU, flex: Flexpoint, out_dtype: torch.dtype
    ) -> Tensor: ...

    # Packing for a collective
    def spread_rows(self, x: Tensor, positions: Tensor, length: int) -> Tensor: ...
    def sum_rows(
        self, rows: Tensor, positions: Tensor, weights: Tensor | None = None, skip_idle: bool = False,
        out: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip
    def quantize_rows(self, x: Tensor) -> Fp8Rows: ...
    def dequantize_rows(self, rows: Fp8Rows, positions: Tensor, out: Tensor | None = None) -> Tensor: ...
    def write_records(
        self, ids: Tensor, weights: Tensor, homes: Tensor, header: Tensor, messages: Tensor
    ) -> tuple[Tensor, Tensor]: ...
    def read_records(
        self, records: Tensor, messages: Tensor, header_words: int, experts: int, rows: int, top_k: int
    ) -> tuple[Grouping, Tensor]: ...
    def address_tokens(
        self, ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor
    ) -> tuple[Tensor, Tensor]: ...
    def assert_agreement(self, mine: Tensor, theirs: Tensor, complaints: tuple[str, ...]) -> None: ...

    # Waves
    def find_sections(self, ids: Tensor, homes: Tensor, size: int, counts: Tensor | None = None) -> Tensor: ...
    def find_waves(self, grouping: Grouping, bounds: Tensor) -> Tensor: ...
    def reorder_rows(self, grouping: Grouping, weights: Tensor, places: Tensor) -> tuple[Grouping, Tensor]: ...
    def plan_returns(self, grouping: Grouping, weights: Tensor, bounds: Tensor) -> Returns: ...
    def sum_listed(self, terms: UnreducedRows, listed: Listed, places: Tensor) -> None: ...
    def send_listed(
        self, x: Tensor, listed: Listed, inbox: Inbox, sent: Tensor | None, sms: int, positions: Tensor | None = None,
        sources: Tensor | None = None, scales: Tensor | None = None,
    ) -> None: ...  # fmt: skip

    # Peer memory
    def address_to_peers(self, ids: Tensor, weights: Tensor, homes: Tensor, inbox: Inbox, tally: Tensor) -> Tensor: ...
    def spread_to_peers(self, x: Tensor, positions: Tensor, inbox: Inbox, sent: Tensor) -> None: ...
    def sum_to_peers(
        self, rows: Tensor, positions: Tensor, weights: Tensor | None, inbox: Inbox, sent: Tensor
    ) -> None: ...
    def copy_busy_rows(self, rows: Tensor, positions: Tensor) -> Tensor: ...
    def barrier(
        self, arrivals: Tensor, flags: Inbox, headers: Inbox, header: Tensor | None,
        complaints: tuple[str, ...] | None, timeout: float, steps: int,
    ) -> None: ...  # fmt: skip
