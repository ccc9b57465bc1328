import contextlib
import functools
import math

import pytest
import torch
from hosts import CLIP, TOKENS, assert_even_loads, build, largest_error, loss, make_mesh, one_step, wrap
from jobs import failure_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from ep_moe import MoE, MoEConfig, TransportConfig, integrations, simulate
from ep_moe.training import clip_grad_norm_

HOSTS = pytest.mark.parametrize("host", ["ddp", "fsdp"])


def check_step(host, ep, backward, kind="own", ranks=4, tolerance=1e-5, change=lambda model: None, **sizes):
    change(plain := build(kind, **sizes))
    want, want_norm = one_step(plain)

    def on_rank(world):
        mesh = make_mesh(world, ep)
        change(model := build(kind, mesh.get_group("ep"), **sizes))
        model = wrap(model, host, mesh)
        backward(model, TOKENS.chunk(ranks)[world.rank()])
        assert float(clip_grad_norm_(model, CLIP)) == pytest.approx(float(want_norm), rel=tolerance)
        torch.optim.SGD(model.parameters(), lr=1).step()
        return largest_error(model, want)

    errors = simulate(on_rank, ranks)
    print(f"{host}, EP {ep}: {max(errors):.1e}")
    assert max(errors) < tolerance


def plain_backward(model, tokens):
    loss(model, tokens).backward()


@pytest.mark.slow_unless("-2-")
@HOSTS
@pytest.mark.parametrize("ep", [1, 2, 4])
@pytest.mark.parametrize("kind", ["own", "granitemoe"])
def test_a_clipped_step_equals_one_process(host, ep, kind):
    check_step(host, ep, plain_backward, kind, **({} if kind == "own" else dict(num_local_experts=8)))


@HOSTS
@pytest.mark.parametrize(("kind", "ep"), [("own", 2), ("granitemoe", 4)])
def test_no_host_sees_a_borrowed_expert(host, kind, ep):
    sizes = {} if kind == "own" else dict(num_local_experts=8)

    def backward(model, tokens):
        plain_backward(model, tokens)
        assert_even_loads(model)

    check_step(host, ep, backward, kind, transport=TransportConfig(borrow=True), **sizes)


@pytest.mark.slow_unless("-2-")
@HOSTS
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.parametrize("defer", [False, True])
def test_gradient_accumulation(host, ep, defer):
    def backward(model, tokens):
        for last, part in enumerate(tokens.chunk(2)):
            if host == "fsdp":
                model.set_requires_gradient_sync(bool(last or not defer))
            with model.no_sync() if host == "ddp" and defer and not last else contextlib.nullcontext():
                (loss(model, part) / 2).backward()

    check_step(host, ep, backward)


@HOSTS
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(host, reentrant):
    def recompute(model):
        for layer in model.layers if model.layers[0].transport else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)

    check_step(host, 2, plain_backward, change=recompute)


@HOSTS
def test_autocast(host):
    def backward(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model, tokens)
        value.backward()

    check_step(host, 2, backward, tolerance=3e-2)


@HOSTS
def test_frozen_experts_and_dense_weights_inside_an_expert_module(host):
    def freeze(model):
        model.model.layers[0].mlp.experts.gate_up_proj.requires_grad_(False)

    check_step(host, 2, plain_backward, "mixtral", change=freeze, hidden_act="prelu")


def test_ddp_with_uneven_shares():
    check_step("ddp", 4, plain_backward, experts=6)
    check_step("ddp", 4, plain_backward, experts=3)


def test_fsdp_mixed_precision():
    def on_rank(world):
        mesh = make_mesh(world, 2)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = wrap(build("own", mesh.get_group("ep")), "fsdp", mesh, mp_policy=policy)
        plain_backward(model, TOKENS.chunk(4)[world.rank()])
        assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
        return float(clip_grad_norm_(model, CLIP))

    assert simulate(on_rank, 4) == pytest.approx([float(one_step(build("own"))[1])] * 4, rel=3e-2)


TORCHRUN_CASES = pytest.mark.parametrize("case", ["ddp-1", "ddp-2", "fsdp-1", "fsdp-2"])


@pytest.mark.slow
@TORCHRUN_CASES
def test_under_torchrun(case, request):
    failure = failure_of(request, "torch_hosts.py", 2, "--device=cpu")
    assert failure is None, failure


@pytest.mark.gpu
@TORCHRUN_CASES
def test_under_torchrun_on_a_gpu(case, request):
    failure = failure_of(request, "torch_hosts.py", 2, "--device=cuda", "--share-gpu")
    assert failure is None, failure


def test_ddp_evens_out_replicas_and_leaves_the_counters_alone():
    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = build("own", mesh.get_group("ep"))
        layer = model.layers[0]
        layer.experts.w2.data.fill_(world.rank())
        model = wrap(model, "ddp", mesh)
        for _ in range(2):
            plain_backward(model, TOKENS[: world.rank() + 1])
        return layer.experts.w2.unique().item(), layer.router.load.sum().item()

    assert simulate(on_rank, 4) == [(0, 24), (1, 48), (0, 72), (1, 96)]


@pytest.mark.parametrize(("norm_type", "want"), [(2, 13), (1, 19), (math.inf, 12)])
def test_the_norm_counts_each_expert_once(norm_type, want):
    def on_rank(group):
        layer = MoE(MoEConfig(1, 1, 2, 1), group)
        layer.router.weight.grad = torch.tensor([[3.0], [0.0]])
        layer.experts.w2.grad = torch.full((1, 1, 1), [4.0, 12.0][group.rank()])
        return float(clip_grad_norm_(layer, want / 2, norm_type)), layer.experts.w2.grad.item()

    assert simulate(on_rank, 2) == [pytest.approx((want, 2)), pytest.approx((want, 6))]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda m, mesh: loss(torch.nn.parallel.DistributedDataParallel(m), TOKENS), RuntimeError, "DDP overwrites"),
        (lambda m, mesh: loss(fully_shard(m, mesh=mesh["dp"]), TOKENS), RuntimeError, "FSDP overwrites"),
        (lambda m, mesh: wrap(fully_shard(m, mesh=mesh["ep"]), "fsdp", mesh), ValueError, "before any fully_shard"),
        (lambda m, mesh: wrap(m, "ddp", mesh["ep"]), ValueError, "two named dimensions"),
        (
            lambda m, mesh: wrap(build("own"), "ddp", mesh),
            ValueError,
            "layers.0.experts was built with no group",
        ),
        (lambda m, mesh: wrap(build("own", mesh.get_group(0)), "ddp", mesh), ValueError, "is spread over the ranks"),
        (lambda m, mesh: wrap(build("own", mesh.get_group(1), experts=3), "fsdp", mesh), ValueError, "equal shares"),
        (lambda m, mesh: integrations.fsdp.shard_experts(m.head, mesh), ValueError, "Linear has no ep_moe experts"),
        (lambda m, mesh: clip_grad_norm_(m.parameters(), 1), TypeError, "pass the model"),
    ],
)
def test_misuse_is_an_error_on_every_rank(misuse, error, message):
    def on_rank(world):
        mesh = make_mesh(world, 2)
        with pytest.raises(error, match=message):
            misuse(build("own", mesh.get_group("ep")), mesh)

    simulate(on_rank, 4)
