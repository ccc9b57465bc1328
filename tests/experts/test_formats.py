"""Packed weights, against the oracle on their decoded values."""

import functools
import itertools

import pytest
import torch
from cases import DEVICE, FORMS, GPT_OSS, GPU, HALF, TOLERANCE, Problem
from packings import VARIANTS, name_of
from stand_ins import PeerThreads

from ep_moe import (
    AllToAll,
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    ReLU2,
    StaticAllToAll,
    expert_parallel,
    fused_experts,
    kernels,
    reference,
    simulate,
)

MATRICES = ("w13", "gate", "up", "w2")
formats = pytest.mark.parametrize("kind", [Fp8Weight, Mxfp4Weight, Nvfp4Weight, Int4Weight])
every_format = pytest.mark.parametrize(
    "kind", [Fp8Weight, Mxfp4Weight, Nvfp4Weight, Int4Weight, *VARIANTS], ids=name_of
)


class Packed(Problem):
    """Its tensors hold the decoded weights, which `packing` swaps for the packed ones."""

    def __init__(self, kind, *sizes, **options):
        super().__init__(*sizes, **options)
        self.kind, self.packed = kind, {}
        for name in self.tensors.keys() & MATRICES:
            # Blocks of other sizes, so that a wrong scale shows.
            rows, columns = (2 ** (torch.arange(size, device=DEVICE) // 128 % 2) for size in self[name].shape[1:])
            self.packed[name] = kind.quantize(self[name] * rows[:, None] / columns)
            self[name] = self.packed[name].decode()

    def packing(self, function, experts=slice(None)):
        weights = self.arguments({name: weight[experts] for name, weight in self.packed.items()})
        return lambda **arguments: function(**arguments | weights)

    def assert_right(self, got, in_fp8=False):
        want = self.exact(frozen=MATRICES)
        errors = {name: reference.relative_error(got[name], want[name]) for name in want}
        assert max(errors.values()) <= (0.06 if in_fp8 or self.kind is Fp8Weight else TOLERANCE[self.dtype]), errors


@pytest.mark.usefixtures("poisoned_memory")
@formats
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        (FORMS["biased"], (9, 288, 160, 3, 2)),
        (FORMS["paired"], (70, 160, 256, 1, 1)),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (30, 160, 160, 2, 2)),
        (dict(activation=lambda pre: pre[:, ::2].sin()), (5, 32, 32, 2, 2)),
    ],
    ids=["stacked", "paired", "gpt-oss", "unfused"],
)
def test_outputs_and_gradients(kind, form, sizes, backend):
    problem = Packed(kind, *sizes, HALF, **form)
    problem.assert_right(problem.solve(problem.packing(fused_experts), frozen=MATRICES, backend=backend))


@pytest.mark.triton
@pytest.mark.usefixtures("poisoned_memory")
@formats
@pytest.mark.parametrize("form", [FORMS["paired"], dict(interleaved=True, biased=True)], ids=["paired", "interleaved"])
def test_long_groups_unpack_the_weights_and_idle_experts_do_no_harm(kind, form):
    problem = Packed(kind, 768, 160, 32, 2, 1, HALF, **form)
    problem["ids"][:40], problem["ids"][40:] = 1, -1
    problem.assert_right(problem.solve(problem.packing(fused_experts), frozen=MATRICES, backend="triton"))


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [20, 384], ids=["short", "long"])
def test_mxfp4_with_activations_in_fp8(tokens, backend):
    problem = Packed(Mxfp4Weight, tokens, 160, 160, 2, 1, interleaved=True, biased=True, activation=GPT_OSS)
    problem["ids"][20:] = -1
    layer = functools.partial(problem.packing(fused_experts), precision="fp8")
    problem.assert_right(got := problem.solve(layer, frozen=MATRICES, backend=backend), in_fp8=True)

    def activation(pre):
        return reference.through_fp8(GPT_OSS(pre[:, ::2], pre[:, 1::2]))

    call = problem.arguments(problem.tensors) | dict(x=reference.through_fp8(problem["x"]), interleaved=False)
    want = reference.experts(**call | dict(activation=activation))
    assert reference.relative_error(got["out"], want) < (1e-2 if GPU else 1e-3)


