"""`LoraWeight` against the oracle on merged weights."""

import functools
import random

import pytest
import torch
from cases import FORMS, HALF, TOLERANCE, Problem, assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ep_moe import (
    AllToAll,
    Fp8Weight,
    Int4Weight,
    LoraWeight,
    Mxfp4Weight,
    Nvfp4Weight,
    Placement,
    fused_experts,
    reference,
)

BASES = "w13", "gate", "up", "w2"


class Adapted(Problem):
    """`ranks` gives the rank of each base that has an adapter. With `paired`, one for "w13" spans gate and up."""

    def __init__(self, T, H, I, E, K, dtype=torch.float32, *, ranks, packed=None, **options):
        super().__init__(T, H, I, E, K, dtype, **options)
        self.packed = {
            name: packed.quantize(self.tensors.pop(name)) for name in BASES if packed and name in self.tensors
        }
        for name, rank in ranks.items():
            rows, columns = dict(w13=(getattr(options.get("activation"), "parts", 2) * I, H), w2=(H, I)).get(
                name, (I, H)
            )
            self[f"{name}.a"] = (torch.randn(E, rank, columns) * columns**-0.5).to(dtype)
            self[f"{name}.b"] = (torch.randn(E, rows, rank) * rank**-0.5).to(dtype)

    def arguments(self, tensors):
        is_oracle = tensors["x"].dtype != self.dtype
        tensors = tensors | {name: w.decode(torch.float64) if is_oracle else w for name, w in self.packed.items()}

        def adapt(name, base):
            if f"{name}.a" not in tensors:
                return base
            a, b = tensors.pop(f"{name}.a"), tensors.pop(f"{name}.b")
            if not is_oracle:
                return LoraWeight(base, a, b, 0.75)
            return (torch.cat(base, 1) if isinstance(base, tuple) else base) + 0.75 * b @ a

        pair = tuple(adapt(name, tensors.pop(name)) for name in ("gate", "up") if name in tensors)
        weights = dict(w13=adapt("w13", pair or tensors["w13"]), w2=adapt("w2", tensors["w2"]))
        return super().arguments(tensors | weights)


@pytest.mark.parametrize("form", ["stacked", "paired", "gpt-oss"])
def test_outputs_and_all_gradients(backend, form):
    Adapted(19, 40, 24, 3, 2, ranks=dict(w13=3, w2=20), **FORMS[form]).check(backend)


@pytest.mark.triton
def test_large_tiles():
    Adapted(150, 64, 136, 2, 1, HALF, ranks=dict(w13=72, w2=8)).check("triton")


@pytest.mark.parametrize("ranks", [dict(w2=1), dict(gate=2), dict(up=16), dict(gate=3, up=5, w2=2)], ids=str)
def test_any_of_the_projections(ranks):
    Adapted(19, 40, 24, 3, 2, ranks=ranks, paired=True, biased=True).check("torch")


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_and_frozen_parts(seed):
    draw = random.Random(seed)
    sizes = draw.randint(0, 40), draw.randint(1, 50), draw.randint(1, 50), draw.randint(2, 5), 2
    ranks = {name: draw.randint(1, 40) for name in draw.sample(["w13", "w2"], draw.randint(1, 2))}
    problem = Adapted(*sizes, ranks=ranks, **FORMS[draw.choice(list(FORMS))])
    problem["ids"][::3, 0] = -1
    names = [name for name in problem.tensors if name not in ("ids", "grad")]
    frozen = draw.sample(names, draw.randrange(len(names)))
    got = problem.solve(fused_experts, frozen=frozen, backend="auto")
    assert_close(got, problem.exact(frozen=frozen), problem.dtype)


@pytest.mark.parametrize(
    ("packed", "tolerance"),
    [*((kind, TOLERANCE[HALF]) for kind in (Mxfp4Weight, Nvfp4Weight, Int4Weight)), (Fp8Weight, 0.08)],
)
def test_a_packed_base(backend, packed, tolerance):
    """fp8 rounds the activations too."""
    problem = Adapted(9, 128, 64, 2, 2, HALF, ranks=dict(w13=4, w2=4), packed=packed)
    got, want = problem.solve(fused_experts, backend=backend), problem.exact()
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("packed", [None, Fp8Weight, Mxfp4Weight])
def test_a_fresh_adapter_changes_nothing(packed):
    problem = Adapted(19, 64, 32, 3, 2, ranks=dict(w13=4, w2=4), packed=packed)
    problem["w13.b"].zero_(), problem["w2.b"].zero_()
    arguments = problem.arguments(problem.tensors)
    bases = {name: arguments[name].base for name in ("w13", "w2")}
    assert torch.equal(fused_experts(**arguments, backend="torch"), fused_experts(**arguments | bases, backend="torch"))


