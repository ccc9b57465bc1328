"""PEFT's LoRA on our experts, beside plain PEFT on transformers' eager ones."""

import copy
import pickle

import pytest
import torch
from hosts import CLIP, TOKENS, loss, make_mesh, wrap
from torch.nn.parallel import DistributedDataParallel

from ep_moe import MoE, MoEConfig, Placement, integrations, reference, simulate
from ep_moe.training import LoadMeter, clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
quantized = pytest.importorskip("quantized_folders")
ours = integrations.transformers
MATRICES = ["experts.gate_up_proj", "experts.down_proj"]


def lora(**changes):
    settings = dict(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=MATRICES, init_lora_weights=False)
    return peft.LoraConfig(**settings | changes)


def tiny(family="qwen3_moe"):
    torch.manual_seed(0)
    return families.tiny_model(family, num_hidden_layers=2)


def adapted(model, **changes):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(**changes))


def assert_same_logits(model, plain, tolerance=1e-5):
    with torch.no_grad():
        assert reference.relative_error(model(TOKENS).logits, plain(TOKENS).logits) < tolerance


def step(model, tokens, clip=clip_grad_norm_):
    loss(model, tokens).backward()
    assert clip(model, CLIP) > CLIP
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.zero_grad()
    return model


def plain_step(model):
    return step(model, TOKENS, lambda model, norm: torch.nn.utils.clip_grad_norm_(model.parameters(), norm))


def assert_saved(folder, want, family="qwen3_moe"):
    got = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(tiny(family), folder))
    torch.testing.assert_close(got, peft.get_peft_model_state_dict(want), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", {}), ("gpt_oss", {}), ("mixtral", dict(target_parameters=MATRICES[1:], use_rslora=True))],
)
def test_one_device(family, changes, monkeypatch):
    plain, model = adapted(tiny(family), **changes), tiny(family)
    model.set_experts_implementation("ep_moe")
    model = adapted(model, **changes)
    loss(plain, TOKENS).backward()
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # which would build W + BA
    loss(model, TOKENS).backward()
    got, want = ({name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, plain))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("host", "ep", "family"), [("ddp", 4, "qwen3_moe"), ("ddp", 2, "gpt_oss"), ("fsdp", 2, "gpt_oss")]
)
def test_train_save_merge_and_export(host, ep, family, tmp_path):
    want = plain_step(adapted(tiny(family)))

    def on_rank(world):
        mesh = make_mesh(world, ep)
        model = adapted(ours.parallelize(tiny(family), mesh.get_group("ep")))
        wrapped = step(wrap(model, host, mesh), TOKENS.chunk(4)[world.rank()])
        model.save_pretrained(tmp_path / "saved")
        ours.export(wrapped, tmp_path / "exported")
        ours.export(model.merge_and_unload(), tmp_path / "merged")

    simulate(on_rank, 4)
    assert_saved(tmp_path / "saved", want, family)
    assert_saved(tmp_path / "exported", want, family)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), want)


@pytest.mark.parametrize("way", ["from_pretrained", "low_cpu_mem_usage", "before parallelize"])
def test_a_plain_adapter_loads(way, tmp_path):
    (want := adapted(tiny())).save_pretrained(tmp_path)

    def on_rank(group):
        if way == "before parallelize":
            model = ours.parallelize(peft.PeftModel.from_pretrained(tiny(), tmp_path), group)
        else:
            base = ours.parallelize(tiny(), group, placement=Placement.contiguous(6, 2, spare_slots=2))
            model = peft.PeftModel.from_pretrained(base, tmp_path, low_cpu_mem_usage=way != "from_pretrained")
        assert_same_logits(model, want)
        assert_same_logits(copy.deepcopy(model), want)
        model.save_pretrained(tmp_path / "again")

    simulate(on_rank, 2)
    assert_saved(tmp_path / "again", want)


def test_transformers_own_loader_names_the_remedy(tmp_path):
    adapted(tiny()).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"with peft\.PeftModel\.from_pretrained"):
        simulate(lambda group: ours.parallelize(tiny(), group).load_adapter(str(tmp_path)), 2)


@pytest.mark.parametrize("family", ["nemotron_h", "gemma4_text"], ids=["no gate", "another activation"])
def test_experts_that_are_not_fused(family):
    def build():
        torch.manual_seed(0)
        return families.tiny_model(family)

    targets = dict(target_modules=[], target_parameters=[*MATRICES, "experts.up_proj"])
    want = plain_step(adapted(build(), **targets))

    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = adapted(ours.parallelize(build(), mesh.get_group("ep")), **targets)
        assert_same_logits(step(wrap(model, "ddp", mesh), TOKENS.chunk(2)[world.rank()]), want, 1e-4)

    simulate(on_rank, 2)


