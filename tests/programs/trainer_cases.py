"""Trainer scripts. usage: trainer_cases.py FOLDER plain|ours|again CASE ...

"plain" is transformers alone in one process. "ours" runs the same scripts under torchrun with the two changed lines,
and "again" resumes them. Each writes its model and its log to FOLDER/WAY/CASE. The cases in `CHECKS` instead assert
something themselves, under "again". A case runs under DDP, or with a prefix such as "fsdp-" under one of `HOSTS`.
A case that has passed leaves the file FOLDER/WAY/CASE.passed.
"""

import copy
import gc
import json
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from torch.distributed.fsdp import FSDPModule

from ep_moe import Mxfp4Weight
from ep_moe.cli.ranks import claim_gpu
from ep_moe.integrations import transformers as ours
from ep_moe.integrations.transformers.loading.world import all_ranks
from ep_moe.integrations.transformers.trainer import references

FOLDER = Path(sys.argv[1])
WAY = sys.argv[2]
RANKS = int(os.environ.get("WORLD_SIZE", 1))
BATCH = 8
LORA = dict(r=2, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
ZERO = dict(train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto", bf16=dict(enabled="auto"))
ZERO_BUCKETS = dict(reduce_bucket_size=10**4, allgather_bucket_size=10**4)
HOSTS = {
    "": {},
    "fsdp": dict(fsdp=True, fsdp_config=dict(cpu_ram_efficient_loading=True)),
    "fsdp_recomputing": dict(fsdp=True, fsdp_config=dict(activation_checkpointing=True, reshard_after_forward=False)),
    "zero1": dict(deepspeed=ZERO | dict(zero_optimization=ZERO_BUCKETS | dict(stage=1))),
    "zero2": dict(deepspeed=ZERO | dict(zero_optimization=ZERO_BUCKETS | dict(stage=2), gradient_clipping="auto")),
    "zero2_with_its_optimizer": dict(
        deepspeed=ZERO
        | dict(
            zero_optimization=ZERO_BUCKETS | dict(stage=2),
            optimizer=dict(type="AdamW", params=dict(lr="auto", eps="auto", weight_decay="auto", torch_adam=True)),
        )
    ),
}


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator)
    return [" ".join(f"w{i}" for i in torch.randint(3, 64, (length,), generator=generator)) for length in lengths]


def load(name="model", group=None, **config):
    transformers.set_seed(0)
    if WAY != "plain":
        if group is None and "EP" in os.environ:
            group = dist.new_subgroups(int(os.environ["EP"]))[0]
        return ours.from_pretrained(FOLDER / name, group, **config)
    kind = (
        transformers.AutoModelForCausalLM
        if name in ("model", "wide")
        else transformers.AutoModelForSequenceClassification
    )
    return kind.from_pretrained(FOLDER / name, experts_implementation="eager", **config)


def mixed(kind):
    if WAY == "plain":
        return kind
    if kind is transformers.Trainer:
        return ours.Trainer
    return type("Tuner", (ours.Trainer, kind) if WAY == "ours" else (kind, ours.Trainer), {})  # Either order serves.


def arguments(case, kind=transformers.TrainingArguments, **changes):
    """21 samples make steps of 8 + 8 and of 5, so that one rank's last batch is half repeats, and another's wholly."""
    settings = dict(
        output_dir=str(FOLDER / WAY / case),
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
        bf16=False,
        optim="sgd",
        per_device_train_batch_size=BATCH // RANKS,
        per_device_eval_batch_size=BATCH // RANKS,
        learning_rate=0.5,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        max_grad_norm=0.1,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    return kind(**settings | copy.deepcopy(HOSTS[case.rpartition("-")[0]]) | changes)


def language(case, model, kind=None, counts=(21, 11), **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "model")
    train, held_out = ([tokenizer(text) for text in sentences(*data)] for data in zip(counts, (0, 1), strict=True))
    return (kind or mixed(transformers.Trainer))(
        model,
        arguments(case, **changes),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train,
        held_out,
    )


def full(case):
    """AdamW's epsilon is large, or it would magnify rounding."""
    options = dict(optim="adamw_torch", learning_rate=0.05, adam_epsilon=0.01, save_strategy="steps", save_steps=1)
    return language(case, load(), **options)


def replicated_and_recomputed(case):
    group = None if WAY == "plain" else dist.new_subgroups(2)[0]
    model = load(group=group)
    model.gradient_checkpointing_enable()
    return language(case, model, max_grad_norm=0, learning_rate=0.05)


def bf16(case):
    trainer = language(case, load(), bf16=True, num_train_epochs=1)
    trainer.model.lm_head.register_forward_hook(lambda *call: None if call[-1].dtype == torch.bfloat16 else 1 / 0)
    return trainer


def adafactor(case):
    return language(case, load(), optim="adafactor", learning_rate=0.01, save_strategy="steps", save_steps=1)


def routers_loss(case):
    """With no repeated samples, since a batch that has them takes this loss piece by piece."""
    return language(case, load(output_router_logits=True, router_aux_loss_coef=0.5), counts=(24, 8))


def stream(case):
    def rows(count, seed):
        tokens = torch.randint(3, 64, (count, 6), generator=torch.Generator().manual_seed(seed)).tolist()
        return datasets.Dataset.from_dict(dict(input_ids=tokens, labels=tokens)).to_iterable_dataset()

    options = arguments(case, max_steps=3, gradient_accumulation_steps=1)
    return mixed(transformers.Trainer)(load(), options, None, rows(21, 0), rows(11, 1))


def best_adapter(case):
    """The "best" is the worst, which is not the last."""
    options = dict(save_strategy="epoch", load_best_model_at_end=True, greater_is_better=True)
    options["save_only_model"] = "-" not in case  # transformers allows that only under DDP.
    model = peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    trainer = language(case, model, metric_for_best_model="loss", **options)
    trainer.eval_dataset = trainer.train_dataset
    return trainer


def packed_base(case):
    """The one process trains on the same weights, unpacked."""
    if WAY == "plain":
        model = load("wide")
        for name, weight in model.named_parameters():
            if ".experts." in name:
                weight.data = Mxfp4Weight.quantize(weight.data).decode()
    else:
        model = load("wide", quantize="mxfp4")
    return language(case, peft.get_peft_model(model, peft.LoraConfig(**LORA)), eval_on_start=True)


def own_optimizer_after_evaluating(case):
    model = load()
    trainer = language(case, model, num_train_epochs=1)
    trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    trainer.evaluate()
    return trainer


def classifier(case):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "model")
    data = [[tokenizer(text) | dict(label=len(text) % 2) for text in sentences(*data)] for data in ((21, 0), (9, 1))]

    def compute_metrics(found):
        return dict(mean_logit=found.predictions.mean())

    model = load("classifier")
    model.accepts_loss_kwargs = False  # Its loss is a mean over samples.
    return mixed(transformers.Trainer)(
        model, arguments(case), None, *data, processing_class=tokenizer, compute_metrics=compute_metrics
    )


def sft(case, counts=(21, 11), coefficient=0.0):
    data = [datasets.Dataset.from_dict(dict(text=sentences(*data))) for data in zip(counts, (0, 1), strict=True)]
    options = dict(optim="adamw_torch", learning_rate=0.05, adam_epsilon=0.01, save_strategy="steps", save_steps=1)
    if case.startswith("fsdp_recomputing"):  # transformers refuses to recompute in two ways.
        options["gradient_checkpointing"] = False
    config = arguments(case, trl.SFTConfig, router_aux_loss_coef=coefficient, **options)
    return mixed(trl.SFTTrainer)(load(), config, None, *data, peft_config=peft.LoraConfig(**LORA))


def sft_with_routers_loss(case):
    return sft(case, (16, 8), 0.5)


def dpo_with_its_own_reference(case):
    model = load() if WAY == "plain" else load(invariant=True)
    with mock.patch.object(references, "parallelize", side_effect=AssertionError("the reference was loaded whole")):
        trainer = dpo(case, model, lora=None, sync_ref_model=True, ref_model_sync_steps=1, num_train_epochs=1)
    if WAY != "plain":
        experts = trainer.accelerator.unwrap_model(trainer.ref_model).model.layers[0].mlp.experts
        assert len(experts.layout.local_experts) < 6
        assert experts.runner.options.invariant
    return trainer


def dpo(case, model=None, lora=LORA, **changes):
    def pairs(count, seed):
        columns = {name: sentences(count, seed + i) for i, name in enumerate(("prompt", "chosen", "rejected"))}
        return datasets.Dataset.from_dict(columns | dict(prompt=[f"{text} " for text in columns["prompt"]]))

    config = arguments(case, trl.DPOConfig, router_aux_loss_coef=0.0, **changes)
    data = dict(train_dataset=pairs(21, 0), eval_dataset=pairs(11, 3))
    return mixed(trl.DPOTrainer)(model or load(), args=config, peft_config=lora and peft.LoraConfig(**lora), **data)


def reward(case):
    def pairs(count, seed):
        return datasets.Dataset.from_dict(dict(chosen=sentences(count, seed), rejected=sentences(count, seed + 1)))

    config = arguments(case, trl.RewardConfig, num_train_epochs=1)
    data = dict(train_dataset=pairs(21, 0), eval_dataset=pairs(11, 3))
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "model")
    return mixed(trl.RewardTrainer)(load("reward"), args=config, processing_class=tokenizer, **data)


