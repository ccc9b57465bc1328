import math
from types import SimpleNamespace

import pytest
import torch
from cases import DEVICE, GPU, HALF, assert_close

from ep_moe import swiglu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def exact(a, limit=math.inf):
    gate, up = a.double()[..., ::2].clamp(max=limit), a.double()[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def scalar(value, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


def test_example(backend):
    out = swiglu(torch.tensor([1.0, 2, 3, 4], device=DEVICE), 1.702, 7.0, backend=backend)
    assert out.tolist() == pytest.approx([2.537, 14.910], abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 35, 600), HALF), ((1, 2), torch.float32), ((0, 8), HALF), ((9, 50), torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_column_slice_and_its_gradient(backend, shape, dtype, limit):
    wide = torch.randn(*shape[:-1], shape[-1] + 6, device=DEVICE, dtype=dtype, requires_grad=True)
    a = wide[..., 3:-3]
    got, want = swiglu(a, 1.702, limit, backend=backend), exact(a, limit or math.inf)
    grad = torch.randn_like(got)
    results = [dict(out=out, grad=torch.autograd.grad(out, a, grad.to(out.dtype))[0]) for out in (got, want)]
    assert_close(*results, dtype)


def test_nan_survives_the_clamp_and_raises_the_scale_to_infinity(backend):
    a, actual = torch.tensor([math.nan, 1, 1, math.nan, 1, 1], device=DEVICE), scalar(0)
    assert swiglu(a, 1.702, 7.0, actual_scale=actual, backend=backend).isnan().tolist() == [True, True, False]
    assert actual == math.inf


@pytest.mark.parametrize(("count", "rows"), [(0, 0), (-3, 0), (13, 13), (1000, 40)])
def test_row_count(backend, count, rows):
    a, actual = torch.randn(40, 24, device=DEVICE), scalar(0)
    a[rows:] = math.nan
    out = swiglu(a.requires_grad_(), 1.702, row_count=scalar(count, torch.int32), actual_scale=actual, backend=backend)
    out.sum().backward()
    want = exact(a[:rows])
    assert_close(dict(out=out[:rows], grad=a.grad), dict(out=want, grad=torch.autograd.grad(want.sum(), a)[0]), a.dtype)
    assert actual.isfinite()


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344), (torch.float16, 65472)], ids=str)
def test_scales_and_saturation(backend, dtype, largest):
    a, actual = (4 * torch.randn(33, 70, device=DEVICE)).to(dtype), scalar(0)
    want = exact(a.float() * 0.5, 7.0)
    absmax = float(want.abs().max())
    expected = absmax / largest / 4
    options = dict(input_scale=scalar(0.5), expected_scale=scalar(expected), saturate=True, backend=backend)
    out = swiglu(a, 1.702, 7.0, actual_scale=actual, **options)
    assert out.dtype == dtype
    assert float(actual) == pytest.approx(absmax / largest, rel=1e-5)
    assert out.float().abs().max() == largest
    if GPU or backend == "torch" or dtype == torch.float16:  # the interpreter misrounds casts to fp8
        steps = torch.finfo(dtype)
        torch.testing.assert_close(
            out.double(), (want / expected).clamp(-largest, largest), rtol=0.51 * steps.eps, atol=steps.tiny
        )
    swiglu(a, 1.702, 7.0, actual_scale=actual.fill_(1e9), **options)
    assert actual == 1e9


def test_gradient_through_scales(backend):
    a, expected = torch.randn(9, 50, device=DEVICE, requires_grad=True), scalar(1e-4)
    options = dict(input_scale=scalar(3), expected_scale=expected, saturate=True, out_dtype=torch.float16)
    out = swiglu(a, 1.702, **options, backend=backend)
    expected.fill_(1)  # delayed scaling updates it before the backward
    want = (exact(3 * a) / 1e-4).clamp(-65472, 65472)
    assert (want == 65472).any()
    assert_close(*(dict(grad=torch.autograd.grad(y, a, torch.ones_like(y))[0]) for y in (out, want)), a.dtype)


def test_checksum_depends_on_bits_and_order_but_not_on_tiles(backend):
    def run(a):
        checksum = scalar(0, torch.int32)
        return swiglu(a, 1.702, checksum=checksum, backend=backend), int(checksum)

    a = torch.randn(6, 600, device=DEVICE, dtype=torch.float16)
    out, digest = run(a)
    total = sum(bits * (0x3C6EF372 * i + 1) for i, bits in enumerate(out.view(torch.int16).flatten().tolist()))
    assert digest % 2**32 == total % 2**32
    assert run(a.view(-1, 8))[1] == digest != run(a.flip(0))[1]


def test_the_call_of_triton_kernels(backend):
    a, actual = torch.randn(8, 16, device=DEVICE).to(E4M3), scalar(0)
    target = SimpleNamespace(dtype=E4M3, expected_scale=scalar(0.1), actual_scale=actual, checksum_scale=scalar(0))
    context = SimpleNamespace(inp_data=SimpleNamespace(dtype=E4M3, scale=scalar(2)), out_data=target, saturate_inf=True)
    config, offsets = SimpleNamespace(limit=1.5, flex_ctx=context), torch.tensor([0, 2, 5], device=DEVICE)
    routing = SimpleNamespace(n_expts_tot=2, expt_data=SimpleNamespace(token_offs_raw=offsets))
    want = swiglu(a[:5], 1.702, 1.5, input_scale=scalar(2), expected_scale=scalar(0.1), saturate=True, backend=backend)
    by_position = swiglu(a.view(torch.uint8), 1.702, config, routing, backend=backend)
    by_name = swiglu(a.view(torch.uint8), 1.702, precision_config=config, routing_data=routing, backend=backend)
    assert torch.equal(by_position[:5], want.view(torch.uint8))
    assert torch.equal(by_name[:5], by_position[:5])
    assert float(actual) == pytest.approx(float(exact(a[:5].float() * 2, 1.5).abs().max()) / 448, rel=1e-5)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"\[..., 2N\]"):
        swiglu(torch.ones(3), 1.0)
    with pytest.raises(ValueError, match="input_scale must be a one-element"):
        swiglu(torch.ones(4), 1.0, input_scale=torch.ones(2))
    with pytest.raises(TypeError, match="floating-point"):
        swiglu(torch.ones(4, dtype=torch.uint8), 1.0)


def test_a_second_derivative_is_refused(backend):
    a = torch.randn(3, 8, device=DEVICE, requires_grad=True)
    (slope,) = torch.autograd.grad(swiglu(a, 1.702, backend=backend).sum(), a, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((slope * a).sum(), a)
