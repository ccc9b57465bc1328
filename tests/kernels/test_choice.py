import logging

import pytest
import torch
from cases import DEVICE, HALF, Problem
from packings import VARIANTS

from ep_moe import Fp8Weight, Mxfp4Weight, fused_experts, kernels
from ep_moe.kernels import choice, torch_ops
from ep_moe.kernels.choice import Tiling, choose_gemm, prefers_matvec
from ep_moe.kernels.choice.tilings import tile_height
from ep_moe.kernels.types import Fp8Rows, Grouping, Hardware, TilePlan

H100 = Hardware(132, (9, 0))
A100 = Hardware(108, (8, 0))
EXPERTS = 4


@pytest.fixture(autouse=True)
def no_earlier_choices(monkeypatch):
    monkeypatch.setattr(choice, "_choices", {})


def plan(rows_per_expert, gpu=H100, invariant=False):
    length = int(rows_per_expert * EXPERTS)
    grouping = Grouping.empty(torch.empty(0), length, length, 1, EXPERTS)
    block_m = tile_height(length, EXPERTS, 2, gpu, ignore_batch=False)
    return TilePlan(grouping, length, EXPERTS, block_m, 1, grouping.offsets, invariant=invariant, gpu=gpu)


def plain(*shape, offset=0):
    return torch.empty(torch.Size(shape).numel() + offset, dtype=torch.bfloat16)[offset:].view(shape)


def fp8(height=512, depth=512):
    return Fp8Weight.quantize(torch.zeros(EXPERTS, height, depth))


def mxfp4():
    blocks = torch.empty(EXPERTS, 512, 16, 16, dtype=torch.uint8)
    return Mxfp4Weight(blocks, blocks[..., 0].contiguous())


ROWS = plain(8, 512)
FP8_ROWS = Fp8Rows.empty(ROWS, 8, 512, ROWS.dtype)
WEIGHT = plain(EXPERTS, 512, 512)


@pytest.mark.parametrize("operation", ["swiglu_matmul", "matmul", "swiglu_backward_matmul", "weight_gradient"])
@pytest.mark.parametrize("w", [WEIGHT, WEIGHT.mT], ids=["as it is", "transposed"])
def test_long_groups_take_the_hopper_kernels_where_there_are_some(operation, w):
    assert choose_gemm(operation, plan(500), ROWS, [w], hopper=True).family == "hopper"
    assert choose_gemm(operation, plan(500), ROWS, [w], hopper=False).family == "triton"


def test_lora_on_an_fp8_base_takes_the_hopper_kernels():
    assert choose_gemm("matmul", plan(500), FP8_ROWS, [fp8()], hopper=True, low_rank=True).family == "hopper"


@pytest.mark.parametrize(
    ("operation", "rows_per_expert", "rows", "weights", "options", "reason"),
    [
        ("matmul", 56, ROWS, [WEIGHT], {}, "groups are short"),
        ("matmul", 500, ROWS, [plain(EXPERTS, 512, 256)], {}, "shallow"),
        ("matmul", 100, ROWS, [fp8().mT], {}, "do not decode"),
        ("matmul", 500, ROWS, [plain(EXPERTS, 512, 516)], {}, "TMA cannot address"),
        ("matmul", 500, ROWS, [plain(EXPERTS, 512, 512, offset=1)], {}, "TMA cannot address"),
        ("swiglu_matmul", 500, ROWS, [WEIGHT, WEIGHT.mT], {}, "TMA cannot address"),
        ("swiglu_matmul", 500, plain(8, 512, offset=1), [WEIGHT], {}, "not aligned"),
        ("swiglu_matmul", 500, FP8_ROWS, [fp8(height=320)], {}, "no multiple of 128"),
        ("swiglu_backward_matmul", 500, FP8_ROWS, [fp8(height=160).mT], dict(quantize_result=True), "span two tiles"),
        ("weight_gradient", 500, ROWS, [plain(EXPERTS, 16, 512)], {}, "narrow"),
    ],
)
def test_the_plain_kernel_takes_the_rest_and_says_why(operation, rows_per_expert, rows, weights, options, reason):
    chosen = choose_gemm(operation, plan(rows_per_expert), rows, weights, hopper=True, **options)
    assert chosen.family == "triton"
    assert reason in chosen.reason