def run(case):
    host, _, script = case.rpartition("-")
    if host:  # These hosts need equal shares of the six experts.
        all_ranks()
        os.environ["EP"] = "2" if WAY == "ours" else "1"
    if host.startswith("fsdp"):  # As `accelerate launch` does, so that the model is loaded with these.
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    trainer = globals()[script](case)
    trainer.train(str(FOLDER / "ours" / case / RESUMED_FROM[script]) if WAY == "again" else None)
    assert isinstance(trainer.model, FSDPModule) == host.startswith("fsdp")
    assert (trainer.deepspeed is not None) == host.startswith("zero")
    trainer.save_model()
    trainer.save_model()  # The second save replaces the first.
    if trainer.is_world_process_zero():
        (FOLDER / WAY / case / "log.json").write_text(json.dumps(trainer.state.log_history))


def accelerates_own_state():
    trainer = full("state")
    trainer.train()

    def tensors():
        return [*trainer.model.parameters(), *(state["exp_avg"] for state in trainer.optimizer.state.values())]

    want = [tensor.detach().clone() for tensor in tensors()]
    trainer.accelerator.save_state(FOLDER / "state")
    dist.barrier()
    torch._foreach_zero_([tensor.data for tensor in tensors()])
    trainer.accelerator.load_state(FOLDER / "state")
    torch.testing.assert_close(tensors(), want, rtol=0, atol=0)


