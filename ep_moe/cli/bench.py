"""Time a layer against the device's measured ceilings, stage by stage."""

import argparse
import copy
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ep_moe import kernels
from ep_moe.cli import plots, ranks
from ep_moe.cli.configs.config_file import load_config
from ep_moe.cli.measuring import bench_report, layers, overlap, recorded_load
from ep_moe.cli.measuring.timing import Clock, Stages
from ep_moe.cli.options import add_rank_arguments, choose_transport, positive
from ep_moe.cli.ranks import Rank
from ep_moe.config import FIXED_KINDS, MoEConfig
from ep_moe.distributed.pending import Pending
from ep_moe.layer.moe import MoE
from ep_moe.transport.exchange import Exchange
from ep_moe.transport.streaming.exchange import StreamedExchange

_STAGE_OF_OPERATION = {
    "route": "top-k",
    "route_backward": "top-k",
    "group_by_key": "sort",
    "plan_tiles": "sort",
    "swiglu_matmul": "up + SwiGLU",
    "swiglu_matvec": "up + SwiGLU",
    "matmul": "down, input gradient",
    "matvec_sum": "down, input gradient",
    "swiglu_backward_matmul": "SwiGLU backward",
    "weight_gradient": "weight gradients",
    "bias_gradient": "weight gradients",
    "spread_rows": "pack",
    "sum_rows": "sum",
    "quantize_rows": "fp8",
    "dequantize_rows": "fp8",
    "quantize_weight": "fp8",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_arguments(parser, tokens=4096)
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=["forward", "train", "both"],
        default="both",
        help="inference, or forward and backward (default: both)",
    )
    parser.add_argument("--repeats", type=positive, default=20, help="timed calls (default: 20)")
    parser.add_argument("--graph", action="store_true", help="replay a CUDA graph, as decoding does")
    parser.add_argument(
        "--load", type=Path, metavar="RECORD", help="also time what borrowing gains under this load, from --record-load"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the stages, as .png, .svg or .pdf")
    add_rank_arguments(parser)


def main(args: argparse.Namespace) -> int:
    plots.require_plot(args.plot)
    config = load_config(args.config)
    loads = recorded_load.read_layers(args.load, config) if args.load else []
    return ranks.run_on_ranks(functools.partial(_bench, config, loads, args), args)


def _bench(config: MoEConfig, loads: list[recorded_load.Layer], args: argparse.Namespace, rank: Rank) -> int:
    on_gpu, alone = rank.device.type == "cuda", rank.group.size() == 1
    if args.graph and not (on_gpu and (alone or _can_be_captured(config, args, rank))):
        raise ValueError("--graph needs a GPU, and at several ranks torchrun and --transport static or peer_memory")
    recorded = recorded_load.median_layer(loads, rank.group.size()) if loads else None
    clock, layer = Clock(rank.device), layers.random_layer(config, rank, args, local=alone)
    modes = ["forward", "train"] if args.mode == "both" else [args.mode]
    # Each mode is as slow as its slowest rank.
    results = {
        mode: max(rank.gather(_measure(layer, mode, clock, args, rank)), key=lambda r: r["ms"]) for mode in modes
    }
    compares = not alone and rank.group.name() != "simulated"  # Simulated ranks take turns, and never overlap.
    for mode in modes if compares else ():
        results[mode] |= _measure_overlap(layer, mode, clock, args, rank)
    if recorded:
        for mode in modes:
            results[mode]["under_load"] = _measure_borrowing(layer, recorded, mode, clock, args, rank)
    if rank.is_first:
        peak_flops, peak_bytes = clock.ceilings(rank.dtype)
        summary = {
            "version": 2 if compares else 1,  # Each version only adds keys.
            "config": args.config,
            "tokens": args.tokens,
            "setting": rank.setting,
            "device": torch.cuda.get_device_name(rank.device) if on_gpu else "CPU",
            "ceiling": {"TFLOP/s": peak_flops, "TB/s": peak_bytes},
            "modes": results,
        }
        link = layers.describe_link(layer)
        if link is not None:
            summary |= {"version": 3, "link": link}
        if recorded:
            summary |= {"version": 4, "load": {"record": str(args.load), "layer": recorded.name}}
        print(json.dumps(summary, indent=2) if args.json else bench_report.text(summary), flush=True)
        if args.plot:
            bench_report.plot(summary, args.plot)
    return 0


def _can_be_captured(config: MoEConfig, args: argparse.Namespace, rank: Rank) -> bool:
    return rank.group.name() == "nccl" and choose_transport(args, config, args.tokens).kind in FIXED_KINDS


def _measure(layer: MoE, mode: str, clock: Clock, args: argparse.Namespace, rank: Rank) -> dict[str, Any]:
    x, grad = torch.randn(2, args.tokens, layer.config.hidden_size, device=rank.device, dtype=rank.dtype).unbind()
    on_gpu, leaves = x.is_cuda, [x.requires_grad_(), *layer.parameters()]

    def step() -> None:
        with torch.set_grad_enabled(mode == "train"):
            out = layer(x)
        if mode == "train":
            torch.autograd.grad(out, leaves, grad)

    layer.router.reset_counters()
    sent_before = 0 if layer.transport is None else layer.transport.traffic.bytes
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated() - clock.own_bytes if on_gpu else None
    sent = 0 if layer.transport is None else layer.transport.traffic.bytes - sent_before
    flops, weight_bytes = _least_work(layer, args.tokens, rank)
    passes = 3 if mode == "train" else 1  # Training reads the weights twice, and writes their gradients.

    ms = clock.median_milliseconds(_captured(step) if args.graph else step, args.repeats)
    return {
        "ms": ms,
        "TFLOP/s": passes * flops / ms / 1e9,
        "TB/s": passes * weight_bytes / ms / 1e9,
        "peak_bytes": peak,
        "wire_bytes": sent,
        "stages_ms": _time_stages(layer, step, clock, args.repeats),
    }


def _measure_overlap(layer: MoE, mode: str, clock: Clock, args: argparse.Namespace, rank: Rank) -> dict[str, Any]:
    x, times = torch.randn(args.tokens, layer.config.hidden_size, device=rank.device, dtype=rank.dtype), {}
    for name, step in overlap.contenders(layer, x, mode == "train", rank).items():
        work = _captured(step) if args.graph and name != overlap.USUAL else step  # The usual recipe syncs.
        times[name] = max(rank.gather(clock.median_milliseconds(work, args.repeats)))
    chosen = next(ms for name, ms in times.items() if name.endswith(overlap.CHOSEN))
    return {"exposed_ms": chosen - times[overlap.ALONE], "routed_ms": times}


def _measure_borrowing(
    layer: MoE, recorded: recorded_load.Layer, mode: str, clock: Clock, args: argparse.Namespace, rank: Rank
) -> dict[str, dict[str, float]]:
    """The contenders take turns, because they differ by less than a machine's speed drifts."""
    contenders = recorded_load.contenders(layer, recorded, args.tokens, mode, rank)
    steps = {name: _captured(step) if args.graph else step for name, (step, _) in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.repeats):
        for name, step in steps.items():
            times[name].append(max(rank.gather(clock.median_milliseconds(step, 1))))
    found = {}
    for name, (_, transport) in contenders.items():
        computed = rank.gather(transport.traffic.computed)
        found[name] = {"ms": statistics.median(times[name]), "busiest_rank": max(computed) / statistics.mean(computed)}
    return found


def _least_work(layer: MoE, tokens: int, rank: Rank) -> tuple[int, int]:
    """The operations of this rank's experts in the forward just counted, and the bytes of those that it used."""
    config, load = layer.config, layer.router.load - layer.router.dropped
    dist.all_reduce(load, group=rank.group)
    mine = load[layer.local_experts]
    per_column = (config.activation.parts + 1) * config.hidden_size
    routed = per_column * config.intermediate_size
    shared = 0 if config.shared_expert is None else per_column * config.shared_expert.intermediate_size
    products, weights = int(mine.sum()) * routed + tokens * shared, int(mine.count_nonzero()) * routed + shared
    return 2 * products, weights * rank.dtype.itemsize


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _time_stages(layer: MoE, step: Callable[[], None], clock: Clock, repeats: int) -> dict[str, float]:
    """Run the same layer on a backend and a transport that time each call, with no overlap and no borrowing."""
    stages = Stages(clock)
    experts = layer.experts
    options = experts.runner.options
    transport = experts.transport
    ops = kernels.select(options.backend, clock.device, experts.w2.dtype)
    timed_ops = ModuleType("timed_ops")
    vars(timed_ops).update(vars(ops))
    for operation, stage in _STAGE_OF_OPERATION.items():
        setattr(timed_ops, operation, stages.timed(stage, getattr(ops, operation)))
    timed_transport = copy.copy(transport)
    if transport is not None:
        transfers = {name: stages.timed(name, _awaited(getattr(transport, name))) for name in ("dispatch", "combine")}
        vars(timed_transport).update(transfers, plan=stages.timed("plan", transport.plan), most_waves=1, waves=1)
        vars(timed_transport).update(borrower=None, handshake=transport.handshake.for_copy(transport.counter))
        if transport.streams:
            vars(timed_transport).update(start_waves=_timed_streams(stages, timed_transport))
    layer.router.backend = timed_ops
    experts.attach(layer.config.num_experts, timed_transport, options._replace(backend=timed_ops))
    times = stages.median_milliseconds(stages.timed("other", step), repeats)
    layer.router.backend = options.backend
    experts.attach(layer.config.num_experts, transport, options)
    return times


def _timed_streams(stages: Stages, transport: Any) -> Callable[..., Exchange]:
    """A `start_waves` whose transfers each run to their end. Those over NCCL are timed already."""
    start_waves = functools.partial(type(transport).start_waves, transport)

    def dispatch(*args: object) -> Exchange:
        exchange = start_waves(*args)
        exchange.arrivals[0].wait()
        return exchange

    def start(*args: object) -> Exchange:
        exchange = stages.timed("dispatch", dispatch)(*args)
        if isinstance(exchange, StreamedExchange):
            vars(exchange).update(start_return=stages.timed("combine", _awaited(exchange.start_return)))
        return exchange

    return start


def _awaited(start: Callable[..., Pending[Any]]) -> Callable[..., Pending[Any]]:
    def start_and_wait(*args: object) -> Pending[Any]:
        (pending := start(*args)).wait()
        return pending

    return start_and_wait