def test_switching_stacking_and_unmerging():
    def moves(model):
        model.add_adapter("second", lora(r=2))
        yield model.set_adapter("second")
        yield model.base_model.set_adapter(["default", "second"])
        with model.disable_adapter():
            yield
        yield model.merge_adapter()
        yield model.unmerge_adapter()
        yield model.delete_adapter("default")

    def logits(model):
        return [model(TOKENS).logits.detach() for _ in moves(model)]

    want = logits(adapted(tiny()))
    for got in simulate(lambda group: logits(adapted(ours.parallelize(tiny(), group))), 2):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_packed_base_stays_packed(family, tmp_path):
    """fp8 rounds the activations too."""
    fp8, base = family != "gpt_oss", tmp_path / "base"
    quantized.write_fp8(base, family) if fp8 else quantized.write_mxfp4(base)
    start = adapted(quantized.dequantized(base, fp8))
    want = plain_step(copy.deepcopy(start))

    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = adapted(ours.from_pretrained(base, mesh.get_group("ep"), dtype=torch.float32))
        step(wrap(model, "ddp", mesh), TOKENS.chunk(2)[world.rank()])
        assert not any(name.endswith("_proj") for name, _ in model.named_parameters())
        model.save_pretrained(tmp_path / "adapter")
        with pytest.raises(NotImplementedError, match="use merge_and_unload"):
            model.base_model.model.model.layers[-1].mlp.experts.merge()
        ours.export(model.merge_and_unload(), tmp_path / "merged")

    simulate(on_rank, 2)
    got = peft.PeftModel.from_pretrained(quantized.dequantized(base, fp8), tmp_path / "adapter")
    before, after, wanted = (
        torch.cat([w.flatten() for w in peft.get_peft_model_state_dict(m).values()]) for m in (start, got, want)
    )
    assert (after - wanted).norm() / (wanted - before).norm() < (0.3 if fp8 else 1e-3)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), got, 1e-4)


def test_rebalancing_and_a_checkpoint_of_the_adapter_alone(tmp_path):
    want = plain_step(plain_step(adapted(tiny())))

    def first(world):
        mesh, placement = make_mesh(world, 2), Placement.contiguous(6, 2, spare_slots=2)
        model = adapted(ours.parallelize(tiny(), mesh.get_group("ep"), placement=placement))
        wrapped, meter = wrap(model, "ddp", mesh), LoadMeter(model)
        step(wrapped, TOKENS.chunk(2)[world.rank()])
        rebalance(model, {name: Placement([[5, 4, 3, 0], [0, 1, 2, 3]]) for name in meter.take()})
        save_checkpoint(tmp_path, step(wrapped, TOKENS.chunk(2)[world.rank()]), trainable_only=True)

    def second(group):
        load_checkpoint(tmp_path, model := adapted(ours.parallelize(tiny(), group)), trainable_only=True)
        assert_same_logits(model, want)
        with pytest.raises(ValueError, match="absent in"):
            load_checkpoint(tmp_path, model)

    simulate(first, 2), simulate(second, 3)


def test_replicas_start_equal_though_the_ranks_have_their_own_seeds():
    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = ours.parallelize(tiny(), mesh.get_group("ep"), placement=Placement([[0, 1, 2, 3], [0, 3, 4, 5]]))
        torch.manual_seed(world.rank())
        return wrap(peft.get_peft_model(model, lora()), "ddp", mesh).module.model.model.layers[0].mlp.experts

    first, second = (experts.lora_A.default.weight for experts in simulate(on_rank, 2))
    assert torch.equal(first[[0, 3]], second[:2])


def test_the_experts_biases_are_saved_whole(tmp_path):
    want = plain_step(adapted(tiny("gpt_oss"), bias="all"))

    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = adapted(ours.parallelize(tiny("gpt_oss"), mesh.get_group("ep")), bias="all")
        step(wrap(model, "ddp", mesh), TOKENS.chunk(2)[world.rank()])
        model.save_pretrained(tmp_path)

    simulate(on_rank, 2)
    assert_saved(tmp_path, want, "gpt_oss")


def test_an_adapter_with_nothing_of_the_experts_saves_on_one_rank(tmp_path):
    def on_rank(group):
        model = adapted(ours.parallelize(tiny(), group), target_parameters=None)
        if group.rank() == 0:
            model.save_pretrained(tmp_path)

    simulate(on_rank, 2)
    assert_saved(tmp_path, adapted(tiny(), target_parameters=None))


