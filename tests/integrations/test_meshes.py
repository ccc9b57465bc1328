"""Experts beside pipeline stages and tensor parallelism, and first weights on any mesh."""

import hosts
import pytest
import torch
from jobs import failure_of
from processes import ON_CPUS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ep_moe import MoE, MoEConfig, SharedExpertConfig, integrations, training
from ep_moe.testing import on_ranks

CONFIG = MoEConfig(16, 8, 4, 2, shared_expert=SharedExpertConfig(8, gated=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["first_weights", "clipped_step", "missing_pipeline_group", "resumed_step"])
def test_three_dimensions_equal_one_process(case, request):
    failure = failure_of(request, "three_dimensions.py", 8, **ON_CPUS)
    assert failure is None, failure


@pytest.mark.parametrize("placement", [Replicate(), Shard(0), Shard(1), Shard(2), Partial()], ids=str)
@on_ranks(4)
def test_a_dtensor_under_ddp(group, placement):
    """Two batches, each shared by two ranks, with lengths that two does not divide."""
    torch.manual_seed(0)
    plain = MoE(CONFIG)
    x = torch.randn(2, 3, 5, 16, requires_grad=True)
    mask = torch.rand(2, 3, 5) < 0.8
    want = plain(x, mask)
    want.square().sum().div(2).backward()
    torch.manual_seed(0)
    tp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    mesh = hosts.make_mesh(group, 4)
    layer = integrations.ddp.DistributedDataParallel(MoE(CONFIG, mesh.get_group("ep")), mesh)
    batch = group.rank() // 2
    if placement.is_partial():
        mine = DTensor.from_local(x[batch].detach() / 2, tp, [placement]).requires_grad_()
    else:
        mine = DTensor.from_local(x[batch].detach(), tp).redistribute(placements=[placement]).requires_grad_()
    out = layer(mine, mask[batch])
    assert out.placements == (Replicate() if placement.is_partial() else placement,)
    out.full_tensor().square().sum().backward()
    torch.testing.assert_close([out.full_tensor(), mine.grad.full_tensor()], [want[batch], 2 * x.grad[batch]])
    for (name, got), exact in zip(layer.module.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad, exact.grad[layer.module.local_experts if "experts" in name else ...])


@on_ranks(2)
def test_a_dtensor_needs_experts_across_its_mesh(group):
    x = DTensor.from_local(torch.randn(4, 16), init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="a group that includes all ranks of its mesh"):
        MoE(CONFIG)(x)


@pytest.mark.parametrize(("ep", "experts"), [(1, 8), (2, 8), (2, 6), (4, 4)])
@on_ranks(4)
def test_the_first_weights_are_the_same_on_any_mesh(group, ep, experts):
    mesh = hosts.make_mesh(group, ep)
    with torch.device("meta"):
        plain = hosts.Network(None, experts)
        model = hosts.Network(mesh.get_group("ep"), experts)
    state = torch.get_rng_state()
    for part in (plain, hosts.wrap(model, "fsdp", mesh)):
        training.initialize(part.to_empty(device="cpu"), seed=3)
    assert hosts.largest_error(model, plain.state_dict()) == 0
    assert not torch.equal(*(layer.experts.w2 for layer in plain.layers))
    assert torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_initialised_is_named():
    with pytest.raises(ValueError, match=r"0 is on the meta device; call model\.to_empty"):
        training.initialize(nn.Sequential(MoE(CONFIG, device="meta")))
    with pytest.raises(NotImplementedError, match="0 has tensors, but no reset_parameters"):
        training.initialize(nn.Sequential(nn.ParameterList([torch.empty(2)])))


@on_ranks(2)
def test_stages_with_the_same_names_are_refused(group, tmp_path):
    with pytest.raises(ValueError, match=r"several stages have 0\.router\.weight"):
        training.save_checkpoint(tmp_path, nn.Sequential(MoE(CONFIG)), pipeline_group=group)


@on_ranks(2)
def test_a_stage_that_ran_before_its_pipeline_was_built_still_needs_the_pipeline_group(group):
    stage = MoE(CONFIG)
    x = torch.randn(4, 16)
    stage(x)
    wrapped = PipelineStage(stage, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(wrapped, 2, loss_fn=nn.functional.mse_loss)
    if group.rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=x)
    with pytest.raises(ValueError, match="pipeline_group"):
        training.clip_grad_norm_(stage, 1.0)


@on_ranks(2)
def test_the_routers_losses_under_tensor_parallelism_have_one_processes_gradient(group):
    def gradient(x, group):
        torch.manual_seed(0)
        layer = MoE(CONFIG, group)
        _, routing = layer(x, return_routing=True)
        (routing.balance_loss(group) + routing.z_loss()).backward()
        return layer.router.weight.grad

    x = torch.randn(8, 16)
    replicated = DTensor.from_local(x, init_device_mesh("cpu", (2,)))
    torch.testing.assert_close(gradient(replicated, group), gradient(x, None))
