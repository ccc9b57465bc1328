"""The transports on real NCCL and symmetric memory, with all ranks on one GPU if need be.

usage: torchrun ... gpu_transports.py auto|all_to_all|two_level|static|peer_memory CHECK...
"""

import dataclasses
import faulthandler
import functools
import gc
import os
import random
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ep_moe import (
    MoE,
    MoEConfig,
    Placement,
    SharedExpertConfig,
    TransportConfig,
    expert_parallel,
    plan_placement,
    training,
)
from ep_moe.distributed import collective
from ep_moe.kernels.types import Norm
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.testing.conformance import MOST_TOKENS, check_transport
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.trial import choice_of

RANK, KIND = int(os.environ["RANK"]), sys.argv[1]
BF16 = dict(device="cuda", dtype=torch.bfloat16)
CONFIG = MoEConfig(512, 256, 8, 3, shared_expert=SharedExpertConfig(64), transport=TransportConfig(KIND, 200))


def build(placement=None, **options):
    torch.manual_seed(0)
    transport = dataclasses.replace(CONFIG.transport, **options)
    layer = MoE(CONFIG, dist.group.WORLD, transport=transport, placement=placement, **BF16)
    torch.manual_seed(1 + RANK)
    return layer


def step(layers, x):
    x = out = x.detach().requires_grad_()
    for layer in layers:
        out = out + layer(out)
    return out.detach(), *torch.autograd.grad(
        out, [x, *(p for layer in layers for p in layer.parameters() if p.requires_grad)], x
    )


def conformance():
    for backend, options in (("triton", {}), ("torch", {}), ("triton", dict(chunks=2, fp8=True, waves=3))):
        check_transport(TransportConfig(KIND, MOST_TOKENS, **options), dist.group.WORLD, backend=backend, **BF16)


def waves():
    """Enough rows for the Hopper kernels, and the same bits for any count."""
    x, bound = torch.randn(1000 - 300 * RANK, 512, **BF16), dict(max_tokens=1000, max_imbalance=1.9)
    for options in (dict(max_tokens=1000), dict(fp8=True, chunks=2, **bound)):
        want, *others = (step([build(waves=count, **options)] * 2, x) for count in (1, 2, 4))
        assert all(torch.equal(a, b) for got in others for a, b in zip(got, want, strict=True))


def nccls_bits(form="plain"):
    """The trial chooses peer memory, and then short and long calls give what they give over NCCL."""
    options = dict(plain={}, lora={}, fp8=dict(precision="fp8"), invariant=dict(invariant=True))[form]
    config = dataclasses.replace(CONFIG, **options)
    layers = []
    for kind in (KIND, "all_to_all"):
        torch.manual_seed(0)
        layers.append(
            MoE(
                config, dist.group.WORLD, transport=TransportConfig(kind, waves=3 if form == "lora" else "auto"), **BF16
            )
        )
        if form == "lora":
            layers[-1].add_lora(16)
            for parameter in layers[-1].experts.parameters():
                torch.nn.init.normal_(parameter, std=0.05)
    torch.manual_seed(1 + RANK)
    # The last call outgrows the trial's buffers.
    for tokens in [3000 - 300 * RANK] if form != "plain" else [3 * RANK, 3000 - 300 * RANK, 0 if RANK else 70000]:
        x = torch.randn(tokens, 512, **BF16)
        got, want = (step([layer] * 2, x) for layer in layers)
        assert all(map(torch.equal, got, want)), tokens
    choice = choice_of(dist.group.WORLD)
    assert choice.link is not None, choice
    rates = collective.gather_objects(layers[1].transport.handshake.speed.bytes_per_second, None, x.device)
    assert min(rates) == max(rates) > 0
    if RANK == 0:
        print(choice, choice.seconds_by_sms, flush=True)


def norm_after_each_expert():
    """The streamed combine follows the norm's kernel, and gives NCCL's bits."""
    experts = CONFIG.num_experts // dist.get_world_size()
    shapes = (3000 - 300 * RANK, 512), (experts, 512, 512), (experts, 512, 256), (experts, 512)
    x, w13, w2, scale = leaves = [(torch.randn(shape, **BF16) / 4).requires_grad_() for shape in shapes]
    weights, ids = torch.rand(len(x), CONFIG.num_experts, device="cuda").topk(3)
    norm = Norm(None, scale, torch.full((experts,), 1e-6, device="cuda"))
    results = []
    for kind in (KIND, "all_to_all"):
        transport = MoE(CONFIG, dist.group.WORLD, transport=TransportConfig(kind), **BF16).transport
        out = ExpertRunner(ExpertOptions(), transport)(x, ids, weights, w13, w2, norm=norm)
        results.append((out.detach(), *torch.autograd.grad(out, leaves, x.detach())))
    assert all(map(torch.equal, *results))
    assert choice_of(dist.group.WORLD).link.transfers