@pytest.mark.parametrize(
    ("rows_per_expert", "family", "block_m"),
    [
        (0.75, "hopper 4-bit matvec", 8),
        (1, "hopper 4-bit", 16),
        (24, "hopper 4-bit", 32),
        (24.25, "hopper 4-bit", 64),
        (2559.75, "hopper 4-bit", 128),
        (2560, "unpack", 0),
    ],
)
def test_mxfp4_inference_goes_by_the_rows_per_expert(rows_per_expert, family, block_m):
    chosen = choose_gemm("swiglu_matmul", plan(rows_per_expert), ROWS, [mxfp4()], hopper=True)
    assert (chosen.family, chosen.tiling.block_m) == (family, block_m)
    both = choose_gemm("four_bit_mlp", plan(rows_per_expert), ROWS, [mxfp4(), mxfp4()], hopper=True)
    assert both.family == (family if family == "hopper 4-bit" else "unfused")


@pytest.mark.parametrize(("rows", "enough", "otherwise"), [(ROWS, 384, "triton"), (FP8_ROWS, 192, "dequantize")])
def test_training_unpacks_weights_for_long_groups_unless_it_is_invariant(rows, enough, otherwise):
    def family(rows_per_expert, invariant=False):
        tiles = plan(rows_per_expert, invariant=invariant)
        return choose_gemm("swiglu_matmul", tiles, rows, [mxfp4()], hopper=True, keep_pre=True).family

    assert (family(enough - 1), family(enough)) == (otherwise, "unpack")
    assert family(2, invariant=True) == family(5000, invariant=True)


def test_the_tiles_follow_the_gpu():
    on_h100, on_a100 = (choose_gemm("matmul", plan(500, gpu), ROWS, [WEIGHT], hopper=False) for gpu in (H100, A100))
    assert on_h100.tiling == Tiling(128, 256, 64, 8, 4, persistent=True)
    assert on_a100.tiling == Tiling(128, 128, 64, 8, 3)
    assert "no TMA" in choose_gemm("matmul", plan(500, A100), ROWS, [WEIGHT], hopper=True).reason


def test_only_a_token_or_two_skip_the_sort():
    assert [prefers_matvec(tokens, 4, 64) for tokens in (1, 2, 3)] == [True, True, False]


def test_a_choice_is_made_once_for_any_token_count_and_storage(caplog):
    with caplog.at_level(logging.DEBUG, logger="ep_moe"):
        first = choose_gemm("matmul", plan(100), ROWS, [WEIGHT], hopper=True)
        assert choose_gemm("matmul", plan(3000), plain(70, 512), [WEIGHT.clone()], hopper=True) is first
    assert kernels.choices_made() == [first]
    assert caplog.messages == [str(first)]
    assert str(first).startswith("matmul of bfloat16 rows with plain [4, 512, 512]: hopper (tiles of 128 x 256 x 64")


@pytest.mark.triton
def test_a_call_reports_what_it_chose():
    for tokens in (1, 9):
        problem = Problem(tokens, 32, 16, 4, 2, HALF)
        with torch.no_grad():
            fused_experts(**problem.arguments(problem.tensors), backend="triton")
    assert [(made.form.operation, made.family) for made in kernels.choices_made()] == [
        ("swiglu_matvec", "matvec"),
        ("matvec_sum", "matvec"),
        ("swiglu_matmul", "triton"),
        ("matmul", "triton"),
    ]


@pytest.mark.triton
def test_weights_that_move_to_an_unaligned_address_are_still_read_right():
    """A host that keeps its parameters in one flat buffer may put a weight anywhere."""
    problem = Problem(9, 32, 16, 4, 2, HALF)
    problem.check("triton")
    arguments = problem.arguments(problem.tensors)
    want = fused_experts(**arguments, backend="triton")
    for name in ("w13", "w2"):
        flat = torch.empty(arguments[name].numel() + 1, dtype=HALF, device=DEVICE)
        arguments[name] = flat[1:].view_as(arguments[name]).copy_(arguments[name])
    torch.testing.assert_close(fused_experts(**arguments, backend="triton"), want)
    assert {w.aligned for made in kernels.choices_made() for w in made.form.weights} == {True, False}


def test_the_torch_backend_has_every_operation():
    protocols = kernels.Kernels.__mro__
    operations = {name for protocol in protocols for name in vars(protocol) if not name.startswith("_")}
    assert len(operations) > 30
    assert operations <= set(vars(torch_ops))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("nvfp4 gate and up", "hopper 4-bit"),
        ("int4 symmetric", "hopper 4-bit"),
        ("int4 channels", "hopper 4-bit"),
        ("int4 in 24s", "triton"),
        ("int4 reordered", "triton"),
        ("mxfp8", "triton"),
    ],
)
def test_other_formats_decode_in_registers_if_their_groups_suit(name, family):
    (variant,) = [variant for variant in VARIANTS if variant.name == name]
    weight = variant.quantize(torch.ones(1, 64, 256))
    assert choose_gemm("matmul", plan(8), ROWS, [weight], hopper=True).family == family
