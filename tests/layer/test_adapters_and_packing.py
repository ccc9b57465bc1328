"""`MoE` with LoRA and with packed experts, against the oracle on the merged and decoded weights."""

import pytest
import torch
from cases import assert_close
from hosts import make_mesh

from ep_moe import Fp8Weight, Int4Weight, MoE, MoEConfig, Mxfp4Weight, Nvfp4Weight, Placement, reference, simulate
from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.layer.packed import stored_packed
from ep_moe.testing import on_ranks
from ep_moe.training import load_checkpoint, save_checkpoint

CONFIG = MoEConfig(32, 32, 4, 2, expert_bias=True)
FACTORS = "w13_lora_a", "w13_lora_b", "w2_lora_a", "w2_lora_b"


def adapted(group=None, kind=None, seed=0, **options):
    torch.manual_seed(seed)
    layer = MoE(CONFIG, group, **options)
    if kind is not None:
        layer.quantize(kind)
    layer.add_lora(rank=2, alpha=3)
    return layer


@pytest.mark.parametrize("kind", [None, Mxfp4Weight])
def test_an_adapted_layer_equals_the_oracle(kind):
    layer = adapted(kind=kind)
    experts = layer.experts
    for name in ("w13_lora_b", "w2_lora_b"):
        torch.nn.init.normal_(getattr(experts, name), std=0.1)
    x = torch.randn(9, 32)
    out, routing = layer(x, return_routing=True)
    out.square().sum().backward()

    factors = {name: getattr(experts, name).detach().double().requires_grad_() for name in FACTORS}

    def merged(name):
        base = getattr(experts, name) if kind is None else stored_packed(experts, name)[0].decode()
        return base.double() + 1.5 * factors[f"{name}_lora_b"] @ factors[f"{name}_lora_a"]

    biases = dict(b13=experts.b13.double(), b2=experts.b2.double())
    weights = routing.weights.detach().double()
    want = reference.experts(x.double(), merged("w13"), merged("w2"), routing.ids, weights, **biases)
    want.square().sum().backward()
    got = {name: weight.grad for name, weight in experts.named_parameters() if weight.requires_grad}
    assert_close(got | dict(out=out), {name: f.grad for name, f in factors.items()} | dict(out=want), torch.float32)


@pytest.mark.parametrize("kind", [Fp8Weight, Mxfp4Weight, Nvfp4Weight, Int4Weight])
def test_a_packed_layer_is_near_the_plain_one_and_survives_a_cast(kind):
    layer = MoE(CONFIG)
    x = torch.randn(9, 32)
    plain = layer(x)
    layer.quantize(kind)
    packed = layer(x)
    assert 0 < reference.relative_error(packed, plain) < 0.35
    codes = layer.experts.w2_codes_0.clone()
    values = stored_packed(layer.experts, "w2")[0].decode()
    assert torch.equal(layer.bfloat16().experts.w2_codes_0, codes)
    assert torch.equal(stored_packed(layer.experts, "w2")[0].decode(), values)


@pytest.mark.parametrize("kind", [None, Fp8Weight, Nvfp4Weight, Int4Weight])
def test_training_across_ranks_equals_one_process_and_resumes(kind, tmp_path):
    batches = torch.randn(2, 2, 5, 32)  # [step, rank, tokens, hidden]

    def train(model, batches):
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=5.0)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    def on_rank(group):
        mesh = make_mesh(group, 2)
        layer = adapted(mesh.get_group("ep"), kind)
        train(DistributedDataParallel(layer, mesh), batches[:, group.rank()])
        save_checkpoint(tmp_path, layer)

    simulate(on_rank, 2)
    want = adapted(kind=kind)
    train(want, batches)
    loaded = adapted(kind=kind, seed=1)
    load_checkpoint(tmp_path, loaded)
    assert want.experts.w2_lora_b.any()
    torch.testing.assert_close(loaded.state_dict(), want.state_dict())


@on_ranks(2)
def test_replicas_get_equal_adapters_on_ranks_that_are_seeded_apart(group):
    torch.manual_seed(0)
    layer = MoE(CONFIG, group, placement=Placement([[0, 1, 2], [2, 3]]))
    torch.manual_seed(group.rank())
    layer.add_lora(2)
    copies = [None, None]
    torch.distributed.all_gather_object(copies, layer.experts.w13_lora_a[layer.local_experts.index(2)].data, group)
    assert torch.equal(*copies)


def test_what_a_layer_cannot_hold_is_refused_and_changes_nothing():
    layer = MoE(MoEConfig(32, 8, 4, 2, precision="fp8"))
    names = list(layer.state_dict())
    with pytest.raises(ValueError, match="precision='fp8' cannot be combined with LoRA"):
        layer.add_lora(2)
    with pytest.raises(ValueError, match="multiple of 32"):
        layer.quantize(Mxfp4Weight)
    with pytest.raises(TypeError, match="one of Fp8Weight, Mxfp4Weight"):
        layer.quantize("fp8")
    assert list(layer.state_dict()) == names
    assert layer.experts.w2.requires_grad

    layer = adapted(kind=Fp8Weight)
    with pytest.raises(ValueError, match="an adapter already"):
        layer.add_lora(2)
    with pytest.raises(ValueError, match="packed already"):
        layer.quantize(Fp8Weight)
    with pytest.raises(NotImplementedError, match="initialize the layer before quantize"):
        layer.reset_parameters()