def quick_trial():
    """Once its kernels are compiled, the trial takes under two seconds."""
    x = torch.randn(10, 512, **BF16)
    build()(x)
    group = dist.new_group()
    dist.barrier(group)
    layer = MoE(CONFIG, group, **BF16)
    began = time.perf_counter()
    layer(x)
    seconds = time.perf_counter() - began
    print(f"the first call took {seconds:.2f} s\n", end="")
    assert choice_of(group).link is not None
    assert seconds < 2


def bad_input():
    layer = build()
    x = torch.randn(10, 512, **BF16)
    want = step([layer], x)
    with pytest.raises(ValueError, match="rank 1: x must be"):
        layer(x[:, :5] if RANK == 1 else x)
    assert all(map(torch.equal, step([layer], x), want))


def two_streams():
    """Calls that alternate between streams share the link's buffers."""
    layer = build()
    inputs = [torch.randn(2000, 512, **BF16) for _ in range(4)]
    want = [step([layer], x) for x in inputs]
    torch.cuda.synchronize()
    got = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            got.append(step([layer], x))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def one_sync():
    """In a forward and backward, whatever the count of waves."""
    for layers in ([build(waves=1)], [build(waves=4, fp8=True)]):
        x = torch.randn(200, 512, **BF16)
        for _ in range(4):  # a layer's first calls are audited, which syncs
            step(layers, x)
        syncs = syncs_of(functools.partial(step, layers, x[: 150 - 9 * RANK]))
        assert len(syncs) == 1, syncs


def syncs_of(work):
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    torch.cuda.set_sync_debug_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]


def public_calls():
    """The calls that a release of torch gets where the private ones have not run give the same bits."""
    x = torch.randn(150 - 9 * RANK, 512, **BF16)
    for layers in ([build(waves=1)], [build(waves=4, fp8=True)]):
        want = step(layers, x)
        with mock.patch.object(collective, "_CALLS_NCCL_DIRECTLY", False):
            assert all(map(torch.equal, step(layers, x), want))
    if KIND == "static":
        with mock.patch.object(collective, "_CALLS_NCCL_DIRECTLY", False):
            no_sync()
            graph()


def two_backends():
    """A group with gloo and NCCL takes tokens on either device, and tells all ranks of one's bad input on each."""
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for device in ("cpu", "cuda"):
        layers = []
        for its_group in (group, None):
            torch.manual_seed(0)
            layers.append(MoE(CONFIG, its_group, device=device))
        x = torch.randn(10 + RANK, 512, device=device)
        with pytest.raises(ValueError, match="rank 1: x must be"):
            layers[0](x[:, :5] if RANK == 1 else x)
        torch.testing.assert_close(layers[0](x), layers[1](x))


def growing_buffers():
    """A graph stays right while calls of other forms share its buffers, and then outgrow them."""
    first, x = build(), torch.randn(200 - RANK, 512, **BF16)
    step([first], x)
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        captured = step([first], x)
    for room in (300, 5000, 300):
        y = torch.randn(room - RANK, 512, **BF16)
        got, want = (step([build(kind=kind, max_tokens=room)], y) for kind in (KIND, "all_to_all"))
        assert all((a - b).norm() <= 2e-2 * b.norm() for a, b in zip(got, want, strict=True))
        x.normal_()
        recording.replay()
        assert all(map(torch.equal, captured, step([first], x)))


def two_nodes():
    """The default sends each token across at most once."""
    layer = build(kind="auto")
    layer(torch.randn(200, 512, **BF16))
    assert 150 < layer.transport.traffic.cross_node_rows <= 200


def invariance():
    """Each rank's tokens get the bits that one device gives them within a larger batch."""
    config, x = dataclasses.replace(CONFIG, invariant=True), torch.randn(3000, 512, **BF16)
    layers = []
    for group in (None, dist.group.WORLD):
        torch.manual_seed(0)
        layers.append(MoE(config, group, transport=TransportConfig(KIND, 600, waves=2), **BF16))
    want = step(layers[:1], x)
    for tokens in (1, 600 - 100 * RANK):
        got = step(layers[1:], x[:tokens])
        assert torch.equal(got[0], want[0][:tokens])
        assert (got[1] - want[1][:tokens]).norm() <= 2e-2 * got[1].norm()


def no_sync():
    for layers in ([build()], [build(chunks=2, fp8=True, waves=4, max_imbalance=1.9)]):
        x = torch.randn(200, 512, **BF16)
        step(layers, x)
        torch.cuda.set_sync_debug_mode("error")
        results = step(layers, x[: 150 - 9 * RANK])
        torch.cuda.set_sync_debug_mode("default")
        assert all(t.isfinite().all() for t in results)