def test_the_callers_own_activation():
    problem = Adapted(19, 40, 24, 3, 2, ranks=dict(w13=3, w2=5), biased=True)
    got = problem.solve(fused_experts, activation=lambda pre: torch.nn.functional.silu(pre[:, :24]) * pre[:, 24:])
    assert_close(got, problem.exact(), problem.dtype)


def test_across_ranks(kind):
    problem = Adapted(19, 16, 8, 4, 2, ranks=dict(w13=3, w2=5))
    assert_close(problem.solve_on_ranks([12, 0, 7], "auto", kind), problem.exact(), problem.dtype)


def test_with_replicas_and_chunks():
    problem = Adapted(19, 16, 8, 4, 2, ranks=dict(w13=3, w2=5))
    kind = functools.partial(AllToAll, chunks=2, placement=Placement.contiguous(4, 2, spare_slots=2))
    assert_close(problem.solve_on_ranks([12, 7], "auto", kind), problem.exact(), problem.dtype)


def test_compiled():
    problem = Adapted(19, 16, 8, 4, 2, ranks=dict(w13=3, w2=5))
    got = problem.solve(torch.compile(fused_experts, fullgraph=True, backend="aot_eager"))
    assert_close(got, problem.exact(), problem.dtype)


def test_an_fp32_adapter_on_a_half_base():
    problem = Adapted(19, 40, 24, 3, 2, torch.bfloat16, ranks=dict(w13=3, w2=5))
    problem.tensors |= {name: t.float() for name, t in problem.tensors.items() if "." in name}
    got = problem.solve(fused_experts)
    assert got["w2.a"].dtype == torch.float32
    assert_close(got, problem.exact(), torch.bfloat16)


def test_the_sum_is_never_built():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not function.is_view:
                self.size = max(self.size, out.numel())
            return out

    problem = Adapted(4, 256, 256, 2, 2, ranks=dict(w13=4, w2=4))
    with Largest() as largest:
        problem.solve(fused_experts, frozen=BASES)
    assert 0 < largest.size < problem["w2"][0].numel()


@pytest.mark.parametrize(
    ("a", "b", "scale", "message"),
    [
        (torch.ones(2, 3, 5), torch.ones(2, 4, 2), 1.0, r"must be \[2, r, 5\] and \[2, 4, r\]"),
        (torch.ones(6, 5), torch.ones(4, 6), 1.0, r"not \[6, 5\] and \[4, 6\]"),
        (torch.ones(2, 0, 5), torch.ones(2, 4, 0), 1.0, "r > 0"),
        (torch.ones(2, 3, 5).long(), torch.ones(2, 4, 3), 1.0, "a must be a floating-point tensor"),
        (torch.ones(2, 3, 5), torch.ones(2, 4, 3, device="meta"), 1.0, "b is on meta"),
        (torch.ones(2, 3, 5), torch.ones(2, 4, 3), torch.ones(()), "scale must be a number"),
    ],
)
def test_an_adapter_that_does_not_fit(a, b, scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LoraWeight(torch.ones(2, 4, 5), a, b, scale)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "rank"), [(3, 16), (40, 8), (3000, 16), (3000, 72)])
def test_many_tiles_a_program(form, tokens, rank):
    problem = Adapted(tokens, 1024, 448, 16, 4, torch.bfloat16, ranks=dict(w13=rank, w2=rank), **FORMS[form])
    problem["ids"][problem["ids"] == 5] = -1
    problem.check("triton")


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 32])
def test_the_widest_tiles_of_the_adapters_gradients(rank):
    Adapted(2000, 2048, 768, 64, 4, HALF, ranks=dict(w13=rank, w2=rank)).check("triton")


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "form"), [(16, "stacked"), (80, "paired")])
def test_an_fp8_base_with_many_rows(rank, form):
    problem = Adapted(3000, 1024, 384, 5, 2, HALF, ranks=dict(w13=rank, w2=rank), packed=Fp8Weight, **FORMS[form])
    got, want = (problem.solve(fused_experts, backend=backend) for backend in ("auto", "torch"))
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < 0.02, errors
