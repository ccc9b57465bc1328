"""What the transports with no host sync cost one rank of eight, the wire left out.

All eight ranks' buffers lie on one GPU. The ranks run once, in turns, which fills the buffers. Then rank 0 runs alone
and is timed: its writes go to the others' buffers, and its barriers find that they have arrived already.
"""

import itertools
import weakref

import torch
import torch.distributed as dist
from measure import graphed, median_ms

from ep_moe import (
    PeerMemory,
    Placement,
    StaticAllToAll,
    expert_parallel,
    fused_experts,
    plan_placement,
    reference,
    simulate,
)
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.chunk import plan_chunks
from ep_moe.pipeline.form import Call
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport import Pending, Plan, Signature, UnreducedRows, header
from ep_moe.transport.workspace import Workspace

RANKS, BF16 = 8, dict(device="cuda", dtype=torch.bfloat16)


class OneProcess(Workspace):
    alone, buffers = False, weakref.WeakValueDictionary()
    unsupported_reason = staticmethod(lambda group: None)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        self.buffers[id(mine)] = (mine := torch.zeros(rows, width, dtype=dtype, device=self.device))
        return tuple(self.buffers[key] for key in self.gather(id(mine)))

    def barrier(
        self, timeout: float, header: torch.Tensor | None = None, *complaints: tuple, **steps: int
    ) -> torch.Tensor:
        if self.alone:
            return super().barrier(timeout, header, *complaints, **steps)
        torch.cuda.synchronize()
        self.gather(None)
        if header is not None:
            self._headers.rows[:, : len(header)] = header
        return self._headers.rows

    def go_on_alone(self) -> None:
        self.alone = True
        self._flags.rows.fill_(2**60)


class Peers(PeerMemory):
    """Keeps a call, so that the transfers can be repeated without the experts."""

    workspace_kind = OneProcess

    def remember(self, call: Call) -> None:
        self.call = call
        self.ops = call.form.ops
        self.space = self._workspace(call.x.device)

    def plan_again(self) -> list[Plan]:
        return [chunk.plan for chunk in plan_chunks(self.call, layer=0)]


class StaticWithoutWire(StaticAllToAll):
    """Each all-to-all returns at once, with what `PeerMemory` received: the two lay rows out alike."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers.num_experts, peers.group, peers.max_tokens, waves=1)
        self.space = peers.space
        records, dispatched, combined = (box.rows for box in list(self.space._inboxes.values())[2:])
        records = records.view(2, RANKS, self.share, -1).transpose(0, 1).contiguous()
        self.arrivals = itertools.cycle([records, dispatched, combined])
        self.handshake.syncs_anyway = lambda device: False

    def agree(self, signature: Signature, device: torch.device) -> None:
        self.space.ops.assert_agreement(header.whole(signature, device), self.space._headers.rows, header.COMPLAINTS)

    def start_transfer(self, items: torch.Tensor) -> Pending[torch.Tensor]:
        arrived = next(self.arrivals)
        return Pending(lambda: arrived)


def routing(tokens: int, experts: int, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    top, ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
    return ids, top.softmax(-1)


def eight_ranks(
    tokens: int, hidden: int, inter: int, experts: int, top_k: int, placement: Placement | None = None
) -> tuple[list[Peers], tuple]:
    """The transports, and rank 0's arguments with all the experts."""
    w13 = torch.randn(experts, 2 * inter, hidden, **BF16) * hidden**-0.5
    w2 = torch.randn(experts, hidden, inter, **BF16) * inter**-0.5
    inputs = [(torch.randn(tokens, hidden, **BF16), *routing(tokens, experts, top_k)) for _ in range(RANKS)]

    def on_rank(group: dist.ProcessGroup) -> Peers:
        transport, (x, ids, weights) = Peers(experts, group, tokens, placement=placement, waves=1), inputs[group.rank()]
        mine = transport.local_experts
        runner = ExpertRunner(ExpertOptions(), transport)
        runner(x, ids, weights, w13[mine], w2[mine])
        transport.remember(runner.admit(x, ids, weights, w13[mine], w2[mine], None, None))
        return transport

    transports = simulate(on_rank, RANKS)
    transports[0].space.go_on_alone()
    torch.cuda.empty_cache()
    return transports, (inputs[0][0], w13, w2, *inputs[0][1:])


