"""The default transport: exact-size all-to-alls over NCCL or gloo, for one host sync a forward.

A token travels once to each rank that holds any of its experts. Ahead of the rows go records, one for each
assignment and sorted by expert, that name its row and carry its routing weight. The counts of both
ride on the header.
"""

import contextlib

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import first_bad_id
from ep_moe.kernels.types import Grouping, UnreducedRows
from ep_moe.placement.layout import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import FIXED_WORDS, WORDS, Signature
from ep_moe.transport.pending import Pending, start_all_to_all

_ROWS, _RECORDS, _COUNTS = range(FIXED_WORDS, FIXED_WORDS + 3)  # where `write_records` puts them in a message


class _Refused(Exception):
    """Some rank's header has the failure flag."""


class AllToAll(Transport):
    """Expert parallelism over `group`, where rank r holds the r-th contiguous block of experts.

    If the ranks do not divide `num_experts`, the first ones hold one more. `local_experts` is this rank's block,
    and `traffic` counts what it has sent. A `placement` arranges them otherwise. `TransportConfig` explains the rest.
    """

    has_idle_rows = False

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement)

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        slots, device = self.slots, ids.device
        headers = torch.empty(2, slots.world_size, WORDS, dtype=torch.int32, device=device)
        sent, received = headers.unbind()
        # A header has a fixed size. Counts that outgrow it follow in a message of their own.
        fits = (width := _COUNTS + slots.most_on_a_rank) <= WORDS
        messages = sent if fits else sent.new_empty(slots.world_size, width)
        header = handshake.fixed_words(signature, device)
        positions, records = ops.write_records(ids, weights, slots.homes(device), header, messages)
        dist.all_to_all_single(received, sent if fits else sent.copy_(messages[:, :WORDS]), group=self.group)

        words = headers.cpu().numpy()  # the only host sync
        if words[0, 0, 0] or words[1, :, :FIXED_WORDS].tobytes() != words[0, :, :FIXED_WORDS].tobytes():
            _verify(words[1].tolist())
        splits, (send, receive) = words[:, :, _ROWS].astype("int64"), words[:, :, _RECORDS].tolist()
        assignments, (rows_sent, rows) = sum(send), map(sum, splits.tolist())
        self._sent.assignments += assignments
        self._sent.rows += rows_sent

        received = received if fits else start_all_to_all(self.group, messages, overlap=False).wait()
        records = self._start(records[:assignments], send, receive, overlap=False).wait()
        grouping, weights = ops.read_records(records, received, FIXED_WORDS, slots.local_count, rows, ids.shape[1])
        return Plan(grouping, weights, (positions, torch.from_numpy(splits)))

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        positions, (send, receive) = plan.extras[0], plan.extras[1].tolist()
        return self._start(ops.spread_rows(rows, positions, sum(send)), send, receive, overlap=self.chunks > 1)

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        positions, (receive, send) = plan.extras[0], plan.extras[1].tolist()
        return self._start(ops.sum_rows(*terms), send, receive).then(lambda rows: ops.sum_rows(rows, positions))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        rows, records = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
        indices, top_k = ids.new_empty(ids.shape, dtype=torch.int32), ids.shape[1]
        grouping = Grouping.empty(indices, records, rows, top_k, self.slots.local_count)
        splits = torch.empty(2, self.group.size(), dtype=torch.int64, device="cpu")
        return Plan(grouping, weights.new_empty(rows, top_k), (indices, splits))

    def finds_bad_ids(self, device: torch.device) -> bool:
        return True

    def plan_chunks(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> list[Plan]:
        """A bad id is found on the device, so the first header only flags it. A second one carries the error's text."""
        with contextlib.suppress(_Refused):
            return super().plan_chunks(ops, ids, weights, signature)
        handshake.explain(self.group, first_bad_id(ids, self.num_experts), ids.device)

    def agree(self, signature: Signature, device: torch.device) -> None:
        _verify(handshake.exchange(self.group, handshake.header(signature, device)).tolist())

    def refuse(self, error: Exception, device: torch.device) -> None:
        handshake.exchange(self.group, handshake.refusal(error, handshake.usable_device(self.group, device)))
        handshake.explain(self.group, error, device)

    def _start(self, items: Tensor, send: list[int], receive: list[int], overlap: bool = True) -> Pending[Tensor]:
        length, width = items.shape
        self._sent.bytes += (length - send[self.slots.rank]) * width * items.itemsize
        return start_all_to_all(self.group, items, send, receive, overlap)


def _verify(headers: list[list[int]]) -> None:
    if any(failed for failed, *_ in headers):
        raise _Refused
    handshake.verify(headers)
