"""Run the Hopper kernels in `emulated_gluon`, against the oracle. Prints those that each case launched."""

import functools
import sys

import emulated_gluon  # noqa: F401
import haste
import torch
from cases import FORMS, GPT_OSS, TOLERANCE, Problem, assert_close
from experts.test_formats import MATRICES, Packed
from experts.test_lora import Adapted
from packings import VARIANTS, Variant, int4
from stand_ins import StreamedThreads

from ep_moe import (
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    ReLU2,
    expert_parallel,
    fused_experts,
    reference,
    simulate,
)
from ep_moe.kernels import hopper_ops
from ep_moe.kernels.hopper_ops import ring
from ep_moe.kernels.types.streams import PROGRESS

launched = []
on_hopper = functools.partial(fused_experts, backend=hopper_ops)


def launch(kernel, *args, plain=ring.runtime.launch, **options):
    plain(kernel, *args, **options)
    launched.append(kernel.fn.__name__)


def in_16_bits(inter, form):
    problem = Problem(140, 264, inter, 2, 1, torch.bfloat16, **form)
    assert_close(problem.solve(on_hopper), problem.exact(), problem.dtype)


def in_fp8(inter, form):
    problem = Problem(140, 528, inter, 2, 1, torch.float16, **form)
    problem["ids"][:] = 1  # two blocks of rows, after an idle expert
    got, want = (problem.solve(fused_experts, backend=backend, precision="fp8") for backend in (hopper_ops, "torch"))
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < 0.01, errors


def lora_on_fp8(rank, form):
    problem = Adapted(140, 528, 384, 2, 1, torch.float16, ranks=dict(w13=rank, w2=rank), packed=Fp8Weight, **form)
    with torch.no_grad():
        got, want = (fused_experts(**problem.arguments(problem.tensors), backend=ops) for ops in (hopper_ops, "torch"))
    assert reference.relative_error(got, want) < 0.01


def streamed(precision):
    """Each tile looks at its section's flag, and the down projection counts all its values."""
    problem = Problem(140, 528, 384, 2, 1, torch.float16)
    want = problem.solve(on_hopper, frozen=("w13", "w2"), precision=precision)

    def on_rank(group):
        transport = StreamedThreads(2, group)
        got = problem.solve(
            expert_parallel, frozen=("w13", "w2"), transport=transport, backend=hopper_ops, precision=precision
        )
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        counts = transport.handshake.choice.link.peers.signals[PROGRESS : PROGRESS + 2]
        assert torch.equal(counts, 528 * problem["ids"][:, 0].bincount()), counts

    simulate(on_rank, 1)


def unpacked():
    problem = Packed(Mxfp4Weight, 384, 288, 160, 1, 1, torch.bfloat16, interleaved=True, activation=GPT_OSS)
    problem["ids"][70:] = -1
    problem.assert_right(problem.solve(problem.packing(on_hopper), frozen=MATRICES, precision="fp8"), in_fp8=True)


def packed_inference(tokens, inter, form, precision="full", kind=Mxfp4Weight, experts=2, top_k=1):
    problem = Packed(kind, tokens, 544, inter, experts, top_k, torch.bfloat16, **form)
    with torch.no_grad():
        out = problem.packing(on_hopper)(**problem.arguments(problem.tensors), precision=precision)
    error = reference.relative_error(out, problem.exact()["out"])
    assert error <= (0.06 if precision == "fp8" else TOLERANCE[problem.dtype]), error


def other_four_bit_cases():
    """Each format runs in both families. With four experts, three tokens are fewer rows than experts."""
    variants = {variant.name: variant for variant in VARIANTS}
    gpt_oss = dict(interleaved=True, biased=True, activation=GPT_OSS)
    for kind, form in [
        (Mxfp4Weight, dict(biased=True, activation=ReLU2())),
        (Nvfp4Weight, dict(biased=True, activation=ReLU2())),
        (Nvfp4Weight, FORMS["paired"]),
        (variants["nvfp4 gate and up"], FORMS["biased"]),
        (variants["nvfp4 gate and up"], gpt_oss),
        (Int4Weight, gpt_oss),
        (variants["int4 symmetric"], FORMS["paired"]),
        (Variant("int4 in 48s", int4(48, torch.float32, zero_points=True)), FORMS["biased"]),
        (variants["int4 channels"], {}),
    ]:
        yield packed_inference, 20, 96, form, "full", kind
        yield packed_inference, 3, 96, form, "full", kind, 4


if __name__ == "__main__":
    haste.trim_the_interpreter()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fresh tensors hold NaN
    ring.preferred_ids = lambda device, programs: torch.zeros(256, dtype=torch.int32)
    ring.runtime.launch = launch
    no_gate = dict(biased=True, activation=ReLU2())
    cases = [(in_16_bits, 136, FORMS["gpt-oss"]), (in_16_bits, 328, no_gate)]
    cases += [(in_fp8, 384, {}), (in_fp8, 384, FORMS["paired"]), (in_fp8, 304, FORMS["gpt-oss"])]
    cases += [(in_fp8, 304, no_gate)]
    cases += [(streamed, "full"), (streamed, "fp8"), (unpacked,)]
    cases += [(packed_inference, 20, 160, FORMS["paired"]), (packed_inference, 46, 96, FORMS["biased"])]
    cases += [(packed_inference, 350, 160, dict(interleaved=True, biased=True, activation=GPT_OSS))]
    cases += [(packed_inference, 140, 96, FORMS["biased"], "full", Nvfp4Weight, 2, 2)]  # whose first GEMM gathers
    cases += [(packed_inference, 6, 96, FORMS["biased"], "fp8")]  # whose GEMMs run one by one
    cases += [(lora_on_fp8, 16, {}), (lora_on_fp8, 80, FORMS["paired"])]
    if "four_bits" in sys.argv:
        cases = list(other_four_bit_cases())
    for case, *arguments in cases:
        case(*arguments)
        print(*sorted(set(launched)))
        launched.clear()
