"""Each training feature under DeepSpeed, against one process. `deepspeed_cases.py` runs them, at 2 x 2 ranks."""

import copy
import functools

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from hosts import CLIP, TOKENS, build, loss
from torch.nn.utils import parametrize
from torch.optim.lr_scheduler import ConstantLR, ExponentialLR, LambdaLR, SequentialLR

from ep_moe import Placement
from ep_moe.integrations.deepspeed import accelerate, expert_group, prepare
from ep_moe.integrations.transformers import export, from_pretrained, parallelize
from ep_moe.reference import relative_error
from ep_moe.training import rebalance
from ep_moe.training.state import named_tensors

FEATURES = {}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
AUTOEP = {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has fp16 on any CPU, if slowly.


def feature(check):
    FEATURES[check.__name__] = check
    return check


class Host:
    """DeepSpeed with AutoEP's layers, or else with prepared layers of ours."""

    stages = (0, 1, 2)

    def __init__(self, is_autoep, folder):
        self.is_autoep = is_autoep
        self.folder = folder

    def spread(self, plain):
        model = copy.deepcopy(plain)
        return model if self.is_autoep else prepare(parallelize(model, expert_group(2)))

    def start(self, model, stage, lr=1, zero=None, given=None, **more):
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = dict(stage=stage, reduce_bucket_size=10**5, allgather_bucket_size=10**5)
        config["zero_optimization"] |= zero or {}
        given = given or {}
        if "optimizer" not in given:
            config["optimizer"] = {"type": "SGD", "params": {"lr": lr}}
        if self.is_autoep:
            config["expert_parallel"] = AUTOEP
        engine = deepspeed.initialize(model=model, config=config | more, **given)[0]
        return accelerate(engine) if self.is_autoep else engine

    def assert_one_step(self, plain, stage, dtype=torch.float32, clip=0, **config):
        lr = 1 if dtype == torch.float32 else 100  # The step must be well above the weights' rounding.
        tolerance = 1e-3 if dtype == torch.float32 else 0.1
        plain = copy.deepcopy(plain).to(dtype)
        engine = self.start(self.spread(plain), stage, lr, gradient_clipping=clip, **config)
        train(engine)
        assert_moved_alike(engine.module, plain, stepped(plain, lr, clip), tolerance)
        return engine


@functools.cache
def _model(family):
    return build(family, **dict(mixtral=dict(num_local_experts=4)).get(family, {}))


def tiny(family="mixtral", trains=lambda name: True):
    model = copy.deepcopy(_model(family))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name))
    return model


def is_expert(name):
    return ".experts." in name


def train(engine):
    for tokens in TOKENS.chunk(4)[dist.get_rank()].chunk(engine.gradient_accumulation_steps()):
        engine.backward(loss(engine, tokens))
        engine.step()


def stepped(plain, lr=1, clip=0):
    plain = copy.deepcopy(plain)
    loss(plain, TOKENS).backward()
    assert not clip or torch.nn.utils.clip_grad_norm_(plain.parameters(), clip) > 1.5 * clip
    torch.optim.SGD(plain.parameters(), lr=lr).step()
    return plain


def weights(model):
    """Under transformers' names."""
    state = {
        name.replace("router.gate.", "gate."): safe_get_full_fp32_param(p) if hasattr(p, "ds_id") else p.detach()
        for name, p in model.named_parameters()
    }
    for prefix in [name.removesuffix("w1") for name in state if name.endswith(".w1")]:
        state[f"{prefix}gate_up_proj"] = torch.cat([state.pop(f"{prefix}w1"), state.pop(f"{prefix}w3")], 1)
        state[f"{prefix}down_proj"] = state.pop(f"{prefix}w2")
    return state


def assert_moved_alike(model, before, after, tolerance=1e-3):
    """`model` has this rank's part of the change from `before` to `after`, which are whole."""
    got = weights(model)
    for name, want in after.named_parameters():
        start, want = (w.chunk(2)[dist.get_rank() % 2] if is_expert(name) else w for w in (weights(before)[name], want))
        change = (want.float() - start.float()).norm()
        error = (got[name].float() - want.float()).norm()
        assert error <= tolerance * change, f"the step of {name} is {error / change:.1%} off"