@pytest.mark.triton
def test_mxfp4_is_exact_in_fp8_over_fifteen_scales():
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    w = Mxfp4Weight(codes.repeat(15).view(1, 240, 1, 16), (100 + codes[:240] // 16).view(1, 240, 1))
    ops, rows = kernels.select("triton", codes.device, torch.float32), 448 * torch.eye(32, device=DEVICE).repeat(6, 1)
    plan = ops.plan_tiles(ops.group_by_key(torch.zeros(192, 1, dtype=torch.int64, device=DEVICE), 1), rows.dtype)
    torch.testing.assert_close(
        ops.matmul(plan, ops.quantize_rows(rows), [w]), rows @ w.decode()[0].T, rtol=1e-6, atol=0
    )


@pytest.mark.gpu
@every_format
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("form", "sizes", "dtype"),
    [
        ({}, (1, 1024, 512), torch.bfloat16),
        (FORMS["paired"] | dict(biased=True), (3, 288, 1056), torch.bfloat16),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (2, 1120, 416), torch.bfloat16),
        (FORMS["biased"], (44, 1184, 96), torch.bfloat16),
        (FORMS["biased"], (90, 1184, 96), torch.bfloat16),
        (FORMS["paired"] | dict(biased=True), (40, 288, 1056), torch.bfloat16),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (30, 1120, 416), torch.bfloat16),
        (dict(biased=True, activation=ReLU2()), (2, 1120, 416), torch.bfloat16),
        (dict(biased=True, activation=ReLU2()), (90, 1120, 416), torch.bfloat16),
        ({}, (100, 1024, 512), torch.float16),
        (FORMS["biased"], (3000, 4128, 384), torch.bfloat16),
        (FORMS["paired"], (900, 672, 512), torch.float16),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (900, 1024, 640), torch.bfloat16),
        ({}, (900, 512, 416), torch.bfloat16),
        (FORMS["paired"] | dict(biased=True), (150, 704, 448), torch.bfloat16),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (10400, 704, 448), torch.bfloat16),
    ],
)
def test_many_tiles(kind, form, sizes, dtype):
    """Inference has kernels of its own."""
    problem = Packed(kind, *sizes, 16, 4, dtype, **form)
    problem["ids"][1::2, 0] = 3  # a busy expert, whose rows take several passes or tiles
    results = problem.solve(problem.packing(fused_experts), frozen=MATRICES)
    problem.assert_right(results)
    with torch.no_grad():
        results["out"] = problem.packing(fused_experts)(**problem.arguments(problem.tensors))
    problem.assert_right(results)
    if kind in (Fp8Weight, Mxfp4Weight):
        results = problem.solve(problem.packing(fused_experts), frozen=MATRICES, precision="fp8")
        problem.assert_right(results, in_fp8=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("kind", [Mxfp4Weight, Nvfp4Weight, Int4Weight])
@pytest.mark.parametrize("top_k", [1, 2])
def test_a_group_may_end_anywhere_in_a_tile(kind, top_k):
    """There are several tiles for each SM, and the last tile of a group is halved once, twice or not at all."""
    counts = torch.tensor([0, 1, 32, 33, 64, 65, 128, 129, 160, 161, 192, 193] * 4, device=DEVICE)
    ids = torch.arange(len(counts), device=DEVICE).repeat_interleave(counts).view(top_k, -1).T.contiguous()
    problem = Packed(kind, len(ids), 1024, 640, len(counts), top_k, torch.bfloat16, biased=True)
    problem["ids"] = ids
    with torch.no_grad():
        out = problem.packing(fused_experts)(**problem.arguments(problem.tensors))
    want = problem.exact(frozen=MATRICES)["out"]
    errors = (out - want).norm(dim=1) / want.norm(dim=1)
    assert errors.max() < 2 * TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [16, 128, 1000])
def test_with_the_gpu_full(kind, tokens):
    """Some races show only when several programs share each SM."""
    problem = Packed(kind, tokens, 2880, 1024, 32, 4, torch.bfloat16, interleaved=True)
    with torch.no_grad():
        first, *again = (problem.packing(fused_experts)(**problem.arguments(problem.tensors)) for _ in range(5))
        want = problem.packing(fused_experts)(**problem.arguments(problem.tensors), backend="torch")
    assert reference.relative_error(first, want) < (0.02 if kind is Fp8Weight else TOLERANCE[torch.bfloat16])
    assert all(torch.equal(first, out) for out in again)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        (FORMS["biased"], (1, 136, 140, 3, 2)),
        (FORMS["paired"], (2, 36, 72, 16, 1)),
        (dict(interleaved=True, biased=True, activation=GPT_OSS), (1, 32, 136, 33, 33)),
        pytest.param({}, (1, 7168, 2048, 4, 2), marks=pytest.mark.gpu),
        pytest.param({}, (2, 2048, 768, 128, 8), marks=pytest.mark.gpu),
    ],
)
def test_fp8_decoding_rounds_as_a_batch_does(form, sizes, backend):
    problem = Packed(Fp8Weight, *sizes, HALF, **form)
    problem["ids"][0, 2:-1] = -1
    run = functools.partial(problem.packing(fused_experts), **problem.arguments(problem.tensors))
    with torch.no_grad():
        got, sorted_by_expert = run(backend=backend), run(backend="torch", invariant=True)
    assert got.dtype == HALF
    assert reference.relative_error(got, sorted_by_expert) < TOLERANCE[HALF]
    assert 0.01 < reference.relative_error(got, problem.exact()["out"]) < 0.06