def logs_of_the_load():
    """At a rate of 0, plain transformers can count afterwards what each sentence chose."""
    model = load(num_experts_per_tok=1)
    model.gradient_checkpointing_enable(dict(use_reentrant=True))
    options = dict(learning_rate=0, logging_strategy="epoch", eval_strategy="steps", eval_steps=1)
    trainer = language("load", model, counts=(3, 11), **options)
    trainer.train()

    plain = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model", num_experts_per_tok=1)
    routed = [plain(torch.tensor([sample["input_ids"]]), output_router_logits=True) for sample in trainer.train_dataset]
    choices = torch.cat([torch.stack(out.router_logits).argmax(-1) for out in routed], dim=1)
    loads = torch.nn.functional.one_hot(choices, 6).sum(1).double()
    entries = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(entries) == 2
    for entry in entries:
        assert entry["expert_imbalance"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())
        assert entry["unused_experts"] == (loads == 0).sum() > 0
    seconds = sum(choices.shape[1] / entry["tokens_per_second"] for entry in entries)
    evaluating = sum(entry.get("eval_runtime", 0) for entry in trainer.state.log_history)
    assert 0 < seconds < trainer.state.log_history[-1]["train_runtime"] - evaluating
    assert not model.model.layers[0].mlp.experts.choice_observers


def padding_gets_no_expert():
    class WithItsOwnLoss(ours.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs).logits.square().mean()

    def padding_routed(kind):
        model = load(num_experts_per_tok=1)
        trainer = language("padded", model, kind, counts=(BATCH, 1), num_train_epochs=1, eval_strategy="no")
        trainer.train()
        routed = torch.tensor(model.model.layers[0].mlp.experts.transport.traffic.assignments)
        dist.all_reduce(routed)
        return routed - sum(len(sample["input_ids"]) for sample in trainer.train_dataset)

    assert padding_routed(ours.Trainer) == 0
    assert padding_routed(WithItsOwnLoss) > 0