@feature
def gradient_accumulation(host):
    for stage in host.stages:
        host.assert_one_step(tiny(), stage, gradient_accumulation_steps=2, train_micro_batch_size_per_gpu=1)


@feature
def clipping(host):
    for stage in host.stages:
        host.assert_one_step(tiny(), stage, clip=CLIP)
    host.assert_one_step(tiny(), 1, clip=CLIP, zero={"contiguous_gradients": False})


@feature
def bf16(host):
    for stage in host.stages:
        host.assert_one_step(tiny(trains=lambda name: ".mlp." in name), stage, torch.bfloat16, 0.02, **BF16)
    host.assert_one_step(tiny(), 1, torch.bfloat16, CLIP, **BF16, data_types={"grad_accum_dtype": "fp32"})


@feature
def fp16_with_loss_scaling(host):
    """An overflow in one rank's experts skips the step, and halves the scale, on all ranks."""
    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    plain = tiny(trains=lambda name: ".mlp." in name)
    engines = [host.assert_one_step(plain, stage, torch.float16, 0.02, **FP16) for stage in host.stages]
    for engine in (*engines, host.start(host.spread(plain), 0, **autocast)):
        scaler = engine.torch_autocast_z0_gradscaler
        scale = scaler.get_scale if scaler else lambda engine=engine: engine.optimizer.loss_scale_config.cur_scale
        if engine.zero_optimization():
            scale = functools.partial(getattr, engine.optimizer, "loss_scale")
        before = copy.deepcopy(weights(engine.module)), scale() / 2
        if dist.get_rank() == 3:
            next(engine.module.model.layers[1].mlp.experts.parameters()).register_hook(lambda grad: grad + torch.inf)
        train(engine)
        torch.testing.assert_close((weights(engine.module), scale()), before, rtol=0, atol=0)
    deepspeed.runtime.torch_autocast.TORCH_AUTOCAST_INITIALIZED = False  # 0.19 would apply it to all later engines.


@feature
def activation_checkpointing(host):
    for stage, reentrant in ((0, True), (1, False), (2, True), (2, False)):
        model = host.spread(tiny())
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        engine = host.start(model, stage)
        train(engine)
        assert_moved_alike(engine.module, tiny(), stepped(tiny()))


@feature
def frozen_experts(host):
    for stage, frozen in ((0, ""), (1, ""), (2, ""), (2, "layers.0.")):
        plain = tiny(trains=lambda name, frozen=frozen: f"{frozen}mlp.experts" not in name)
        host.assert_one_step(plain, stage, clip=CLIP).save_checkpoint(host.folder, f"frozen{stage}{frozen}")
        resumed = host.start(host.spread(plain), stage)
        resumed.load_checkpoint(host.folder)
        assert_moved_alike(resumed.module, plain, stepped(plain, clip=CLIP))
    host.assert_one_step(tiny(trains=lambda name: not is_expert(name)), 0, torch.bfloat16, CLIP, **BF16)


@feature
def training_only_the_experts(host):
    for stage in host.stages:
        host.assert_one_step(tiny(trains=is_expert), stage, clip=0.02)
    host.assert_one_step(tiny(trains=is_expert), 0, torch.bfloat16, 0.02, **BF16)


