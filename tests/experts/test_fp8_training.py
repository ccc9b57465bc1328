"""`precision="fp8"`, against fp64 with no rounding, and against the recipe written out in fp64."""

import functools
import random

import pytest
import torch
from cases import DEVICE, FORMS, GPU, HALF, Problem
from transport.test_waves import assert_same_bits, quick_kinds, solve
from transports import with_room

from ep_moe import (
    Fp8Weight,
    LoraWeight,
    MoE,
    MoEConfig,
    Placement,
    SharedExpertConfig,
    TransportConfig,
    cli,
    expert_parallel,
    fused_experts,
    kernels,
    reference,
    simulate,
)

in_fp8 = functools.partial(fused_experts, precision="fp8")
across_ranks = functools.partial(expert_parallel, precision="fp8")


def errors(got, want):
    assert got.keys() == want.keys()
    return {name: reference.relative_error(got[name], want[name]) for name in want}


def by_the_recipe(problem):
    """Each GEMM's operands rounded by the oracle's own code, one expert at a time."""
    x, ids, weights, grad, w13, w2 = (problem[name] for name in ("x", "ids", "weights", "grad", "w13", "w2"))
    rounded = reference.through_fp8
    x, grad = rounded(x.double()), rounded(grad.double())

    def in_blocks(*matrices):
        return [Fp8Weight.quantize(matrix[None]).decode()[0].double() for matrix in matrices]

    found = {name: torch.zeros_like(problem[name]).double() for name in ("x", "weights", "w13", "w2")}
    found["out"] = torch.zeros_like(x)
    for e, (up, down) in enumerate(map(in_blocks, w13, w2)):
        tokens, k = (ids == e).nonzero(as_tuple=True)
        pre, weight = (x[tokens] @ up.T).requires_grad_(), weights[tokens, k, None].double()
        gate, linear = pre.chunk(2, 1)
        act, grad_act = torch.nn.functional.silu(gate) * linear, grad[tokens] @ down
        (grad_pre,), act = torch.autograd.grad(act, pre, grad_act * weight), act.detach()
        found["out"][tokens] += weight * (rounded(act) @ down.T)
        found["x"][tokens] += rounded(grad_pre) @ up
        found["weights"][tokens, k] = (grad_act * act).sum(1)
        found["w13"][e] = torch.mm(*in_blocks(grad_pre.T, x[tokens]))
        found["w2"][e] = torch.mm(*in_blocks(grad[tokens].T, weight * act))
    return found


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("inter", [128, 72])
def test_it_follows_the_recipe(backend, inter):
    problem = Problem(20, 136, inter, 3, 2)
    found = errors(problem.solve(in_fp8, backend=backend), by_the_recipe(problem))
    assert max(found.values()) < 5e-3, found  # a few values round the other way


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("form", ["stacked", "paired-transposed", "gpt-oss"])
def test_every_gradient_is_within_a_tenth(backend, form):
    problem = Problem(24, 144, 160, 2, 2, HALF, **FORMS[form])
    problem["ids"][3] = -1
    found = errors(problem.solve(in_fp8, backend=backend), problem.exact())
    assert 0.01 < max(found.values()) < 0.1, found


@pytest.mark.usefixtures("poisoned_memory")
def test_the_weights_gradients_over_several_blocks_of_rows(backend):
    """Groups of 128 rows, none, 129 and 3, with rows and columns of very different sizes."""
    ids = torch.tensor([0, 2, 3], device=DEVICE).repeat_interleave(torch.tensor([128, 129, 3], device=DEVICE))
    sizes = torch.logspace(0, -3, 136, device=DEVICE) * torch.logspace(-4, 4, 260, device=DEVICE)[:, None]
    rows, tokens = (torch.randn(260, 136, device=DEVICE) * sizes for _ in range(2))
    ops, got = kernels.select(backend, ids.device, rows.dtype), rows.new_empty(4, 136, 136)
    plan = ops.plan_tiles(ops.group_by_key(ids[:, None], 4), rows.dtype)
    ops.weight_gradient(plan, rows, ops.quantize_rows(tokens), got)
    for expert, found in enumerate(got):
        want = rows[ids == expert].double().T @ tokens[ids == expert].double()
        assert max(map(reference.relative_error, found, want)) < 0.15
        assert max(map(reference.relative_error, found.T, want.T)) < 0.15


