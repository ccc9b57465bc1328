"""`AllToAll`, with its rows streamed through peer memory wherever a trial shows that this works and is fast."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep_moe.distributed.collective import usable_device
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import SECTIONS
from ep_moe.kernels.types.streams import RECORD_WORDS, START_WORDS
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.transport import header, wave_count
from ep_moe.transport.all_to_all import AllToAll, ExactHandshake, verify_headers
from ep_moe.transport.base import Plan
from ep_moe.transport.exchange import Exchange, OneWave
from ep_moe.transport.header import WORDS, Signature
from ep_moe.transport.streaming.exchange import InlineExchange, OverlappedExchange, StreamedRoutes
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.planning import can_stream, plan_streams, swap_headers
from ep_moe.transport.streaming.trial import LinkChoice, choice_of, choose_link
from ep_moe.transport.traffic import TrafficCounter
from ep_moe.transport.wave_count import Sizes


class _LinkHandshake(ExactHandshake):
    """Once a group has a link, every header goes over it, since a rank with bad input cannot know the others' form."""

    def __init__(self, layout: ExpertLayout, counter: TrafficCounter) -> None:
        super().__init__(layout, counter)
        self.slots = layout.slots
        self.choice: LinkChoice = choice_of(self.group)

    def link_for(self, device: torch.device) -> Link | None:
        link = self.choice.link
        return link if link is not None and link.device.type == device.type else None

    def agree(self, signature: Signature, device: torch.device) -> None:
        link = self.link_for(device)
        if link is None:
            super().agree(signature, device)
        else:
            verify_headers(swap_headers(link, self.slots, header.whole(signature, device)))

    def refuse(self, error: Exception, device: torch.device) -> None:
        link = self.link_for(usable_device(self.group, device))
        if link is None:
            super().refuse(error, device)
        else:
            swap_headers(link, self.slots, header.refusal(error, link.device))
            header.explain(self.group, error, link.device)

    def gather(self, words: Tensor) -> Tensor:
        link = self.link_for(words.device)
        if link is None or words.shape[0] > WORDS:
            return super().gather(words)
        self.counter.on_host.bytes += words.nbytes * (link.ranks - 1)
        return link.gather_words(words)

    def sees_loads(self, signature: Signature, device: torch.device) -> bool:
        return self.link_for(device) is not None and can_stream(signature, self.slots)

    def is_settled(self) -> bool:
        return self.choice.link is not None or (self.choice.is_made and super().is_settled())

    def collectives_started(self) -> tuple[int, ...]:
        link = self.choice.link
        on_link = () if link is None else (link.plans, link.transfers)
        return *super().collectives_started(), *on_link


class StreamedAllToAll(AllToAll):
    """What `"auto"` builds within one machine. The group's first call on a GPU runs the trial, for all layers.

    `dispatch` and `combine` stay NCCL's, and serve the callers that run them one by one.
    """

    extras_type = StreamedRoutes
    handshake_type = _LinkHandshake
    handshake: _LinkHandshake
    link_kind = Link
    streams = True

    def check(self, ids: Tensor, invariant: bool) -> None:
        super().check(ids, invariant)
        link = self.handshake.link_for(ids.device)
        if link is not None and link.device != ids.device:
            raise ValueError(f"this group's buffers are on {link.device}, but x is on {ids.device}")

    def plan(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature, rows: Tensor | None = None
    ) -> Plan[Any]:
        """A caller who will give `rows` to `start_waves` next may give them here too. They can then leave sooner."""
        device = ids.device
        handshake = self.handshake
        is_streamable = can_stream(signature, self.slots)
        if not handshake.choice.is_made and is_streamable and self.link_kind.serves(device):
            handshake.agree(signature, device)  # No rank may start the trial unless all do.
            choose_link(handshake.choice, self.link_kind, self.group, self.slots, signature, device)

        link = handshake.link_for(device)
        plan = None
        if link is not None and is_streamable:
            if rows is not None and _usual_bytes(rows, ids.shape[1], link.ranks) <= link.most_inline_bytes:
                rows = None
            plan = plan_streams(link, self.slots, ids, weights, signature, self.counter.on_host, rows)
        elif link is not None:
            handshake.agree(signature, device)
        if plan is None:
            grouping, arrived_weights, routes = super().plan(ops, ids, weights, signature)
            plan = Plan(grouping, arrived_weights, StreamedRoutes(*routes))
        if signature.output_requires_grad and handshake.order.is_compiled:
            return plan._replace(extras=self._with_every_field(plan.extras))
        return plan

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan[Any]:
        """The trial may come after the tracing. So the last three tensors have a length, which is 0 over NCCL."""
        grouping, arrived_weights, direct = self.empty_direct_plan(ids, weights)
        length = torch.library.get_ctx().new_dynamic_size
        positions = direct.positions
        routes = StreamedRoutes(
            *direct,
            records=positions.new_empty(length(), RECORD_WORDS),
            starts=positions.new_empty(length(), START_WORDS),
            places=positions.new_empty(length(), dtype=torch.int64),
        )
        return Plan(grouping, arrived_weights, routes)

    def count_waves(self, sizes: Sizes, device: torch.device) -> int:
        """Streamed rows need waves only if the tiles cannot wait for their own."""
        link = self.handshake.link_for(device)
        if link is None:
            return super().count_waves(sizes, device)
        if sizes.waits_per_tile:
            return 1
        if self.waves != "auto":
            return self.most_waves
        return wave_count.streamed_count(sizes, self.slots.sections)

    def start_waves(self, ops: Kernels, plan: Plan[Any], rows: Tensor, count: int) -> Exchange:
        link = self.handshake.choice.link
        if link is not None and plan.extras.is_streamed:
            traffic = self.counter.on_host
            # Each rank decides for itself, since both kinds follow one protocol. A token has a row or more.
            most_rows = max(plan.weights.shape[0], rows.shape[0])
            is_short = most_rows * rows.shape[1] * rows.itemsize <= link.most_inline_bytes
            if count == 1 and is_short and link.head_start is not plan.extras.starts:
                return InlineExchange(link, plan, rows, self.slots, traffic)
            return OverlappedExchange(link, plan, rows, self.slots, traffic, count, overlaps_gemms=self.waves != 1)
        if count > 1:
            return super().start_waves(ops, plan, rows, count)
        arrival = self.dispatch(ops, plan, rows, keep=True)
        return OneWave(plan.grouping, plan.weights, arrival, functools.partial(self.combine, ops, plan))

    def _with_every_field(self, routes: StreamedRoutes) -> StreamedRoutes:
        """The tensors that `empty_plan` has promised."""
        positions = routes.positions
        if not routes.is_streamed:
            return routes._replace(
                records=positions.new_empty(0, RECORD_WORDS),
                starts=positions.new_empty(0, START_WORDS),
                places=positions.new_empty(0, dtype=torch.int64),
            )
        if self.most_waves == 1:
            return routes
        return routes._replace(
            sections=positions.new_zeros(2, *positions.shape),
            section_counts=routes.splits.new_zeros(*routes.splits.shape, 2 * SECTIONS, dtype=torch.int32),
            waves=routes.splits.new_ones((), dtype=torch.int32) if routes.waves is None else routes.waves,
        )


def _usual_bytes(tokens: Tensor, top_k: int, ranks: int) -> float:
    """What a rank sends of its `tokens` under even routing."""
    return tokens.nbytes * ranks * wave_count.chance_of_a_row(top_k, ranks)