def graph():
    for layers in ([build(), build(waves=4)], [build(chunks=2, fp8=True, waves=2)]):
        x = torch.randn(200 - RANK, 512, **BF16)
        step(layers, x)
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            captured = step(layers, x)
        for lopsided in (False, True):
            x.normal_()
            if lopsided:  # with equal logits, every token goes to the first experts
                layers[0].router.weight.data.zero_()
            recording.replay()
            assert all(map(torch.equal, captured, step(layers, x)))


def rebalanced_graph():
    """With replicas there is no sync either, and a graph captured before the experts move is right after it."""
    layer, x = build(functools.partial(Placement.contiguous, spare_slots=3)), torch.randn(200 - RANK, 512, **BF16)
    want = step([build()], x)[:2]
    step([layer], x)
    torch.cuda.set_sync_debug_mode("error")
    step([layer], x)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        captured = step([layer], x)
    for shift in (0, 3):
        placement = plan_placement(torch.arange(8).roll(shift) ** 2, dist.get_world_size(), 3)
        assert training.rebalance(layer, {"experts": placement})
        recording.replay()
        assert all(map(torch.equal, captured, step([layer], x)))
        assert all((got - exact).norm() <= 2e-2 * exact.norm() for got, exact in zip(captured, want, strict=False))


def rebalanced_training():
    """Six clipped Adam steps in fp32 end with the weights of one process that has all experts."""
    sys.path.append(str(Path(__file__).parent.parent))
    import hosts

    def train(model, share, after_step=lambda number, optimizer: None):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, eps=1e-5)
        for number in range(6):
            hosts.loss(model, share((hosts.TOKENS * (number + 1) % 64).cuda())).backward()
            training.clip_grad_norm_(model, hosts.CLIP)
            optimizer.step()
            optimizer.zero_grad()
            after_step(number, optimizer)

    def move(number, optimizer):
        if number % 2:
            placement = plan_placement(torch.arange(8).roll(3 * number) ** 2, ranks, 3)
            assert training.rebalance(model, dict.fromkeys(training.state.named_shards(model), placement), optimizer)

    ranks, plain = dist.get_world_size(), hosts.build("own").cuda()
    train(plain, lambda tokens: tokens)
    mesh = hosts.make_mesh(dist.group.WORLD, ranks, "cuda")
    options = dict(transport=CONFIG.transport, placement=functools.partial(Placement.contiguous, spare_slots=3))
    model = hosts.wrap(hosts.build("own", mesh.get_group("ep"), **options).cuda(), "ddp", mesh)
    train(model, lambda tokens: tokens.chunk(ranks)[RANK], move)
    error = hosts.largest_error(model, training.state.named_tensors(plain))
    print(f"the weights differ by {error:.1e}\n", end="")
    assert error < 1e-5


def borrowing(form="plain"):
    """Loans even out a lopsided load, repeat their bits, and add no sync. With a `max_tokens`, a graph holds them."""
    config = dataclasses.replace(CONFIG, **dict(precision="fp8") if form == "fp8" else {})
    layers = []
    for borrow in (True, False):
        torch.manual_seed(0)
        layer = MoE(config, dist.group.WORLD, transport=TransportConfig(KIND, 3000, borrow=borrow), **BF16)
        layer.router.weight.data[:2] += 0.01
        if form == "lora":
            layer.add_lora(16)
            for parameter in layer.experts.parameters():
                torch.nn.init.normal_(parameter, std=0.05)
        layers.append(layer)
    torch.manual_seed(1 + RANK)
    x = torch.randn(3000 - 300 * RANK, 512, **BF16) + 0.3
    got, want = (step([layer], x) for layer in layers)
    assert all((a - b).norm() <= (0.1 if form == "fp8" else 2e-2) * b.norm() for a, b in zip(got, want, strict=True))
    evened, uneven = (collective.gather_objects(layer.transport.traffic.computed, None, x.device) for layer in layers)
    assert max(evened) < 1.03 * sum(evened) / len(evened) < max(uneven) / 1.2

    is_static = KIND in ("static", "peer_memory")
    for _ in range(4):  # A layer's first calls are audited, which syncs.
        assert all(map(torch.equal, step(layers[:1], x), got))
    assert len(syncs_of(lambda: step(layers[:1], x))) == (0 if is_static else 1)
    if is_static:
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            captured = step(layers[:1], x)
        for mean in (-0.3, 0):
            x.normal_(mean)
            recording.replay()
            assert all(map(torch.equal, captured, step(layers[:1], x)))


def compiled():
    layer, x = build(waves=2), torch.randn(200, 512, **BF16)
    forward = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (100, 190 - RANK):
        for got, want in zip(step([forward], x[:tokens]), step([layer], x[:tokens]), strict=True):
            assert (got - want).norm() <= 2e-2 * want.norm()


