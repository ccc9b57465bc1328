"""Ranks that do not make the same calls, or of which one fails: an error on all, and never another layer's experts."""

import copy

import pytest
import torch
from cases import DEVICE
from processes import PROGRAMS, succeeded, torchrun

from ep_moe import MoE, MoEConfig, expert_parallel
from ep_moe.testing import on_ranks

CONFIG = MoEConfig(16, 8, 4, 2)


def out_of_step():
    return pytest.raises((ValueError, RuntimeError), match="out of step")


def two_layers(group, kind, how):
    transport = kind(4, group) if how == "sharing a transport" else kind
    first = MoE(CONFIG, group, transport=transport, device=DEVICE)
    return [first, copy.deepcopy(first) if how == "a copy" else MoE(CONFIG, group, transport=transport, device=DEVICE)]


@pytest.mark.parametrize("how", ["built apart", "sharing a transport", "a copy"])
@on_ranks(2)
def test_layers_called_in_another_order(group, kind, how):
    layers, x = two_layers(group, kind, how), torch.randn(3, 16, device=DEVICE)
    for layer in layers:
        layer(x)
    with out_of_step():
        layers[group.rank()](x)


@on_ranks(2)
def test_functions_called_in_another_order(group, kind):
    layers, x = two_layers(group, kind, "built apart"), torch.randn(3, 16, device=DEVICE)
    experts, routing = layers[group.rank()].experts, layers[0].router(x)
    with out_of_step():
        expert_parallel(x, experts.w13, experts.w2, routing.ids, routing.weights, experts.transport)


@pytest.mark.parametrize("kind", ["static"], indirect=True)  # whose transfers all have one size, and so pair up
@on_ranks(2)
def test_backwards_run_in_another_order(group, kind):
    layers, x = two_layers(group, kind, "built apart"), torch.randn(3, 16, device=DEVICE)
    losses = [layer(x).sum() for layer in layers]
    losses.pop(group.rank()).backward()
    losses.pop().backward()
    with out_of_step():
        layers[0](x)


@on_ranks(2)
def test_the_group_outlives_such_an_error(group):
    torch.manual_seed(0)
    whole, x = MoE(CONFIG), torch.randn(3, 16)
    torch.manual_seed(0)
    layers = [MoE(CONFIG, group), MoE(CONFIG, group)]
    with out_of_step():
        layers[group.rank()](x)
    torch.testing.assert_close(layers[0](x), whole(x))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, ZeroDivisionError])
@on_ranks(2)
def test_a_failure_before_the_dispatch_keeps_its_type(group, error):
    def fail(*_):
        if group.rank() == 1:
            raise error("in the router")

    layer, x = MoE(CONFIG, group), torch.randn(3, 16)
    want = layer(x)
    elsewhere = ValueError if error is ZeroDivisionError else torch.OutOfMemoryError
    with layer.router.register_forward_pre_hook(fail), pytest.raises([elsewhere, error][group.rank()], match="router"):
        layer(x)
    assert torch.equal(layer(x), want)


@pytest.mark.slow
def test_a_retry_after_running_out_of_memory_in_the_experts():
    report = succeeded(torchrun(2, PROGRAMS / "out_of_memory.py", timeout=120))
    assert report.count("retried after all failed") == report.count("stopped after one failed") == 2
