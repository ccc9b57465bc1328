"""Our Muon on any mesh, beside torch's Muon and AdamW on one process's separate matrices."""

import functools
import re

import pytest
import torch
from hosts import TOKENS, build, largest_error, loss, make_mesh, wrap
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ep_moe import Placement, simulate
from ep_moe.layer.model import expert_parameters
from ep_moe.training import Muon, load_checkpoint, save_checkpoint
from ep_moe.training.state import named_tensors

SETTINGS = dict(lr=0.05, weight_decay=0.2)
MATRICES = {"own": r".*\.(w13|w2|router\.weight)", "gpt_oss": r".*(_proj|_proj\.weight|router\.weight)"}


def gradients(kind, step):
    """Drawn, since Muon rounds to bf16 and would magnify the last bits in which a real backward differs by mesh."""
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(weight.shape, generator=generator) for name, weight in whole(kind).named_parameters()}


@functools.cache
def whole(kind):
    return build(kind)


def stepped_by_torch(kind, steps):
    weights = {name: tensor.detach().clone() for name, tensor in named_tensors(whole(kind)).items()}

    def pieces(name, tensor):
        return tensor.view(-1, *tensor.shape[-2:]).unbind() if re.fullmatch(MATRICES[kind], name) else [tensor]

    views = {name: pieces(name, weights[name]) for name, _ in whole(kind).named_parameters()}
    matrices = [view for name in views if re.fullmatch(MATRICES[kind], name) for view in views[name]]
    others = [views[name][0] for name in views if not re.fullmatch(MATRICES[kind], name)]
    muon = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **SETTINGS)
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), **SETTINGS)
    for step in range(steps):
        for name, gradient in gradients(kind, step).items():
            for view, piece in zip(views[name], pieces(name, gradient), strict=True):
                view.grad = piece
        muon.step()
        adamw.step()
    return weights


def take_step(model, optimizer, given):
    experts = expert_parameters(model)
    for name, weight in named_tensors(model).items():
        if name not in given:
            continue
        if isinstance(weight, DTensor):
            weight.grad = distribute_tensor(given[name], weight.device_mesh, weight.placements, src_data_rank=None)
        else:
            weight.grad = given[name][experts[weight].local_experts if weight in experts else ...].clone()
    optimizer.step()


def prepare(kind, world, host, ep, **options):
    mesh = make_mesh(world, ep)
    model = build(kind, mesh.get_group("ep"), **options)
    wrapped = wrap(model, host, mesh)
    return wrapped, Muon(wrapped, adamw=[model.head] if kind == "own" else (), **SETTINGS)


@pytest.mark.parametrize(
    ("kind", "host", "ep"),
    [("own", "ddp", 4), ("own", "fsdp", 2), ("gpt_oss", "ddp", 4), ("gpt_oss", "fsdp", 2)],
    ids=["ddp", "fsdp between experts", "unequal shares", "fsdp through experts"],
)
def test_steps_equal_torchs_and_resume_at_another_size(kind, host, ep, tmp_path, caplog):
    if kind != "own":
        pytest.importorskip("transformers")
    want = stepped_by_torch(kind, 3)

    def begin(world):
        model, optimizer = prepare(kind, world, host, ep)
        for step in range(2):
            take_step(model, optimizer, gradients(kind, step))
        save_checkpoint(tmp_path, model, optimizer)

    def resume(world):
        model, optimizer = prepare(kind, world, "ddp", 2)
        load_checkpoint(tmp_path, model, optimizer)
        take_step(model, optimizer, gradients(kind, 2))
        return largest_error(model, want)

    simulate(begin, 4)
    assert max(simulate(resume, 2)) < 1e-6
    assert "could not check" not in caplog.text


@pytest.mark.parametrize("host", ["ddp", "fsdp"])
def test_real_gradients_lower_the_loss_and_pass_the_audits(host):
    options = dict(placement=functools.partial(Placement.contiguous, spare_slots=1)) if host == "ddp" else {}

    def train(world):
        model, optimizer = prepare("own", world, host, 2, **options)
        losses = []
        for _ in range(4):
            losses.append(loss(model, TOKENS.chunk(2)[world.rank()]))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses[0].item() - losses[-1].item()

    assert min(simulate(train, 2)) > 0.5


def test_a_classifiers_head_stays_with_adamw_under_peft():
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    from ep_moe.integrations.transformers import parallelize

    def orthogonalized(group):
        base = parallelize(
            transformers.AutoModelForSequenceClassification.from_config(whole("qwen3_moe").config), group
        )
        lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"], target_parameters=["experts.down_proj"])
        model = peft.get_peft_model(base, lora)
        names = {weight: name for name, weight in model.named_parameters()}
        return {
            each["orthogonalize"]: [names[weight] for weight in each["params"]] for each in Muon(model).param_groups
        }

    (groups,) = simulate(orthogonalized, 1)
    assert groups[False] == ["base_model.model.score.modules_to_save.default.weight"]
    assert len(groups[True]) == 8


def test_refusals():
    model = build("own")
    with pytest.raises(TypeError, match="pass the model"):
        Muon(model.parameters())
    with pytest.raises(ValueError, match="has no ep_moe experts"):
        Muon(nn.Linear(2, 2))
    for bad in (dict(lr=-1), dict(momentum=1), dict(betas=(0.9, 2)), dict(ns_steps=0)):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Muon(model, **bad)