def graph_trees():
    layer = build()
    forward = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(200, 512, **BF16)
        results = [t.clone() for t in step([forward], x)]
    for got, want in zip(results, step([layer], x), strict=True):
        assert (got - want).norm() <= 2e-2 * want.norm()


def overlap():
    """On the GPU's own timeline, the shared expert's first product starts before the last transfer ends."""
    layer, x = build(), torch.randn(200, 512, **BF16)
    with torch.no_grad():
        layer(x)
        layer.transport.combine = late(layer.transport.combine) if RANK else layer.transport.combine
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            layer(x)
            torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda e: e.time_range.start)
    transfer = [e for e in kernels if "SendRecv" in e.name or "_barrier" in e.name][-1].time_range
    sigmoid = next(e for e in kernels if "sigmoid" in e.name).time_range
    assert RANK or sigmoid.end < transfer.end, [(e.name[:30], e.time_range.start, e.time_range.end) for e in kernels]


def late(function):
    return lambda *args: time.sleep(0.5) or function(*args)


def endurance():
    """Each step has other routing than the last, so a stale buffer shows. The results are those of a calm run."""
    steps, delays = int(os.environ.get("STEPS", "1000")), random.Random(RANK)
    layers = [build(), build(waves=2), build(waves=4)]
    plain = [MoE(CONFIG, dist.group.WORLD, transport=TransportConfig(), **BF16) for _ in layers]
    for ours, theirs in zip(layers, plain, strict=True):
        theirs.load_state_dict(ours.state_dict())
    inputs = [torch.randn(delays.randint(0, 200), 512, **BF16) for _ in range(7)]
    calm = [step(layers, x) for x in inputs]
    for got, want in zip(calm[0], step(plain, inputs[0]), strict=True):
        assert (got - want).norm() <= 2e-2 * want.norm()

    def dawdle(*_):
        if delays.random() < 0.1:
            time.sleep(delays.random() * 2e-3)
        elif delays.random() < 0.1:
            torch.cuda._sleep(delays.randrange(10**6))

    for layer in layers:
        layer.experts.register_forward_pre_hook(dawdle)
        layer.shared.register_forward_pre_hook(dawdle)
        layer.experts.w2.register_hook(dawdle)
    wrong, began = torch.zeros((), device="cuda", dtype=torch.int64), time.perf_counter()
    for number in range(steps):
        results, want = step(layers, inputs[number % 7]), calm[number % 7]
        wrong += (torch.cat([t.flatten() for t in results]) != torch.cat([t.flatten() for t in want])).any()
        if RANK == 0 and number % 100 == 99:  # ranks that share a GPU take minutes
            print(f"step {number + 1} at {time.perf_counter() - began:.0f} s, {int(wrong)} wrong", flush=True)
    assert not wrong
    print(f"{steps} steps took {time.perf_counter() - began:.1f} s\n", end="")


def fault(name):
    """Rank 1 goes wrong after a good call. This ends the processes."""
    group, ids = dist.group.WORLD, torch.zeros(128, 2, dtype=torch.int64, device="cuda")
    settings = TransportConfig(KIND, 128, timeout=20, max_imbalance=1.5 if name == "imbalance" else None)
    transport = MoE(MoEConfig(8, 8, 2, 2), group, transport=settings).transport

    def call(tokens=128, width=64, expert=RANK):
        x, w13, w2 = (torch.ones(shape, **BF16) for shape in ((tokens, width), (1, 32, width), (1, width, 16)))
        chosen = ids[:1].expand(tokens, -1) + expert
        return expert_parallel(x, w13, w2, chosen, x[:, :2], transport).cpu()

    call()
    dist.barrier()
    if RANK == 1 and name == "absent":
        time.sleep(60)
    try:
        call(
            **dict(limit=dict(tokens=129), width=dict(width=32), id=dict(expert=99), imbalance=dict(expert=0)).get(
                name, {}
            )
            if RANK
            else {}
        )
    except (ValueError, RuntimeError) as error:
        print(f"rank {RANK} raised {error}", flush=True)
        time.sleep(2)  # torchrun would end the other rank before it has spoken
        os._exit(1)


Link.most_inline_bytes = 2**18  # The checks then have both kinds of exchange.
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    Link.slowest_over_nccl = float("inf")  # The ranks take turns, so their times mean nothing.
torch.cuda.set_device(RANK % torch.cuda.device_count())
dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
faulthandler.dump_traceback_later(int(os.environ.get("PATIENCE", "480")), exit=True)  # show where a rank hangs
for check in sys.argv[2:]:
    began, (function, *arguments) = time.perf_counter(), check.split(":")
    globals()[function](*arguments)
    print(f"rank {RANK} passed {check} in {time.perf_counter() - began:.0f} s\n", end="", flush=True)
torch.cuda.synchronize()
torch.compiler.reset()  # NCCL does not shut down while a graph holds one of its collectives
gc.collect()
dist.destroy_process_group()