class Gain(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.gain = torch.nn.Parameter(weight.detach().mean(2, keepdim=True) + 1)

    def forward(self, weight):
        return weight * self.gain


def with_gains(model):
    for layer in model.model.layers:
        parametrize.register_parametrization(layer.mlp.experts, "down_proj", Gain(layer.mlp.experts.down_proj))
    return model


@feature
def parametrized_experts(host):
    plain = with_gains(tiny())
    if host.is_autoep:
        with pytest.raises(NotImplementedError, match="would drop the parametrization"):
            host.start(plain, 0)
        return
    for stage in host.stages:
        early = prepare(with_gains(parallelize(tiny(), expert_group(2))))
        models = [with_gains(host.spread(tiny())), early][:: 1 if stage else -1]
        engine = host.start(models[0], stage, gradient_clipping=CLIP)
        train(engine)
        engine.save_checkpoint(host.folder, f"parametrized{stage}")
        resumed = host.start(models[1], stage)
        resumed.load_checkpoint(host.folder)
        assert_moved_alike(resumed.module, plain, stepped(plain, clip=CLIP))
    parametrize.remove_parametrizations(early.model.layers[0].mlp.experts, "down_proj")


@feature
def lora_on_the_experts(host):
    lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(tiny() if host.is_autoep else parallelize(tiny(), expert_group(2)), lora)
    with pytest.raises(NotImplementedError, match=r"adapter.*; use DDP or FSDP2"):
        host.start(model, 0) if host.is_autoep else prepare(model)


def optimizer_of(model):
    """Its two groups have no names, and each has both experts and dense weights."""
    first = list(model.model.layers[0].parameters())
    rest = [weight for weight in model.parameters() if weight not in set(first)]
    return torch.optim.SGD([dict(params=first, lr=0.1), dict(params=rest, weight_decay=0.1)], 0.2, 0.5)


def nested_schedulers(optimizer):
    later = LambdaLR(optimizer, [lambda step: 0.5, lambda step: 2])
    return SequentialLR(optimizer, [ConstantLR(optimizer, 0.9), later], [1])


def scheduled(scheduler_of, steps):
    """The whole model after that many steps in one process."""
    model = tiny()
    optimizer = optimizer_of(model)
    scheduler = scheduler_of(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, TOKENS).backward()
        optimizer.step()
        scheduler.step()
    return model


@feature
def ones_own_optimizer(host):
    """With a scheduler that the engine steps, or that it does not know of."""
    want = scheduled(nested_schedulers, steps=2)
    for stage, is_given in ((0, True), (0, False), (1, False), (2, True), (2, False)):
        model = host.spread(tiny())
        optimizer = optimizer_of(model)
        scheduler = nested_schedulers(optimizer)
        given = dict(optimizer=optimizer, lr_scheduler=scheduler if is_given else None)
        engine = host.start(model, stage, given=given)
        for _ in range(2):
            train(engine)
            if not is_given:
                scheduler.step()
        assert_moved_alike(model, tiny(), want)
    host.assert_one_step(tiny(), 2, given=dict(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1)))


@feature
def resuming_with_a_scheduler_that_the_user_steps(host):
    """This scheduler computes each rate from the last, so it must see the rates that the engine has loaded."""
    halving = functools.partial(ExponentialLR, gamma=0.5)

    def start():
        model = host.spread(tiny())
        optimizer = optimizer_of(model)
        scheduler = halving(optimizer)
        return host.start(model, 1, given=dict(optimizer=optimizer)), scheduler

    engine, scheduler = start()
    train(engine)
    scheduler.step()
    engine.save_checkpoint(host.folder, client_state={"scheduler": scheduler.state_dict()})
    engine, scheduler = start()
    _, saved = engine.load_checkpoint(host.folder)
    scheduler.load_state_dict(saved["scheduler"])
    for _ in range(2):
        train(engine)
        scheduler.step()
    assert scheduler.get_last_lr() == [0.1 / 8, 0.2 / 8]
    assert_moved_alike(engine.module, tiny(), scheduled(halving, steps=3))


@feature
def wrapping_again(host):
    model = host.spread(tiny())
    engines = []
    want = tiny()
    for stage in (2, 2, 0, 1):
        engines.append(host.start(model if host.is_autoep else prepare(model), stage, 0.1))
        train(accelerate(engines[-1]))
        want = stepped(want, 0.1)
        want.zero_grad()
    assert_moved_alike(model, tiny(), want)


@feature
def an_ema_copy(host):
    after = stepped(tiny())
    for stage in (0, 2):
        engine = host.start(host.spread(tiny()), stage)
        ema = copy.deepcopy(engine.module)
        train(engine)
        with torch.no_grad():
            assert relative_error(ema(TOKENS).logits, tiny()(TOKENS).logits) < 1e-5
            ema.load_state_dict(engine.module.state_dict())
            assert relative_error(ema(TOKENS).logits, after(TOKENS).logits) < 1e-4
    train(host.start(ema, 2))
    after.zero_grad()
    assert_moved_alike(ema, after, stepped(after))