@pytest.mark.triton
def test_rows_may_come_rounded_and_in_halves():
    """Hopper's backward hands them over like that, also to a plain kernel that takes over from its own."""
    from ep_moe.kernels.triton_ops.gemm.fp8_weight_gradient import quantize_columns

    ids, rows = torch.randint(2, (150, 1), device=DEVICE), torch.randn(150, 256, device=DEVICE)
    ops, (got, want) = kernels.select("triton", ids.device, rows.dtype), rows.new_empty(2, 2, 128, 32)
    plan, tokens = ops.plan_tiles(ops.group_by_key(ids, 2), rows.dtype), ops.quantize_rows(rows[:, :32])
    ops.weight_gradient(plan, quantize_columns(plan, rows).chunk(2, dim=1)[1], tokens, got)
    ops.weight_gradient(plan, rows[:, 128:], tokens, want)
    assert torch.equal(got, want)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**-24, 2.0**40])
def test_the_gradients_scale_changes_nothing_else(backend, scale):
    problem = Problem(8, 128, 128, 2, 2)
    want = problem.solve(in_fp8, backend=backend)
    problem["grad"] *= scale
    got = problem.solve(in_fp8, backend=backend)
    assert all(torch.equal(got[name], want[name] * scale) for name in want.keys() - {"out"})


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_and_frozen_tensors(seed):
    draw = random.Random(seed)
    problem = Problem(draw.randint(30, 60), draw.randint(40, 300), draw.randint(40, 200), 4, 2, torch.bfloat16)
    frozen = draw.sample(["x", "weights", "w13", "w2"], draw.randint(0, 3))
    got = problem.solve(in_fp8, frozen=frozen, backend="torch")
    assert max(errors(got, problem.exact(frozen=frozen)).values()) < 0.1


def test_weights_round_alike_in_either_orientation(backend):
    w = torch.randn(2, 200, 136, device=DEVICE) * torch.logspace(-6, 2, 136, device=DEVICE)
    w[1, :128] = 0
    quantize = kernels.select(backend, w.device, w.dtype).quantize_weight
    assert torch.equal(quantize(w).decode(), quantize(w.mT).decode().mT)
    assert reference.relative_error(quantize(w).decode(), Fp8Weight.quantize(w).decode()) < 2e-3


@pytest.mark.triton
@pytest.mark.usefixtures("poisoned_memory")
def test_rounding_beside_a_gemm_changes_no_bit(monkeypatch):
    from ep_moe.kernels.triton_ops.gemm import tiles

    tables, fill = [], tiles._fill
    monkeypatch.setattr(tiles, "_fill", lambda plan: tables.append(plan) or fill(plan))
    problem = Problem(*(8192, 1024, 512, 16, 4) if GPU else (720, 16, 160, 1, 1), HALF)

    def with_share(share):
        tables.clear()
        monkeypatch.setattr(tiles, "_LARGEST_SHARE", share)
        return problem.solve(in_fp8, backend="triton"), len(tables)

    (got, beside), (want, alone) = with_share(0.5), with_share(0)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert beside == alone + 3  # each GEMM that leaves room has a table of its own


def test_the_forward_is_that_of_the_packed_weights_and_never_stale():
    x, w13, w2, ids, weights = map(Problem(5, 64, 32, 4, 2).tensors.get, ("x", "w13", "w2", "ids", "weights"))
    for _ in range(2):
        packed = fused_experts(x, Fp8Weight.quantize(w13), Fp8Weight.quantize(w2), ids, weights, backend="torch")
        assert torch.equal(in_fp8(x, w13, w2, ids, weights, backend="torch"), packed)
        w2.data.normal_()  # as a host's optimizer may, with no new version


def test_less_is_kept_for_the_backward():
    problem, kept = Problem(64, 256, 32, 4, 2, torch.bfloat16), {}
    for precision in ("full", "fp8"):
        sizes = kept[precision] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=sizes: s.append(t.nbytes) or t, lambda t: t):
            problem.solve(fused_experts, precision=precision, backend="torch")
    assert sum(kept["full"]) - sum(kept["fp8"]) == 64 * (2 * 256 - 256 - 16)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("options", [{}, dict(chunks=2, placement=Placement([[3, 0, 1], [2, 3]]))])
def test_ranks_equal_one_device(kind, options):
    problem = Problem(14, 136, 40, 4, 3, biased=True)
    got = problem.solve_on_ranks([9, 5], "torch", with_room(kind, 9, **options), precision="fp8")
    found = errors(got, problem.solve(in_fp8, backend="torch"))
    if options:  # a chunk or a redundant expert has only some of the rows, which then share other scales
        exact = errors(got, problem.exact())
        assert max(exact[name] for name in ("w13", "w2")) < 0.1
        del found["w13"], found["w2"]
    assert max(found.values()) < 2e-3