def test_an_adapters_state_dict_and_counts_know_of_the_other_ranks(tmp_path):
    plain = adapted(tiny())

    def on_rank(group):
        model = adapted(ours.parallelize(tiny(), group, placement=Placement.contiguous(6, 2, spare_slots=1)))
        assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
        assert model.num_parameters(exclude_embeddings=True) == plain.num_parameters(exclude_embeddings=True)
        state = copy.deepcopy(peft.get_peft_model_state_dict(model))
        with pytest.raises(RuntimeError, match="would lose the others"):
            pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "adapter_model.safetensors")
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
        torch._foreach_zero_([weight.data for weight in model.parameters() if weight.requires_grad])
        peft.set_peft_model_state_dict(model, state)
        assert_same_logits(model, plain)

    simulate(on_rank, 2)
    assert_saved(tmp_path, plain)


def one_ranks_state(world):
    model = adapted(ours.parallelize(tiny(), world))
    state = peft.get_peft_model_state_dict(model)
    peft.set_peft_model_state_dict(model, {key: tensor.as_subclass(torch.Tensor) for key, tensor in state.items()})


def after_fsdp(world):
    mesh = make_mesh(world, 2)
    adapted(wrap(ours.parallelize(tiny(), mesh.get_group("ep")), "fsdp", mesh))


def on_a_bias(world):
    adapted(ours.parallelize(tiny("gpt_oss"), world), target_parameters=["experts.down_proj_bias"])


def on_our_own_layer(world):
    model = torch.nn.Sequential(MoE(MoEConfig(16, 8, 4, 2), world))
    adapted(model, target_modules=[], target_parameters=["experts.w2"])(torch.randn(3, 16))


def as_a_mixed_model(world):
    peft.get_peft_model(ours.parallelize(tiny(), world), lora(), mixed=True)(TOKENS)


def in_torchs_ddp(world):
    DistributedDataParallel(adapted(ours.parallelize(tiny(), world)))(TOKENS)


def in_both_ddps(world):
    mesh = make_mesh(world, 2)
    DistributedDataParallel(wrap(ours.parallelize(tiny(), mesh.get_group("ep")), "ddp", mesh))(TOKENS)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (one_ranks_state, "only one rank's experts"),
        (after_fsdp, "add the adapter first"),
        (on_a_bias, "would mix experts"),
        (on_our_own_layer, "add_lora"),
        (as_a_mixed_model, "takes this rank's experts for all"),
        (in_torchs_ddp, "ep_moe.integrations.transformers.Trainer"),
        (in_both_ddps, "ep_moe.integrations.transformers.Trainer"),
    ],
)
def test_refusals(misuse, message):
    def on_rank(world):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            misuse(world)

    simulate(on_rank, 2)


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("is_spread", [False, True], ids=["one device", "two ranks"])
def test_hot_swapping_an_adapter_of_any_rank(rank, is_spread, tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    torch.manual_seed(5)
    want = peft.get_peft_model(tiny(), lora(r=rank, lora_alpha=7))
    want.save_pretrained(tmp_path)

    def on_rank(group):
        base = tiny()
        base.set_experts_implementation("ep_moe")
        model = adapted(ours.parallelize(base, group) if is_spread else base)
        hotswap_adapter(model, tmp_path, "default", torch_device="cpu")
        assert_same_logits(model, want)

    simulate(on_rank, 1 + is_spread)


def test_a_pickled_or_copied_model_runs_and_saves_its_own_adapter(tmp_path):
    base = tiny()
    base.set_experts_implementation("ep_moe")
    model = adapted(base)
    model(TOKENS)
    twins = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    plain_step(model)
    want = adapted(tiny())
    for twin in twins:
        assert_same_logits(twin, want)
        twin.save_pretrained(tmp_path)
        assert_saved(tmp_path, want)


def test_an_adapter_on_the_experts_alone_of_a_loaded_model_trains_under_ddp(tmp_path):
    tiny().save_pretrained(tmp_path)
    want = plain_step(adapted(tiny(), target_modules=[]))

    def on_rank(world):
        mesh = make_mesh(world, 2)
        model = adapted(ours.from_pretrained(tmp_path, mesh.get_group("ep")), target_modules=[])
        assert_same_logits(step(wrap(model, "ddp", mesh), TOKENS.chunk(2)[world.rank()]), want)

    simulate(on_rank, 2)
