"""The operations that every backend has, by job. A backend is a package, and `torch_ops` documents each operation.

`fusions` has the operations that a backend may add.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation, SwiGLU
from ep_moe.config import RouterConfig
from ep_moe.formats import Fp8Weight, Matrices
from ep_moe.kernels.types import (
    Backpropagated,
    Copies,
    Departures,
    Flexpoint,
    Fp8Rows,
    Grouping,
    Inbox,
    Listed,
    LoanLimits,
    LoanTables,
    LowRank,
    Norm,
    Peers,
    Returns,
    Rows,
    SortedRows,
    SplitTables,
    ThroughNorm,
    TilePlan,
    Transfer,
    UnreducedRows,
    Weight,
)
from ep_moe.kernels.types.streams import EVERY_PEER


class RoutingKernels(Protocol):
    """From tokens to their experts, and from experts to their slots."""

    def invariant_linear(self, x: Tensor, w: Tensor) -> Tensor: ...
    def route(
        self,
        logits: Tensor,
        selection_bias: Tensor | None,
        config: RouterConfig,
        top_k: int,
        mask: Tensor | None = None,
        given: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    def route_backward(
        self, logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig
    ) -> Tensor: ...
    def cut_groups(self, tables: SplitTables, offsets: Tensor, rank: int) -> Tensor: ...
    def plan_loans(
        self, tables: LoanTables, counts: Tensor, rank: int, limits: LoanLimits
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    def choose_slots(
        self, entries: Tensor, spare_slots: int, ids: Tensor, positions: Tensor | None, cuts: Tensor | None
    ) -> Tensor: ...


class PermuteKernels(Protocol):
    """Sorting assignments, and copying, summing and quantizing rows within one device."""

    def group_by_key(self, keys: Tensor, num_groups: int, strict: bool = True) -> Grouping: ...
    def group_presorted(self, tokens: Tensor, offsets: Tensor, num_tokens: int, top_k: int) -> Grouping: ...
    def spread_rows(self, x: Tensor, positions: Tensor, length: int) -> Tensor: ...
    def sum_rows(
        self,
        rows: Tensor,
        positions: Tensor,
        weights: Tensor | None = None,
        skip_idle: bool = False,
        out: Tensor | None = None,
    ) -> Tensor: ...
    def quantize_rows(self, x: Tensor) -> Fp8Rows: ...
    def dequantize_rows(self, rows: Fp8Rows, positions: Tensor, out: Tensor | None = None) -> Tensor: ...


class GemmKernels(Protocol):
    """The experts' arithmetic."""

    # Preparing
    def count_sms(self, device: torch.device) -> int: ...
    def plan_tiles(
        self,
        grouping: Grouping,
        dtype: torch.dtype,
        bounds: Tensor | None = None,
        spare_sms: int = 0,
        invariant_for: Weight | None = None,
        table: Tensor | None = None,
    ) -> TilePlan: ...
    def quantize_weight(self, w: Tensor) -> Fp8Weight: ...

    # The forward
    def swiglu_matmul(
        self,
        plan: TilePlan,
        x: Rows,
        w13: Sequence[Weight],
        bias: Tensor | None,
        activation: FusedActivation,
        interleaved: bool,
        keep_pre: bool,
        low_rank: LowRank | None = None,
        pre: Tensor | None = None,
    ) -> tuple[Rows, Tensor | None]: ...
    def matmul(
        self,
        plan: TilePlan,
        a: Rows,
        w: Sequence[Weight],
        bias: Tensor | None = None,
        low_rank: LowRank | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...

    # The backward
    def swiglu_backward_matmul(
        self,
        plan: TilePlan,
        grad: Rows,
        w2: Weight,
        pre: Tensor,
        weights: Tensor,
        activation: FusedActivation,
        interleaved: bool,
        low_rank: LowRank | None = None,
        out: Backpropagated | None = None,
        rounded: Fp8Rows | None = None,
    ) -> Backpropagated: ...
    def weight_gradient(
        self, plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor, gather: bool = True
    ) -> None: ...
    def bias_gradient(self, plan: TilePlan, rows: Tensor, weights: Tensor | None, out: Tensor) -> None: ...

    # LoRA
    def shrink(self, plan: TilePlan, rows: Rows, w: Tensor, gather: bool, out: Tensor | None = None) -> Tensor: ...
    def expansion_backward(
        self, plan: TilePlan, grad: Tensor, term: LowRank, weights: Tensor | None, out: LowRank | None = None
    ) -> LowRank: ...

    # A norm after each expert
    def normalize(self, plan: TilePlan, outputs: Tensor, norm: Norm, out: Tensor) -> None: ...
    def normalize_backward(
        self, plan: TilePlan, grad: Tensor, outputs: Tensor, weights: Tensor, norm: Norm, out: ThroughNorm
    ) -> None: ...

    # Decoding with no sort
    def swiglu_matvec(
        self,
        x: Tensor,
        ids: Tensor,
        w13: Sequence[Matrices],
        bias: Tensor | None,
        activation: FusedActivation,
        interleaved: bool,
    ) -> Tensor: ...
    def matvec_sum(
        self, act: Tensor, ids: Tensor, weights: Tensor, w2: Matrices, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...


class CommunicationKernels(Protocol):
    """What the transports need in order to move rows between ranks."""

    # Records for a collective
    def write_records(
        self, ids: Tensor, weights: Tensor, homes: Tensor, header: Tensor, messages: Tensor, streamed: bool = False
    ) -> tuple[Tensor, Tensor]: ...
    def read_records(
        self,
        records: Tensor,
        messages: Tensor,
        header_words: int,
        experts: int,
        rows: int,
        top_k: int,
        places: Tensor | None = None,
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
        self,
        x: Tensor,
        listed: Listed,
        inbox: Inbox,
        sent: Tensor | None,
        sms: int,
        positions: Tensor | None = None,
        sources: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None: ...

    # Streaming through peer memory
    def swap_messages(
        self,
        messages: Tensor,
        records: Tensor | None,
        header_words: int,
        experts: int,
        section_size: int,
        offer: int,
        peers: Peers,
        number: int,
        timeout: float,
        on_host: Tensor,
    ) -> Tensor: ...
    def gather_words(self, words: Tensor, peers: Peers, number: int, timeout: float) -> Tensor: ...
    def send_rows(self, rows: Tensor, departures: Departures, peers: Peers, transfer: Transfer) -> None: ...
    def return_rows(
        self,
        outputs: UnreducedRows,
        grad_weights: Tensor | None,
        grouping: Grouping,
        places: Tensor,
        peers: Peers,
        transfer: Transfer,
        follows_progress: bool,
    ) -> None: ...
    def send_copies(self, copies: Copies, peers: Peers, transfer: Transfer, count: int) -> None: ...
    def await_peers(self, peers: Peers, transfer: Transfer, flag: int, count: int, among: int = EVERY_PEER) -> None: ...

    # Peer memory with fixed places
    def address_to_peers(self, ids: Tensor, weights: Tensor, homes: Tensor, inbox: Inbox, tally: Tensor) -> Tensor: ...
    def spread_to_peers(self, x: Tensor, positions: Tensor, inbox: Inbox, sent: Tensor) -> None: ...
    def sum_to_peers(
        self, rows: Tensor, positions: Tensor, weights: Tensor | None, inbox: Inbox, sent: Tensor
    ) -> None: ...
    def copy_busy_rows(self, rows: Tensor, positions: Tensor) -> Tensor: ...
    def barrier(
        self,
        arrivals: Tensor,
        flags: Inbox,
        headers: Inbox,
        header: Tensor | None,
        complaints: tuple[str, ...] | None,
        timeout: float,
        steps: int,
    ) -> None: ...


class Kernels(RoutingKernels, PermuteKernels, GemmKernels, CommunicationKernels, Protocol):
    """A whole backend."""

    NAME: str

    def __hash__(self) -> int: ...


class DropInKernels(Protocol):
    """The standalone operators. No layer uses them, so they are not part of a backend."""

    def swiglu(self, a: Tensor, out: Tensor, activation: SwiGLU, flex: Flexpoint) -> None: ...
    def swiglu_backward(
        self, a: Tensor, grad: Tensor, activation: SwiGLU, flex: Flexpoint, out_dtype: torch.dtype
    ) -> Tensor: ...
    def permute_indices(
        self, counts: Tensor, max_len: int, alignment: int, min_size: int
    ) -> tuple[Tensor, Tensor, Tensor]: ...