@pytest.mark.triton
def test_both_backends_round_the_activations_alike():
    """Much closer than either is to the oracle, whose activations are exact."""
    problem = Packed(Fp8Weight, 20, 288, 160, 2, 2, biased=True)
    call = problem.arguments(problem.tensors)
    by_triton, by_torch = (problem.packing(fused_experts)(**call, backend=name) for name in ("triton", "torch"))
    assert reference.relative_error(by_triton, by_torch) < (1e-2 if GPU else 1e-3)
    assert reference.relative_error(by_torch, problem.exact()["out"]) > 2e-2


@formats
@pytest.mark.parametrize(
    "transport",
    [
        functools.partial(AllToAll, chunks=2),
        functools.partial(StaticAllToAll, max_tokens=7),
        pytest.param(functools.partial(PeerThreads, max_tokens=7), marks=pytest.mark.triton),
    ],
    ids=["all_to_all", "static", "peer_memory"],
)
def test_across_ranks(kind, transport):
    problem = Packed(kind, 12, 160, 32, 3, 2, biased=True)

    def solve(fp8, **options):
        def on_rank(group):
            tensors, built = problem.share(group, [5, 7])[0], transport(3, group, fp8=fp8)
            layer = problem.packing(expert_parallel, built.local_experts)
            return problem.solve(layer, tensors, MATRICES, transport=built, backend="torch", **options)

        first, second = simulate(on_rank, 2)
        return {name: torch.cat([first[name], second[name]]) for name in first}

    problem.assert_right(plain := solve(fp8=False))
    if kind is Fp8Weight:  # rows that arrive in fp8 are not rounded again
        assert all(map(torch.equal, solve(fp8=True).values(), plain.values()))
    elif kind is Mxfp4Weight:
        problem.assert_right(solve(fp8=False, precision="fp8"), in_fp8=True)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        *itertools.product([Fp8Weight, Mxfp4Weight], ["full", "fp8"]),
        *itertools.product([Nvfp4Weight, Int4Weight, *VARIANTS[::4]], ["full"]),
    ],
    ids=name_of,
)
def test_under_torch_compile_and_autocast(kind, precision):
    problem = Packed(kind, 9, 64, 32, 3, 2, paired=True)
    torch.compiler.reset()
    compiled = torch.compile(problem.packing(fused_experts), fullgraph=True, backend="inductor" if GPU else "aot_eager")
    problem.assert_right(problem.solve(compiled, frozen=MATRICES, precision=precision), precision == "fp8")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert problem.packing(fused_experts)(**problem.arguments(problem.tensors)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "share", "error"),
    [(Fp8Weight, 0.51, 0.03), (Mxfp4Weight, 0.27, 0.13), (Nvfp4Weight, 0.282, 0.1), (Int4Weight, 0.28, 0.1)],
)
def test_size_and_rounding(kind, share, error):
    weight = torch.randn(3, 200, 288).bfloat16()
    weight[1] = 0
    packed = kind.quantize(weight)
    assert packed.nbytes <= share * weight.nbytes
    assert reference.relative_error(packed.decode(), weight) < error
    assert kind.quantize(weight[:0]).shape == (0, 200, 288)
    assert kind.quantize(weight.to("meta")).shape == weight.shape
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, kind.quantize(weight).tensors, packed.tensors))
    assert torch.equal(kind.quantize(weight.mT.contiguous().mT).decode(), packed.decode())


@pytest.mark.triton
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("kind", [Nvfp4Weight, Int4Weight, *VARIANTS], ids=name_of)
@pytest.mark.parametrize("experts", [16, 2], ids=["16 rows", "64 rows"])
def test_the_loader_gives_each_value_exactly_both_ways_round(kind, experts):
    """One-hot rows pick out each column and each row of a matrix whose sides fill no tile."""
    w = kind.quantize(torch.randn(experts, 44, 144, device=DEVICE) * torch.rand(experts, 44, 1, device=DEVICE))
    ops = kernels.select("triton", w.device, HALF)
    for weight, want in ((w, w.decode(HALF)[1].T), (w.mT, w.decode(HALF)[1])):
        plan = ops.plan_tiles(
            ops.group_by_key(torch.ones(len(want), 1, dtype=torch.int64, device=DEVICE), experts), HALF
        )
        assert torch.equal(ops.matmul(plan, torch.eye(len(want), device=DEVICE, dtype=HALF), [weight]), want)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("kind", VARIANTS, ids=name_of)
