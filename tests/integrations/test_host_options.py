"""What the adapters of DeepSpeed, Megatron-Core and torchtitan share. It needs none of them installed."""

import pytest
import torch
from hosts import assert_runs_as_fused_experts

from ep_moe import AllToAll, Placement, TransportConfig, TwoLevelAllToAll
from ep_moe.integrations.host_options import HostOptions, build_runner, checked_options
from ep_moe.options import ExpertOptions
from ep_moe.testing import on_ranks


def test_a_host_takes_every_option_that_its_model_does_not_decide():
    decided_by_the_model = {"activation", "post_expert", "interleaved"}
    assert HostOptions.__annotations__.keys() == set(ExpertOptions._fields) - decided_by_the_model


@pytest.mark.parametrize(
    ("chosen", "transport", "error", "message"),
    [
        (dict(invariant=True), TransportConfig(fp8=True), ValueError, "cannot be combined with a transport with fp8"),
        (dict(precision="fp4"), TransportConfig(), ValueError, "precision must be"),
        (dict(backend="cuda"), TransportConfig(), ValueError, "backend"),
        (dict(interleaved=True), TransportConfig(), TypeError, "interleaved is no option"),
        ({}, "static", TypeError, "transport must be"),
    ],
)
def test_bad_options_are_refused(chosen, transport, error, message):
    with pytest.raises(error, match=message):
        checked_options(chosen, transport)


@pytest.mark.parametrize("chosen", [{}, dict(precision="fp8"), dict(invariant=True)], ids=str)
@on_ranks(2)
def test_the_runner_has_the_options(group, chosen):
    torch.manual_seed(group.rank())
    weights = dict(w13=torch.randn(2, 16, 16, requires_grad=True), w2=torch.randn(2, 16, 8, requires_grad=True))
    options = checked_options(chosen | dict(backend="torch"), TransportConfig())
    runner = build_runner("a host", options, TransportConfig(), 4, 2, group)
    assert_runs_as_fused_experts(lambda *call: runner(*call, **weights), weights, group, backend="torch", **chosen)


@on_ranks(2)
def test_a_placement_is_refused(group):
    transport = AllToAll(4, group, placement=Placement.contiguous(4, 2))
    with pytest.raises(NotImplementedError, match=r"a host shards .* takes no placement"):
        build_runner("a host", ExpertOptions(), transport, 4, 2, group)


@on_ranks(4)
def test_an_invariant_transport_is_chosen_for_one_expert_a_row(group, monkeypatch):
    """Two levels save bytes only where a row serves several experts of a node."""
    monkeypatch.setattr("ep_moe.transport.choice.launched_ranks_per_node", lambda _: 2)
    monkeypatch.setattr("ep_moe.transport.choice.pays_off", lambda ranks, per_node, top_k, waves: top_k > 1)
    for invariant, kind in ((False, TwoLevelAllToAll), (True, AllToAll)):
        runner = build_runner("a host", ExpertOptions(invariant=invariant), TransportConfig(), 8, 4, group)
        assert type(runner.transport) is kind