@feature
def uneven_numbers_of_batches(host):
    engine = host.start(host.spread(tiny()), 0)
    for join in (engine.join, lambda: torch.distributed.algorithms.Join([engine])):
        with pytest.raises(NotImplementedError, match="same number of batches"):
            join()


@feature
def rebalancing_and_replicas(host):
    with pytest.raises(NotImplementedError, match="cannot move under DeepSpeed"):
        rebalance(host.start(host.spread(tiny()), 0).module, {})
    model = parallelize(tiny(), expert_group(2), placement=functools.partial(Placement.contiguous, spare_slots=1))
    with pytest.raises((ValueError, NotImplementedError), match="is spread by" if host.is_autoep else "DeepSpeed"):
        host.start(model if host.is_autoep else prepare(model), 0)


@feature
def packed_experts(host):
    if dist.get_rank() == 0:
        tiny().save_pretrained(host.folder / "plain")
    dist.barrier()
    alone = dist.new_subgroups(1)[0]
    packed = functools.partial(from_pretrained, host.folder / "plain", quantize="fp8")
    if host.is_autoep:
        with pytest.raises(ValueError, match="is spread by ep_moe"):
            host.start(packed(expert_group(2)), 0)
        engine = host.start(tiny(), 0)
        engine.module.model.layers[1].mlp.experts.grouped_mm_fn = torch._grouped_mm  # "quantization" sets it so.
        with pytest.raises(NotImplementedError, match="grouped_mm_fn"):
            accelerate(engine)
        return
    for stage in (0, 2):
        engine = host.start(prepare(packed(expert_group(2))), stage)
        train(engine)
        engine.save_checkpoint(host.folder, f"packed{stage}")
        resumed = host.start(prepare(packed(expert_group(2))), stage)
        resumed.load_checkpoint(host.folder)
        assert_moved_alike(resumed.module, packed(alone), stepped(packed(alone)), 0.01)


@feature
def save_and_resume(host):
    """The other ways to save raise, since they would have one rank's experts."""
    adam = {"optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}}}
    for stage, precision in ((0, BF16), (1, {}), (2, FP16)):
        engines = [host.start(host.spread(tiny()), stage, **adam, **precision) for _ in range(2)]
        train(engines[0])
        engines[0].save_checkpoint(host.folder, f"resumed{stage}")
        engines[1].load_checkpoint(host.folder)
        train(engines[0])
        train(engines[1])
        torch.testing.assert_close(*(weights(engine.module) for engine in engines), rtol=0, atol=0)
    engine = engines[0]
    for save in (engine.save_16bit_model, engine.save_pretrained):
        with pytest.raises(NotImplementedError, match="lose the others"):
            save(host.folder / "partial")
    with pytest.raises(ValueError, match="not a model state checkpoint"):
        get_fp32_state_dict_from_zero_checkpoint(host.folder)
    states = [None] * 4
    dist.all_gather_object(states, engine.module.state_dict())
    with pytest.raises(ValueError, match="but this rank holds"):
        engine.module.load_state_dict(states[dist.get_rank() ^ 1])


@feature
def exporting(host):
    for family, stage in (("mixtral", 3 if host.is_autoep else 0), ("qwen2_moe", 1), ("deepseek_v3", 2)):
        plain = tiny(family)
        export(host.start(host.spread(plain), stage), host.folder / family)
        loaded = type(plain).from_pretrained(host.folder / family)
        torch.testing.assert_close(named_tensors(loaded), named_tensors(plain), rtol=0, atol=0)
    if host.is_autoep:
        config = {"train_micro_batch_size_per_gpu": 2, "expert_parallel": AUTOEP}
        with pytest.raises(ValueError, match=r"accelerate\(engine\)"):
            export(deepspeed.initialize(model=tiny(), config=config)[0], host.folder / "stock")
