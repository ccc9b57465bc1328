"""The layer's time over that of its experts alone, for one rank of eight, on one GPU with a model of the link.

scaled     The peers' inboxes are pinned host memory, so rows really leave over PCIe. The rank gets as many SMs as give
           an H100's ratio of arithmetic to NVLink, and the one that moves rows is among them.
full-size  The peers' inboxes are on the GPU, and the 8 SMs that move rows are held to the rate of NVLink.

By symmetry, the end of this rank's send stands for the arrival of the others'. Planning is timed.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from measure import Inputs, Mirror, Shape, graphed, median_ms, random_inputs, wall_ms
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from ep_moe import AllToAll, PeerMemory, expert_parallel, fused_experts
from ep_moe.kernels import triton_ops
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.communication.listed import send_listed
from ep_moe.kernels.types import Grouping, Inbox, Listed
from ep_moe.transport import Transport
from ep_moe.transport.wave_count import Sizes
from ep_moe.transport.workspace import Workspace

RANKS, H100_SMS, NVLINK, FASTEST_LINK = 8, 132, 370, 385  # GB/s
MODELS = {
    "qwen3-30b": Shape(8192, 2048, 768, 128, 8),
    "qwen3-235b": Shape(8192, 4096, 1536, 128, 8),
    "deepseek-v3": Shape(4096, 7168, 2048, 256, 8),
    "granite": Shape(8192, 1024, 512, 32, 8),
}
DEVICE = torch.device("cuda", 0)
Step = Callable[[], object]


class Transfer(NamedTuple):
    """As NCCL's `Work` does, its `wait` keeps the rows that it still reads alive."""

    done: torch.cuda.Event
    items: Tensor

    def wait(self) -> None:
        self.done.wait()


class Link:
    """Building one gives the GEMMs its number of SMs."""

    def __init__(self, name: str, fastest: float = FASTEST_LINK) -> None:
        self.fastest = fastest
        self.name, self.is_scaled, self.stream = name, name == "scaled", torch.cuda.Stream(priority=-1)
        self.sms, self.count = 1 if self.is_scaled else 8, torch.arange(2**20, dtype=torch.int32, device=DEVICE)
        self.rounds = 3 if self.is_scaled else 21  # at full size, the power limit makes times wander
        rows = torch.randn(2**15, 2048, device=DEVICE).bfloat16()
        self.far, self.began = self.allocate(2**29), torch.zeros(1, dtype=torch.int64, device=DEVICE)
        self.sent = torch.zeros_like(self.began)
        triton_ops.send_listed = send_listed if self.is_scaled else self.send_paced
        self.rate = rows.nbytes / median_ms(lambda: self.copy(rows, self.far)) / 1e6
        assert self.rate <= fastest, f"the link moves {self.rate:.0f} GB/s, which would flatter the layer"
        self.all_sms = round(H100_SMS * self.rate / NVLINK) if self.is_scaled else H100_SMS
        runtime.hardware = lambda device: runtime.Hardware(self.all_sms, (9, 0))

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, **dict(pin_memory=True) if self.is_scaled else dict(device=DEVICE))

    def send_paced(
        self, rows: Tensor, listed: Listed, inbox: Inbox, sent: Tensor | None, sms: int, *rest: Tensor
    ) -> None:
        """Eight SMs can store faster than NVLink carries, so a transfer lasts at least as long as it would there."""
        if sms != self.sms:  # the rank's own rows
            return send_listed(rows, listed, inbox, sent, sms, *rest)
        runtime.launch(_note_time, DEVICE, (1,), self.began, num_warps=1)
        send_listed(rows, listed, inbox, sent, sms, *rest)
        nanoseconds_a_row = rows.shape[1] * rows.itemsize / self.fastest
        args = self.began, listed.grouping.offsets, listed.first, listed.end, nanoseconds_a_row
        runtime.launch(_wait_for_the_wire, DEVICE, (1,), *args, num_warps=1)

    def copy(self, rows: Tensor, target: Tensor) -> None:
        listed = Listed(Grouping(self.count, self.count[:, None], self.count), 0, len(rows))
        inbox = Inbox(target, (target,), _address(target.data_ptr()), 2**20, 0)
        triton_ops.send_listed(rows, listed, inbox, self.sent, self.sms)

    def all_to_all(
        self, received: Tensor, items: Tensor, _: object = None, send: list[int] | None = None, *,
        async_op: bool = False, **__: object,
    ) -> object:  # fmt: skip
        """In place of NCCL. Each peer sends this rank what it gets from it; the rank's own rows need no link."""
        stream, own = self.stream if async_op else torch.cuda.current_stream(), send[0] if send else 0
        if async_op:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if items.nbytes < 512 * len(items) or not send:  # headers and records
                received.copy_(items)
            elif self.is_scaled:
                received.copy_(items)
                self.copy(items[own:], self.far)
            else:
                received[:own].copy_(items[:own])
                self.copy(items[own:], received[own:])
        return Transfer(stream.record_event(), items) if async_op else None


