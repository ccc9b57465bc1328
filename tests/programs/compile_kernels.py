"""Compile, with no GPU, the kernels that the public calls launch. usage: compile_kernels.py ARCHITECTURE [hopper]

A GEMM takes seconds to compile, so each call below asks only for the gradients whose kernels no other call has covered.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import ep_moe
from ep_moe import kernels
from ep_moe.kernels import fallback, triton_ops
from ep_moe.kernels.triton_ops import internals, runtime
from ep_moe.kernels.triton_ops.tensor_maps import with_descriptors
from ep_moe.kernels.types import (
    Copies,
    Copy,
    Departures,
    Inbox,
    Listed,
    LoanLimits,
    LoanTables,
    Norm,
    Peers,
    Signals,
    Target,
    Transfer,
    UnreducedRows,
)
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport.header import COMPLAINTS, FIXED_WORDS, WORDS
from ep_moe.transport.streaming.memory import Memory, Room, address_table

INSTRUCTIONS = (
    "bulk_group",
    "wgmma",
    "cp.async.bulk.tensor",
    "mma.sync",
    "setmaxnreg",
    "tcgen05.mma",
    "v_mfma",
    ".maxnreg",
)
# sm_86 and sm_89 run the sm_80 tiles in less than an A100 has.
SHARED_KIB = {80: 99, 90: 227, 100: 227, "gfx942": 64}
TENSOR_MEMORY_COLUMNS = 512


class AbsentGpu:
    def __init__(self, architecture):
        self.target = (
            GPUTarget("hip", architecture, 64) if architecture == "gfx942" else GPUTarget("cuda", architecture, 32)
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(architecture, report):
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    capability = (0, 0) if architecture == "gfx942" else divmod(architecture, 10)
    runtime.hardware = lambda device: runtime.Hardware(132, capability)
    torch.version.hip = "7.0" if architecture == "gfx942" else None
    triton_ops.unsupported_reason = lambda *_: None
    select = kernels.select.__wrapped__
    kernels.select = lambda backend, device, dtype: select("triton", device, dtype)
    chosen = {}

    def compile_only(kernel, grid, args, options):
        compiled = kernel.run(*with_descriptors(args), grid=grid, warmup=True, **options)
        traits, _ = internals.specialize(kernel, args)  # as a launch on a GPU would, to remember Triton's choice
        assert chosen.setdefault((*traits, *options.items()), compiled.hash) == compiled.hash, compiled.name
        return report(compiled)

    runtime.dispatch = compile_only


def step(tokens, dtype, trained="", hidden=512, inter=320, paired=False, gpt_oss=False, rank=0, precision="full"):
    """A forward, and a backward for the tensors that `trained` names."""

    def tensor(name, *shape):
        return torch.empty(shape, dtype=dtype, requires_grad=name in trained.split())

    def weight(name, rows, columns):
        return tensor(name, 4, columns, rows).mT if gpt_oss else tensor(name, 4, rows, columns)

    w13 = tuple(weight("w13", inter, hidden) for _ in range(2)) if paired else weight("w13", 2 * inter, hidden)
    form = {}
    if gpt_oss:
        form = dict(b13=tensor("b13", 4, 2 * inter), b2=torch.empty(4, hidden))
        form |= dict(interleaved=True, activation=ep_moe.SwiGLU(1.702, 7.0, 1.0))
    routing = torch.zeros(tokens, 2, dtype=torch.int64), torch.empty(tokens, 2)
    w2 = weight("w2", hidden, inter)
    if rank:
        w13 = ep_moe.LoraWeight(w13, tensor("a", 4, rank, hidden), tensor("b", 4, 2 * inter, rank))
        w2 = ep_moe.LoraWeight(w2, tensor("a", 4, rank, inter), tensor("b", 4, hidden, rank))
    out = ep_moe.fused_experts(tensor("x", tokens, hidden), w13, w2, *routing, **form, precision=precision)
    if trained:
        out.sum().backward()


def with_activation(activation, tokens, trained=True):
    w13, w2 = (torch.empty(4, *shape, dtype=torch.bfloat16) for shape in ((activation.parts * 320, 512), (512, 320)))
    x = torch.empty(tokens, 512, dtype=torch.bfloat16, requires_grad=trained)
    ids = torch.zeros(tokens, 2, dtype=torch.int64)
    return ep_moe.fused_experts(x, w13, w2, ids, x[:, :2], activation=activation).sum()


def with_norm(tokens):
    w13, w2, x = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((4, 640, 512), (4, 512, 320), (tokens, 512)))
    norm = Norm(None, torch.empty(4, 512, requires_grad=True), torch.empty(4))
    ids = torch.zeros(tokens, 2, dtype=torch.int64)
    return ExpertRunner(ExpertOptions())(x, ids, x[:, :2], w13, w2, norm=norm).sum()


def packed_forward(kind, tokens, trained=True, rank=0, **options):
    w13, w2 = kind.quantize(torch.ones(4, 768, 512)), kind.quantize(torch.ones(4, 512, 384))
    if rank:
        w13 = ep_moe.LoraWeight(w13, torch.empty(4, rank, 512), torch.empty(4, 768, rank))
        w2 = ep_moe.LoraWeight(w2, torch.empty(4, rank, 384), torch.empty(4, 512, rank))
    x = torch.empty(tokens, 512, dtype=torch.bfloat16, requires_grad=trained)
    ids = torch.zeros(tokens, 2, dtype=torch.int64)
    return ep_moe.fused_experts(x, w13, w2, ids, x[:, :2], interleaved=kind is ep_moe.Mxfp4Weight, **options).sum()


def other_kernels(capability):
    ep_moe.generate_permute_indices(torch.ones(6, dtype=torch.int64), 3, 2, 64, 8)
    triton_ops.group_presorted(torch.zeros(9, dtype=torch.int64), torch.zeros(4, dtype=torch.int32), 5, 6)
    triton_ops.spread_rows(torch.empty(4, 512), torch.zeros(4, 2, dtype=torch.int32), 8)
    for config in (ep_moe.RouterConfig(normalize=False), ep_moe.RouterConfig("sigmoid", num_groups=3, top_groups=2)):
        logits = torch.empty(5, 96)
        ids, weights, _ = triton_ops.route(logits, torch.empty(96), config, 3)
        triton_ops.route(logits, None, config, 3, torch.ones(5, dtype=torch.bool), ids)
        triton_ops.route_backward(logits, ids, weights, weights, config)
    options = {name: torch.ones(1) for name in ("input_scale", "expected_scale", "actual_scale")}
    options |= {name: torch.ones(1, dtype=torch.int32) for name in ("row_count", "checksum")}
    for dtype in (torch.bfloat16, torch.float8_e4m3fn if capability >= 89 else torch.float8_e5m2):
        a = torch.empty(8, 600, dtype=dtype, requires_grad=True)
        out = ep_moe.swiglu(a, 1.702, 7.0, saturate=True, **options)
        out.backward(out.detach())


def transport_kernels():
    x, positions, words = (
        torch.empty(4, 2048, dtype=torch.bfloat16),
        torch.zeros(4, 6, dtype=torch.int32),
        torch.zeros(8, dtype=torch.int64),
    )
    triton_ops.group_by_key(torch.zeros(5000, 8, dtype=torch.int64), 64)
    triton_ops.address_tokens(positions, positions.float(), positions[:2], 8, 100, words)
    for ids in (positions, torch.zeros(5000, 6, dtype=torch.int64), torch.zeros(50000, 6, dtype=torch.int64)):
        messages = torch.zeros(8, WORDS, dtype=torch.int32)
        _, records = triton_ops.write_records(ids, ids.float(), positions[:2], positions[0], messages)
    triton_ops.read_records(records, messages, 6, 3, 100, 6)
    triton_ops.dequantize_rows(triton_ops.quantize_rows(x), positions)
    tables, grouping = ep_moe.Placement.contiguous(64, 8, 8)._tables, triton_ops.group_by_key(positions, 64, False)
    cuts = triton_ops.cut_groups(tables, grouping.offsets.repeat(8, 1), 3)
    triton_ops.choose_slots(tables.entries[0], 8, positions, grouping.positions, cuts)
    triton_ops.plan_loans(
        LoanTables(positions[0], positions[:2], 8, 8, 2), grouping.offsets.repeat(8, 1), 3, LoanLimits()
    )
    inbox = Inbox(positions, (positions,) * 8, words, 100, 3)
    triton_ops.invariant_linear(x, x)
    triton_ops.copy_busy_rows(x, positions)
    triton_ops.spread_to_peers(x, positions, inbox, words)
    triton_ops.sum_to_peers(x, positions, positions.float(), inbox, words)
    triton_ops.find_sections(positions, positions[:2], 2, messages)
    triton_ops.plan_tiles(grouping, x.dtype, positions[0, :2], 8)
    triton_ops.reorder_rows(grouping, positions.float(), triton_ops.find_waves(grouping, positions[0])[0])
    _, sources, scales = triton_ops.plan_returns(grouping, positions.float(), positions[0])
    triton_ops.sum_listed(UnreducedRows(x, positions, positions.float()), Listed(grouping, 0, 1), sources)
    triton_ops.send_listed(x, Listed(grouping, 0, 1), inbox, words, 8, positions, sources, scales)
    header = torch.zeros(FIXED_WORDS, dtype=torch.int32)
    triton_ops.barrier(words, inbox._replace(rows=words), inbox, header, COMPLAINTS, 600.0, 1)
    triton_ops.address_to_peers(positions, positions.float(), positions[:2], inbox, words)
    triton_ops.assert_agreement(positions[0], positions, COMPLAINTS)


def streaming_kernels():
    room = Room(256, 256, 256, 256)
    memory = Memory.divide(torch.zeros(room.total_bytes(8), dtype=torch.uint8), room, 8)
    targets = tuple(map(memory.written_by, range(8)))
    peers = Peers(memory.signals, memory.messages, targets, address_table(targets))
    transfer = Transfer(3, 1, 16, 600.0)
    ids = torch.zeros(100, 6, dtype=torch.int32)
    messages = torch.zeros(8, WORDS, dtype=torch.int32)
    places = ids.flatten().long()
    x = torch.empty(4, 2880, dtype=torch.bfloat16)
    _, records = triton_ops.write_records(ids, ids.float(), ids[:2], ids[0], messages, True)
    starts = triton_ops.swap_messages(messages, records, FIXED_WORDS, 4, 1, 100, peers, 1, 600.0, messages)
    triton_ops.gather_words(messages[0, :131], peers, 2, 600.0)
    grouping, weights = triton_ops.read_records(memory.records[:, 0], messages, FIXED_WORDS, 4, 100, 6, places)
    for each in (transfer, transfer._replace(is_inline=True)):
        triton_ops.send_rows(x, Departures(records, starts, 6), peers, each)
        triton_ops.return_rows(UnreducedRows(x, ids, weights), weights, grouping, places, peers, each, True)
    triton_ops.send_copies(Copies.of([Copy(x, [0], 0, 16)], [Target(1, 0)], peers), peers, transfer, 1)
    triton_ops.await_peers(peers, transfer, 2, 1)
    return peers.signals


def signalled_gemms(words):
    signals = Signals(words, None)
    signals.rows_are_arriving = True
    signals.wants_progress = True
    w = torch.empty(4, 512, 512, dtype=torch.bfloat16)
    ops = kernels.select("triton", w.device, w.dtype)
    grouping = kernels.torch_ops.group_by_key(torch.zeros(512, 2, dtype=torch.int64), 4)
    plan = ops.plan_tiles(grouping, w.dtype, spare_sms=16)._replace(signals=signals)
    _, pre = ops.swiglu_matmul(plan, w[0], (w,), None, ep_moe.SwiGLU(), False, True)
    ops.matmul(plan, pre, (w,))


def reraise(kernels, error):
    raise error


def check(kernel, architecture):
    assert kernel.metadata.shared <= 1024 * SHARED_KIB[architecture], (kernel.name, kernel.metadata.shared)
    assert (getattr(kernel.metadata, "tmem_size", None) or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
    code = kernel.asm["amdgcn" if architecture == "gfx942" else "ptx"]
    if "setmaxnreg" in code:  # had ptxas serialised the MMAs, a wait would follow each
        sass = kernel.asm["sass"]
        assert sass.count("GMMA") >= 2 * sass.count("WARPGROUP.DEPBAR") > 0, kernel.name
    if kernel.name in ("_spread_rows", "_sum_rows", "_send_listed") and "atom." in code.replace("red.", "atom."):
        assert set(re.findall(r"st\.global\S*", code)) == {"st.global.v4.b32"}, "peers get 16 bytes at a time"
    if kernel.name in ("_send_rows", "_return_rows", "_send_copies"):
        assert not re.search(r"bar(rier)?(\.cta)?\.sync", code), "their warps branch apart, so a barrier would hang"
    print(kernel.name, *(word for word in INSTRUCTIONS if word in code))


def main(architecture, hopper):
    compile_instead_of_launching(architecture, lambda kernel: check(kernel, architecture))
    fallback.report_loss = reraise
    runtime.runs_hopper_kernels = lambda device: hopper
    step(512, torch.float16, "w2 b13", gpt_oss=True)
    if architecture in (100, "gfx942"):  # only the forms that need the most shared memory
        out = packed_forward(ep_moe.Fp8Weight, 8)
        if architecture == "gfx942":  # whose compiler is particular about how this backward loads its scales
            out.backward()
        step(1, torch.bfloat16)
        return
    step(512, torch.bfloat16, "x w13 w2")
    if architecture == 90:
        step(512, torch.bfloat16, "x", rank=16)
    step(512, torch.bfloat16)
    signalled_gemms(streaming_kernels())
    if hopper:
        packed_forward(ep_moe.Fp8Weight, 512)
        packed_forward(ep_moe.Fp8Weight, 512, trained=False, rank=16)
        for tokens in (1, 40, 512):
            packed_forward(ep_moe.Mxfp4Weight, tokens, trained=False, b13=torch.empty(4, 768), b2=torch.empty(4, 512))
        packed_forward(ep_moe.Mxfp4Weight, 512, trained=False, precision="fp8")
        step(512, torch.bfloat16, "x w2", inter=384, precision="fp8")
        with_activation(ep_moe.ReLU2(), 512).backward()
        for kind in (ep_moe.Nvfp4Weight, ep_moe.Int4Weight):
            for tokens in (1, 40):
                packed_forward(kind, tokens, trained=False)
        return
    packed_forward(ep_moe.Fp8Weight, 512).backward()
    packed_forward(ep_moe.Fp8Weight, 1, trained=False)
    packed_forward(ep_moe.Mxfp4Weight, 8).backward()
    packed_forward(ep_moe.Nvfp4Weight, 8, trained=False)
    packed_forward(ep_moe.Int4Weight, 8, trained=False)
    step(64, torch.bfloat16, "x", paired=True)
    step(1, torch.bfloat16, "x")
    step(1, torch.bfloat16)
    for activation in (ep_moe.GeGLU(), ep_moe.SiTU()):
        with_activation(activation, 1, trained=False)
    with_activation(ep_moe.ReLU2(), 8)
    with_norm(64).backward()
    step(512, torch.float32, "x w13", hidden=65, inter=33)
    other_kernels(architecture)
    transport_kernels()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1], "hopper" in sys.argv)