def refusals():
    model = load()
    for given in (model, peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**LORA))):
        with pytest.raises(RuntimeError, match=r"ep_moe\.integrations\.transformers\.Trainer"):
            language("stock", given, transformers.Trainer).train()
    with pytest.raises(ValueError, match="leave even_batches on"):
        language("uneven", load(), accelerator_config=dict(even_batches=False))
    with mock.patch.dict(os.environ), pytest.raises(ValueError, match="take ZeRO 1 or 2, not 3"):
        language("zero3", load(), deepspeed=ZERO | dict(zero_optimization=dict(stage=3)))
    with mock.patch.dict(os.environ):
        held = arguments("zero3", deepspeed=ZERO | dict(zero_optimization=dict(stage=3)))
        with pytest.raises(ValueError, match="take ZeRO 1 or 2, not 3"):
            load()
        del held
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    for host in ("fsdp", "zero1"):
        with mock.patch.dict(os.environ), pytest.raises(NotImplementedError, match="Adafactor needs whole matrices"):
            adafactor(f"{host}-adafactor").train()
    with mock.patch.dict(os.environ), pytest.raises(NotImplementedError, match="bitsandbytes' optimizers"):
        language("fsdp-8bit", load(), optim="adamw_bnb_8bit").train()
    with mock.patch.dict(os.environ), pytest.raises(ValueError, match="transformers ignores optimizers"):
        ours.Trainer(
            model, arguments("zero1-own", eval_strategy="no"), optimizers=(torch.optim.SGD(model.parameters()), None)
        )
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true"):
        plain = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model")
        with pytest.raises(ValueError, match="loads only the first rank's weights"):
            ours.parallelize(plain, dist.group.WORLD)
    with pytest.raises(FileNotFoundError, match="saved by another trainer"):
        full("foreign").train(str(FOLDER / "plain" / "full" / "checkpoint-1"))


def frozen_packed_experts():
    trainer = language("packed", load("wide", quantize="mxfp4"), num_train_epochs=1)
    with mock.patch.object(logging.getLogger("ep_moe"), "warning") as warn:
        trainer.train()
    assert ["are not trained" in call.args[0] for call in warn.call_args_list] == [True] * (dist.get_rank() == 0)
    trainer.save_model()
    load_plain = transformers.AutoModelForCausalLM.from_pretrained
    tuned = load_plain(trainer.args.output_dir).state_dict()
    for name, before in load_plain(FOLDER / "wide").state_dict().items():
        if ".experts." in name:
            assert torch.equal(tuned[name], Mxfp4Weight.quantize(before).decode())
        else:
            assert not torch.equal(tuned[name], before), name


def saving_an_adapter_alone():
    adapted = peft.get_peft_model(load(), peft.LoraConfig(**LORA))
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="call it on every rank"):  # noqa: PT012
            patch.setattr("ep_moe.integrations.transformers.peft.saving._PATIENCE_SECONDS", 0.1)
            adapted.save_pretrained(FOLDER / "alone")
    dist.barrier()
    adapted.save_pretrained(FOLDER / "together")
    assert (FOLDER / "together" / "adapter_model.safetensors").exists()
    assert not (FOLDER / "alone").exists()


RESUMED_FROM = dict(full="checkpoint-1", sft="checkpoint-3", adafactor="checkpoint-1")
CHECKS = {
    check.__name__: check
    for check in (
        accelerates_own_state,
        frozen_packed_experts,
        logs_of_the_load,
        padding_gets_no_expert,
        refusals,
        saving_an_adapter_alone,
    )
}

if __name__ == "__main__":
    gc.freeze()
    datasets.disable_progress_bars()
    if 0 < torch.cuda.device_count() < RANKS:
        claim_gpu(share=True)
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())  # DeepSpeed takes this for the GPU's number.
    if any(case.startswith("zero") or case == "refusals" for case in sys.argv[3:]):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # This skips a minute's build.
    for case in sys.argv[3:]:
        with mock.patch.dict(os.environ):  # accelerate leaves its choice of host there.
            CHECKS[case]() if case in CHECKS else run(case)
        if dist.is_initialized():
            dist.barrier()  # The case has passed only if it has on every rank.
        (FOLDER / WAY).mkdir(exist_ok=True)
        (FOLDER / WAY / f"{case}.passed").touch()
    if dist.is_initialized():
        dist.destroy_process_group()
