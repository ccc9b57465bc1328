"""Compile, with no GPU, every kernel that the public calls launch. usage: compile_kernels.py CAPABILITY [hopper]"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import ep_moe
from ep_moe import kernels
from ep_moe.kernels import fallback, triton_ops
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.types import Inbox
from ep_moe.transport import handshake

INSTRUCTIONS = "wgmma", "cp.async.bulk.tensor", "mma.sync", "setmaxnreg"
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 run the sm_80 tiles in less than an A100 has


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability, report):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    runtime.hardware = lambda device: runtime.Hardware(132, divmod(capability, 10))
    triton_ops.unsupported_reason = lambda *_: None
    select = kernels.select.__wrapped__
    kernels.select = lambda backend, device, dtype: select("triton", device, dtype)
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **options: report(run(self, *args, **options | dict(warmup=True)))


def train_step(tokens, dtype, hidden=512, inter=320, paired=False, gpt_oss=False):
    def parameter(*shape):
        return torch.empty(shape, dtype=dtype).requires_grad_()

    def weight(rows, columns):
        return parameter(4, columns, rows).mT if gpt_oss else parameter(4, rows, columns)

    w13 = (weight(inter, hidden), weight(inter, hidden)) if paired else weight(2 * inter, hidden)
    form = (
        dict(
            interleaved=True,
            b13=parameter(4, 2 * inter),
            activation=ep_moe.SwiGLU(1.702, 7.0, 1.0),
            b2=torch.empty(4, hidden),
        )
        if gpt_oss
        else {}
    )
    arguments = (
        parameter(tokens, hidden),
        w13,
        weight(hidden, inter),
        torch.zeros(tokens, 2, dtype=torch.int64),
        torch.empty(tokens, 2),
    )
    ep_moe.fused_experts(*arguments, **form).sum().backward()
    with torch.no_grad():
        ep_moe.fused_experts(*arguments, **form)


def packed_step(kind, tokens):
    w13, w2 = kind.quantize(torch.ones(4, 768, 512)), kind.quantize(torch.ones(4, 512, 384))
    x, ids = (
        torch.empty(tokens, 512, dtype=torch.bfloat16, requires_grad=True),
        torch.zeros(tokens, 2, dtype=torch.int64),
    )
    ep_moe.fused_experts(x, w13, w2, ids, x[:, :2], interleaved=kind is ep_moe.Mxfp4Weight).sum().backward()


def other_kernels(capability):
    ep_moe.generate_permute_indices(torch.ones(6, dtype=torch.int64), 3, 2, 64, 8)
    triton_ops.group_presorted(torch.zeros(9, dtype=torch.int64), torch.zeros(4, dtype=torch.int32), 5, 6)
    triton_ops.spread_rows(torch.empty(4, 512), torch.zeros(4, 2, dtype=torch.int32), 8)
    for config in (ep_moe.RouterConfig(normalize=False), ep_moe.RouterConfig("sigmoid", num_groups=3, top_groups=2)):
        logits = torch.empty(5, 96)
        ids, weights, _ = triton_ops.route(logits, torch.empty(96), config, 3)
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
    for ids in (positions, torch.zeros(5000, 6, dtype=torch.int64)):
        messages = torch.zeros(8, handshake.WORDS, dtype=torch.int32)
        _, records = triton_ops.write_records(ids, ids.float(), positions[:2], positions[0], messages)
    triton_ops.read_records(records, messages, 6, 3, 100, 6)
    triton_ops.dequantize_rows(triton_ops.quantize_rows(x), positions)
    tables, grouping = ep_moe.Placement.contiguous(64, 8, 8)._tables, triton_ops.group_by_key(positions, 64, False)
    cuts = triton_ops.cut_groups(tables, grouping.offsets.repeat(8, 1), 3)
    triton_ops.choose_slots(tables, positions, grouping.positions, cuts)
    inbox = Inbox(positions, (positions,) * 8, words, 100, 3)
    triton_ops.copy_busy_rows(x, positions)
    triton_ops.spread_to_peers(x, positions, inbox, words)
    triton_ops.sum_to_peers(x, positions, positions.float(), inbox, words)
    header = torch.zeros(handshake.FIXED_WORDS, dtype=torch.int32)
    triton_ops.barrier(words, inbox._replace(rows=words), inbox, header, handshake.COMPLAINTS, 600.0)
    triton_ops.address_to_peers(positions, positions.float(), positions[:2], inbox, words)
    triton_ops.assert_agreement(positions[0], positions, handshake.COMPLAINTS)


def reraise(kernels, error):
    raise error


def main(capability, hopper):
    def report(kernel):
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], (kernel.name, kernel.metadata.shared)
        if "setmaxnreg" in kernel.asm["ptx"]:  # had ptxas serialised the products, a wait would follow each
            sass = kernel.asm["sass"]
            assert sass.count("GMMA") >= 2 * sass.count("WARPGROUP.DEPBAR") > 0, kernel.name
        if kernel.name in ("_spread_rows", "_sum_rows") and "atom." in (
            ptx := kernel.asm["ptx"].replace("red.", "atom.")
        ):
            assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}, "peers get 16 bytes at a time"
        print(kernel.name, *(word for word in INSTRUCTIONS if word in kernel.asm["ptx"]))

    compile_instead_of_launching(capability, report)
    fallback.report_loss = reraise
    runtime.runs_hopper_kernels = lambda device: hopper
    train_step(512, torch.bfloat16)
    train_step(512, torch.float16, gpt_oss=True)
    packed_step(ep_moe.Fp8Weight, 512)
    packed_step(ep_moe.Mxfp4Weight, 8)
    if hopper:
        return
    train_step(64, torch.bfloat16, paired=True)
    train_step(1, torch.bfloat16)
    train_step(512, torch.float32, hidden=65, inter=33)
    other_kernels(capability)
    transport_kernels()


if __name__ == "__main__":
    main(int(sys.argv[1]), "hopper" in sys.argv)