def whole_forward() -> None:
    (peers, *_others), (x, w13, w2, ids, weights) = eight_ranks(16384, 2048, 768, 128, 8)
    mine, static, local_routing = (x, w13[:16], w2[:16]), StaticWithoutWire(peers), routing(16384, 16, 8)
    runs = {
        "fused_experts on 128 experts": lambda: fused_experts(x, w13, w2, ids, weights),
        "fused_experts on the rank's 16": lambda: fused_experts(*mine, *local_routing),
        "PeerMemory": lambda: expert_parallel(*mine, ids, weights, peers),
        "StaticAllToAll": lambda: expert_parallel(*mine, ids, weights, static),
    }
    want, *_, by_peers, by_static = (run() for run in runs.values())
    assert max(reference.relative_error(got, want) for got in (by_peers, by_static)) < 5e-3
    rounds = [{name: median_ms(run) for name, run in runs.items()} for _ in range(5)]
    times = {name: sorted(found[name] for found in rounds)[2] for name in runs}
    for name, ms in times.items():
        print(f"qwen3-30b, 16,384 tokens: {name}: {ms:.3f} ms, {ms / min(times.values()):.3f} x the fastest")

    (plan,), ops, counters = peers.plan_again(), peers.ops, peers.counter.byte_counters(x.device)
    positions, inbox = plan.extras.positions, peers.space.inbox("combine", peers.share, 2048, x.dtype)
    terms = UnreducedRows(inbox.rows.clone().repeat(2, 1), plan.grouping.positions, plan.weights)
    sent, assigned = int((positions >= 0).sum()), int(plan.grouping.offsets[-1])
    received, copy = int((terms.positions >= 0).any(1).sum()), torch.empty_like(inbox.rows)
    copy_rate = 2 * len(copy) / median_ms(lambda: copy.copy_(inbox.rows))
    for name, moved, kernel in [
        ("pack", len(x) + sent, lambda: ops.spread_rows(x, positions, peers.room)),
        ("pack, to peers", len(x) + sent, lambda: ops.spread_to_peers(x, positions, inbox, counters)),
        ("weighted sum", assigned + received, lambda: ops.sum_rows(*terms, skip_idle=True)),
        ("weighted sum, to peers", assigned + received, lambda: ops.sum_to_peers(*terms, inbox, counters)),
        ("sum for each token", sent + len(x), lambda: ops.sum_rows(inbox.rows, positions)),
    ]:
        ms = median_ms(kernel)
        print(f"{name}: {1e3 * ms:.0f} us, {moved / ms / copy_rate:.0%} of a copy's bandwidth")


def decoding() -> None:
    (peers, *_others), (x, *_) = eight_ranks(128, 7168, 128, 256, 8)
    outputs = torch.randn(peers.room * 8, 7168, **BF16)

    def round_trip() -> torch.Tensor:
        (plan,) = peers.plan_again()
        peers.dispatch(peers.ops, plan, x, keep=False).wait()
        return peers.combine(peers.ops, plan, UnreducedRows(outputs, plan.grouping.positions, plan.weights)).wait()

    print(f"H=7168, 128 tokens: plan, dispatch and combine: {1e3 * median_ms(graphed(round_trip)):.1f} us")


def splitting() -> None:
    """The plan alone, which is all that replicas change in a forward."""
    placement = plan_placement(torch.randn(256).exp(), RANKS, spare_slots=RANKS)
    for tokens in (128, 16384):
        times = []
        for chosen in (None, placement):
            (peers, *_others), _ = eight_ranks(tokens, 128, 128, 256, 8, chosen)
            times.append(1e3 * median_ms(graphed(peers.plan_again)))
        print(f"256 experts, {tokens} tokens: 8 replicas add {times[1] - times[0]:.1f} us to a plan of {times[0]:.1f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    decoding()
    splitting()
    whole_forward()