@triton.jit
def _note_time(began):
    runtime.follow_previous_kernel()
    tl.store(began, globaltimer())


@triton.jit(do_not_specialize=["first", "end"])
def _wait_for_the_wire(began, offsets, first, end, NANOSECONDS_A_ROW: tl.constexpr):
    runtime.follow_previous_kernel()
    due = tl.load(began) + ((tl.load(offsets + end) - tl.load(offsets + first)) * NANOSECONDS_A_ROW).to(tl.int64)
    while globaltimer() < due:
        pass


@functools.cache
def _address(pointer: int) -> Tensor:
    return torch.tensor([pointer], device=DEVICE)


class Mirrored(Workspace):
    """What this rank writes to a peer arrives here as that peer's, until `connect` sends it over a link instead."""

    def open_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    def reserve(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        mine = torch.zeros(rows, width, dtype=dtype, device=self.device)
        share = rows // RANKS // (2 if purpose == "records" else 1)
        return tuple(mine[rank * share :] for rank in range(RANKS))

    def gather(self, value: object) -> list[object]:
        return [value] * RANKS

    def _read_probes(self) -> None:
        """A mirror shows this rank only its own."""

    def connect(self, link: Link, records: Tensor) -> None:
        """The peers' `records` stay in the inbox from now on, with random rows."""
        for (purpose, *_), inbox in self._inboxes.items():
            if purpose not in ("flags", "headers"):
                assert inbox.rows.nbytes <= link.far.nbytes
                inbox.addresses[1:] += link.far.data_ptr() - inbox.rows.data_ptr()
                inbox.rows.copy_(records.view_as(inbox.rows)) if purpose == "records" else inbox.rows.normal_()


class MirroredPeers(PeerMemory):
    workspace_kind = Mirrored


class OverTheLink(AllToAll):
    spare_sms = PeerMemory.spare_sms


def routings(shape: Shape, trace: str | None) -> Tensor:
    """Every rank's ids. A trace gives its layer of median skew, with that layer's busiest rank as rank 0."""
    if trace is None:
        return torch.randn(RANKS, shape.tokens, shape.experts, device=DEVICE).topk(shape.top_k).indices
    layers, local = numpy.concatenate(list(numpy.load(trace).values()), axis=1), shape.experts // RANKS
    loads = numpy.stack([numpy.bincount(ids.ravel() // local, minlength=RANKS) for ids in layers])
    layer = loads.max(1).argsort()[len(layers) // 2]
    print(f"layer {layer}: the busiest rank has {loads[layer].max() / loads[layer].mean():.2f} times the mean load")
    ids = (torch.from_numpy(layers[layer]).to(DEVICE).long() - local * int(loads[layer].argmax())) % shape.experts
    return ids[torch.randint(len(ids), (RANKS, shape.tokens))]


def step(layer: Callable[..., Tensor], inputs: Inputs, train: bool) -> Step:
    leaves, grad = [tensor for tensor in inputs if tensor.requires_grad], inputs.x.detach().flip(0)
    if train:
        return lambda: (out := layer(*inputs), *torch.autograd.grad(out, leaves, grad))
    return torch.no_grad()(lambda: (layer(*inputs),))


def require_right(transport: Transport, inputs: Inputs) -> None:
    """Against a mirror, a rank ends up running all of its own tokens on its own experts."""
    got = step(functools.partial(expert_parallel, transport=transport), inputs, train=True)()
    want = step(fused_experts, inputs._replace(ids=inputs.ids % len(inputs.w2)), train=True)()
    assert all((a - b).float().norm() < 0.01 * b.float().norm() for a, b in zip(got, want, strict=True))


def ratio(layer: Step, alone: Step, captured: bool, rounds: int) -> str:
    time = functools.partial(median_ms, budget_ms=60) if captured else functools.partial(wall_ms, calls=3, rounds=1)
    runs = (graphed(layer), graphed(alone)) if captured else (layer, alone)
    ours, theirs = map(statistics.median, zip(*[[time(run) for run in runs] for _ in range(rounds)], strict=True))
    return f"{ours / theirs:.2f} ({ours:.2f} / {theirs:.2f} ms)"


def measure(name: str, link: Link, kind: str, counts: list[int | str], trace: str | None) -> None:
    shape, group, captured = MODELS[name], Mirror(0, RANKS), kind == "peer_memory"
    local = shape.experts // RANKS
    inputs, _ = random_inputs(shape._replace(experts=local, top_k=1))
    ids = routings(shape, trace)
    inputs = inputs._replace(ids=ids[0], weights=torch.rand(ids[0].shape, device=DEVICE, requires_grad=True))
    # The same assignments, on as few tokens as can hold them.
    mine = ids[ids < local] if captured else ids[0].flatten() % local
    same_work = torch.nn.functional.pad(mine, (0, -len(mine) % shape.top_k), value=-1).view(-1, shape.top_k)
    alone = random_inputs(shape._replace(tokens=len(same_work), experts=local, top_k=1))[0]
    alone = alone._replace(ids=same_work, weights=torch.rand(same_work.shape, device=DEVICE, requires_grad=True))

    build = functools.partial(MirroredPeers, max_tokens=shape.tokens) if captured else OverTheLink
    transports = [build(shape.experts, group, waves=count) for count in counts]
    for transport in transports:
        require_right(transport, inputs)
    if captured:
        bits = torch.rand(ids.shape, device=DEVICE).view(torch.int32)
        transports[0]._workspace(DEVICE).connect(link, torch.stack([bits, ids.masked_fill(ids >= local, -1).int()]))
    for transport in transports:
        waves = transport.count_waves(Sizes(shape.tokens, shape.top_k, *inputs.w2.shape[1:], 2, False), DEVICE)
        if waves == 1 and captured and not link.is_scaled:
            continue  # one wave sends with all SMs, which this link would not slow down
        layer = functools.partial(expert_parallel, transport=transport)
        found = [
            ratio(step(layer, inputs, train), step(fused_experts, alone, train), captured, link.rounds)
            for train in (0, 1)
        ]
        label = f"{name}, {kind}, {link.name}, waves={transport.waves} ({waves})"
        print(f"{label}: forward {found[0]}, forward and backward {found[1]}", flush=True)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--links", nargs="+", choices=["scaled", "full-size"], default=["scaled", "full-size"])
    parser.add_argument("--transports", nargs="+", choices=["peer_memory", "all_to_all"], default=["peer_memory"])
    parser.add_argument(
        "--waves", nargs="+", type=lambda text: text if text == "auto" else int(text), default=[1, "auto"]
    )
    parser.add_argument("--trace", help="an .npz of the model's expert ids, as arrays [layers, tokens, K]")
    args = parser.parse_args()
    for link in map(Link, args.links):
        print(f"{link.name}: the link moves {link.rate:.0f} GB/s with {link.sms} of {link.all_sms} SMs")
        with mock.patch.object(dist, "all_to_all_single", link.all_to_all):
            for name in args.models:
                for kind in args.transports:
                    measure(name, link, kind, args.waves, args.trace)


if __name__ == "__main__":
    main()