@pytest.mark.slow_unless("torch")
def test_other_blocks_and_groups(kind, backend):
    """The up rows start within a block of scales, and one token would skip the sort in another format."""
    problem = Packed(kind, 9, 80, 48, 3, 2, HALF, biased=True)
    problem.assert_right(problem.solve(problem.packing(fused_experts), frozen=MATRICES, backend=backend))
    one = Packed(kind, 1, 80, 48, 3, 2, HALF)
    with torch.no_grad():
        got = one.packing(fused_experts)(**one.arguments(one.tensors), backend=backend)
    assert reference.relative_error(got, one.exact()["out"]) < TOLERANCE[HALF]


@every_format
def test_quantizing_again_keeps_the_format(kind):
    old, new = torch.randn(2, 3, 40, 160, device=DEVICE)
    packed = kind.quantize(old)
    again = packed.requantize(new)
    assert again.format == packed.format
    assert [(t.shape, t.dtype) for t in again.tensors] == [(t.shape, t.dtype) for t in packed.tensors]
    assert reference.relative_error(again.decode(), new) < (0.04 if isinstance(packed, Fp8Weight) else 0.15)


def test_int4_keeps_groups_of_one_sign_and_of_zeros():
    weight = torch.stack([torch.rand(64) + 1, -torch.rand(64) - 1, torch.zeros(64)])[None]
    assert (Int4Weight.quantize(weight).decode() - weight).abs().max() < 0.075


@pytest.mark.parametrize("kind", [Fp8Weight, Mxfp4Weight])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_every_code_is_decoded_exactly_inside_the_product(kind, dtype, backend):
    """With a one-hot activation, the output is a column of `w2`."""
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    if kind is Fp8Weight:
        w2 = kind(
            codes.masked_fill(codes % 128 == 127, 0).view(1, 8, 32).view(torch.float8_e4m3fn),
            torch.full((1, 1, 1), 0.25, device=DEVICE),
        )
    else:
        w2 = kind(codes.view(1, 8, 2, 16), codes[120:136].view(1, 8, 2))
    inter, ids = w2.shape[2], torch.zeros(w2.shape[2], 1, dtype=torch.int64, device=DEVICE)
    ops = kernels.select(backend, ids.device, dtype)
    plan = ops.plan_tiles(ops.group_by_key(ids, 8), dtype)
    assert torch.equal(
        ops.matmul(plan, torch.eye(inter, device=DEVICE, dtype=dtype), [w2[[0] * 8]]), w2.decode(dtype)[0].T
    )


def ones(*shape, dtype=torch.uint8):
    return torch.ones(shape).to(dtype)


FP8 = ones(2, 130, 32, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Fp8Weight(FP8, torch.ones(2, 1, 1)), r"scale must be \[2, 2, 1\], not \[2, 1, 1\]"),
        (lambda: Fp8Weight(FP8.float(), torch.ones(2, 2, 1)), "data must be a tensor of torch.float8_e4m3fn"),
        (lambda: Fp8Weight(FP8, None), "scale must be a tensor"),
        (lambda: Fp8Weight(FP8, torch.ones(2, 2, 1, requires_grad=True)), "packed weights are frozen"),
        (lambda: Mxfp4Weight(ones(2, 4, 3, 16), ones(2, 4, 2)), r"scales must be \[2, 4, 3\]"),
        (lambda: Mxfp4Weight(ones(2, 4, 48), ones(2, 4, 3)), r"blocks must be \[E, out, in / 32, 16\]"),
        (lambda: Mxfp4Weight.quantize(torch.ones(1, 4, 40)), "multiple of 32, not 40"),
        (lambda: Fp8Weight(FP8, torch.ones(2, 130, 1), (1, 0)), "positive integer, or -1 for the whole matrix, not 0"),
        (lambda: Nvfp4Weight.quantize(torch.ones(1, 4, 40)), "multiple of 16, not 40"),
        (lambda: Nvfp4Weight(ones(2, 130, 256), FP8, torch.ones(2, 3)), "3 values .* do not divide its 130 rows"),
        (lambda: Nvfp4Weight(ones(2, 130, 256), FP8, torch.ones(3)), r"global_scale must be \[2\], not \[3\]"),
        (lambda: Int4Weight(ones(2, 4, 48), torch.ones(2, 4, 2), group_size=32), r"scales must be \[2, 4, 3\]"),
        (
            lambda: Int4Weight(ones(2, 4, 48), torch.ones(2, 4, 3), None, ones(2, 96).int(), group_size=32),
            "zero_points must be a tensor",
        ),
        (
            lambda: (p := Packed(Int4Weight, 2, 32, 32, 2, 1)).solve(p.packing(fused_experts), precision="fp8"),
            "precision='fp8' cannot be combined with NVFP4, int4",
        ),
        (
            lambda: fused_experts(torch.ones(1, 130), torch.ones(2, 64, 130), Fp8Weight.quantize(FP8), None, None),
            "packed in the same format",
        ),
    ],
)
def test_bad_weights_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