@quick_kinds
@pytest.mark.usefixtures("poisoned_memory")
def test_waves_change_no_bit_and_both_dispatches_are_halved(kind):
    problem = Problem(12, 256, 16, 8, 3, torch.bfloat16)
    got, want = (solve(problem, kind, [7, 5], across_ranks, waves=count) for count in (3, 1))
    assert_same_bits(got, want)
    assert got[0][1].bytes < 0.8 * solve(problem, kind, [7, 5])[0][1].bytes


@pytest.mark.parametrize("ranks", [0, 1])
@pytest.mark.parametrize("transport", [TransportConfig(), TransportConfig("static", 9)], ids=["exact", "static"])
def test_a_compiled_layer_under_autocast(ranks, transport):
    config = MoEConfig(64, 32, 4, 2, shared_expert=SharedExpertConfig(8), transport=transport, precision="fp8")

    def on_rank(group):
        layer, x, results = MoE(config, group, device=DEVICE), torch.randn(9, 64, device=DEVICE), []
        for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
            with torch.autocast(DEVICE, torch.bfloat16):
                out = run(x)
            results.append([out, *torch.autograd.grad(out.float().square().sum(), list(layer.experts.parameters()))])
        torch.testing.assert_close(*results, rtol=0, atol=0)

    simulate(on_rank, ranks) if ranks else on_rank(None)


def test_a_bounded_transport_keeps_the_same_rows():
    problem, static = Problem(16, 64, 32, 8, 1), functools.partial(TransportConfig, "static", 4)

    def on_rank(group):
        x, grads = problem["x"].chunk(4)[group.rank()], []
        for transport in (static(), static(max_imbalance=3.5)):
            torch.manual_seed(0)
            layer = MoE(MoEConfig(64, 32, 8, 1, precision="fp8"), group, transport=transport, device=DEVICE)
            grads.append(torch.autograd.grad(layer(x).sum(), layer.experts.w13))
        torch.testing.assert_close(*grads, rtol=0, atol=0)

    simulate(on_rank, 4)


def test_it_can_be_invariant(backend):
    problem = Problem(20, 128, 128, 2, 2, HALF)
    run = functools.partial(in_fp8, w13=problem["w13"], w2=problem["w2"], invariant=True, backend=backend)
    whole, one = (run(**{name: problem[name][start:] for name in ("x", "ids", "weights")}) for start in (0, 19))
    assert torch.equal(whole[19:], one)


def test_the_command_checks_it(tmp_path):
    sizes = "hidden_size = 128\nintermediate_size = 64\nnum_experts = 4\ntop_k = 2\n"
    (config := tmp_path / "layer.toml").write_text(f'{sizes}precision = "FP8"\n')
    assert cli.main(["check", str(config), "--ranks=2"]) == 0


def test_refusals(kind):
    problem = Problem(4, 32, 32, 4, 2)
    x, w13, w2, ids, weights = map(problem.tensors.get, ("x", "w13", "w2", "ids", "weights"))
    with pytest.raises(ValueError, match="precision must be 'full' or 'fp8', not 'bf16'"):
        MoEConfig(8, 8, 2, 2, precision="bf16")
    with pytest.raises(ValueError, match="cannot be combined with LoRA"):
        in_fp8(x, w13, LoraWeight(w2, w2[:, :4], w2[..., :4]), ids, weights)
    with pytest.raises(ValueError, match="precision='fp8' cannot be combined with a"):
        in_fp8(x, w13, w2, ids, weights, activation=lambda pre: pre[:, ::2])

    def on_rank(group):
        tensors, transport = problem.share(group, [2, 2], functools.partial(kind, fp8=True))
        with pytest.raises(ValueError, match="disagree on fp8_precision"):
            problem.solve(expert_parallel, tensors, transport=transport, precision=("full", "fp8")[group.rank()])

    simulate(on_rank, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["stacked", "paired", "gpt-oss"])
@pytest.mark.parametrize("tokens", [40, 200, 3000])
def test_many_tiles_a_program(form, tokens):
    problem = Problem(tokens, 1024, 512, 16, 4, HALF, **FORMS[form])
    got = problem.solve(in_fp8)
    assert max(errors(got, problem.exact()).values()) < 0.1
    assert max(errors(got, problem.solve(in_fp8, backend="torch")).values()) < 0.03
