"""Which tensors are an expert's, whatever has been done to the module."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from ep_moe import MoE, MoEConfig
from ep_moe.layer.ownership import expert_tensors, expert_weights
from ep_moe.testing import on_ranks

CONFIG = MoEConfig(16, 8, 6, 2)


class LowRank(nn.Module):
    def __init__(self, *leading):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(*leading, 16, 2)), nn.Parameter(torch.zeros(*leading, 2, 8))

    def forward(self, weight):
        return weight + self.a @ self.b


@on_ranks(2)
def test_an_adapter_for_each_expert_is_the_experts(group):
    experts = MoE(CONFIG, group).experts
    parametrize.register_parametrization(experts, "w2", LowRank(3))
    want = {"w13", *(f"parametrizations.w2.{name}" for name in ("original", "0.a", "0.b"))}
    for module in (experts, copy.deepcopy(experts), copy.deepcopy(experts).to_empty(device="cpu").double()):
        assert expert_weights(module).keys() == want


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@on_ranks(2)
def test_a_vector_of_another_length_must_be_declared(group, kind):
    experts = MoE(CONFIG, group).experts
    experts.each, experts.common, experts.number = kind(torch.ones(3)), kind(torch.ones(16)), kind(torch.ones(()))
    with pytest.raises(ValueError, match=r"common is \[16\].*dense_parts"):
        expert_tensors(experts)
    experts.dense_parts = ("common",)
    assert expert_tensors(experts).keys() == {"w13", "w2", "each"}


@on_ranks(2)
def test_an_adapter_that_all_experts_share_must_be_declared(group):
    experts = MoE(CONFIG, group).experts
    parametrize.register_parametrization(experts, "w2", LowRank())
    with pytest.raises(ValueError, match="add its name to the module's dense_parts"):
        expert_weights(experts)
    experts.dense_parts = ("parametrizations.w2.0",)
    assert expert_weights(experts).keys() == {"w13", "parametrizations.w2.original"}
