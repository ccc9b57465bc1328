"""Under torchrun at 4 ranks: DeepSpeed against one process. usage: deepspeed_cases.py own|autoep FOLDER

One process runs many engines, because importing DeepSpeed takes longer than any of them.
"""

import copy
import gc
import sys
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups, safe_get_full_fp32_param

sys.path.insert(0, str(Path(__file__).parent.parent))
from deepspeed_features import FEATURES, Host
from hosts import CLIP, TOKENS, build, largest_error, loss, one_step

from ep_moe import TransportConfig
from ep_moe.integrations.deepspeed import accelerate, expert_group, prepare
from ep_moe.integrations.transformers import export
from ep_moe.reference import relative_error
from ep_moe.training import rebalance

ADAM = {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}}
SGD = {"type": "SGD", "params": {"lr": 1}}


def forget_groups():
    """DeepSpeed takes the largest expert group of the process to be the engine's."""
    groups._get_expert_parallel_group_dict().clear()
    groups._get_expert_data_parallel_group_dict().clear()


def start(model, stage, optimizer=SGD, **more):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": CLIP,
        "optimizer": optimizer,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config | more)[0]


def step(engine):
    engine.backward(value := loss(engine, TOKENS.chunk(4)[dist.get_rank()]))
    engine.step()
    return value.item()


def report(case, error):
    errors = [None] * 4
    dist.all_gather_object(errors, error)
    if dist.get_rank() == 0:
        print(f"RESULT {case}: {max(errors):.1e}", flush=True)


def resume(case, make_engine, folder):
    engine = make_engine()
    step(engine), step(engine)
    engine.save_checkpoint(folder / case)
    want = [step(engine), step(engine)]
    engine = make_engine()
    engine.load_checkpoint(folder / case)
    report(case, relative_error(torch.tensor([step(engine), step(engine)]), torch.tensor(want)))
    return engine


def own_layers(folder):
    for kind, sizes in (("own", {}), ("granitemoe", dict(num_local_experts=8))):
        want = one_step(build(kind, **sizes))[0]
        for ep in (1, 2, 4):
            forget_groups()
            for stage in (0, 1, 2):
                engine = start(prepare(build(kind, expert_group(ep), **sizes)), stage)
                step(engine)
                report(f"{kind} at EP {ep}, ZeRO {stage}", largest_error(engine.module, want))

    forget_groups()
    for stage, kind, sizes in ((0, "own", {}), (1, "granitemoe", {}), (2, "mixtral", dict(hidden_act="prelu"))):

        def make_engine(stage=stage, kind=kind, sizes=sizes):
            return start(prepare(build(kind, expert_group(2), **sizes)), stage, ADAM)

        engine = resume(f"resuming {kind} at ZeRO {stage}", make_engine, folder)
        if kind == "granitemoe":
            export(engine, folder / "exported")
            plain = type(engine.module).from_pretrained(folder / "exported")
            report("export", relative_error(engine(TOKENS).logits, plain(TOKENS).logits))

    with pytest.raises(NotImplementedError, match="cannot move under DeepSpeed"):
        rebalance(engine.module, {})
    with pytest.raises(RuntimeError, match="DeepSpeed overwrites"):
        start(build("own", expert_group(2)), 0)
    with pytest.raises(AssertionError, match="Stage 3"):
        start(prepare(build("own", expert_group(2))), 3)
    with pytest.raises(ValueError, match="but DeepSpeed's group has"):
        start(prepare(build("own", dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])), 0)
    with pytest.raises(ValueError, match="equal shares"):
        prepare(build("own", expert_group(2), experts=3))
    with pytest.raises(ValueError, match="no AutoEP layers"):
        accelerate(start(torch.nn.Linear(2, 2), 0))


def autoep_engine(plain, ep, stage, optimizer=SGD, more=None, **options):
    parallel = {"enabled": True, "autoep_size": ep, "use_grouped_mm": False} | options
    return start(copy.deepcopy(plain), stage, optimizer, expert_parallel=parallel, **more or {})


def autoep_error(engine, want, ep):
    """AutoEP renames the routers, and holds gate and up apart."""
    errors = []
    for name, parameter in engine.module.named_parameters():
        prefix, _, last = name.replace("router.gate.", "gate.").rpartition(".")
        if last in ("w1", "w2", "w3"):
            gate, up = want[f"{prefix}.gate_up_proj"].chunk(2, dim=1)
            expected = dict(w1=gate, w2=want[f"{prefix}.down_proj"], w3=up)[last].chunk(ep)[dist.get_rank() % ep]
        else:
            expected = want[f"{prefix}.{last}"]
        whole = safe_get_full_fp32_param(parameter) if hasattr(parameter, "ds_id") else parameter
        errors.append(relative_error(whole, expected))
    return max(errors)


def autoep(folder):
    plain = build("mixtral", num_local_experts=8)
    want = one_step(plain)[0]
    for ep in (1, 2, 4):
        forget_groups()
        for stage in (0, 1, 2, 3):
            transport = TransportConfig("static", 12, chunks=2) if stage % 2 else TransportConfig()
            engine = accelerate(autoep_engine(plain, ep, stage), transport=transport)
            step(engine)
            report(f"AutoEP at EP {ep}, ZeRO {stage}", autoep_error(engine, want, ep))

    forget_groups()
    for stage in (0, 2, 3):
        resume(f"resuming AutoEP at ZeRO {stage}", lambda s=stage: accelerate(autoep_engine(plain, 2, s, ADAM)), folder)

    for case, model, options in (
        ("scores before the experts", plain, dict(score_apply="pre")),
        ("a gated shared expert", build("qwen2_moe"), {}),
        ("another activation", plain, dict(expert_activation="geglu_tanh")),
        ("a clamped activation", plain, dict(expert_activation="swiglu_oai")),
    ):
        engines = [autoep_engine(model, 2, 1, **options) for _ in range(2)]
        accelerate(engines[0])
        for engine in engines:
            step(engine)
        pairs = zip(*([*engine.module.parameters(), *engine.module.buffers()] for engine in engines), strict=True)
        report(f"{case}, against stock AutoEP", max(relative_error(*pair) for pair in pairs))


def folded_tensor_parallelism():
    attention = [
        {"patterns": [r".*\.[qkv]_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*\.o_proj\.weight$"], "partition_type": "row"},
    ]
    folded = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": attention}}
    with pytest.raises(NotImplementedError, match="folded tensor parallelism"):
        accelerate(autoep_engine(build("mixtral", num_local_experts=8), 2, 0, more={"tensor_parallel": folded}))


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute's build that only speeds CPUs up
deepspeed.init_distributed("gloo")
build("mixtral")  # for its imports
gc.freeze()  # each engine starts several full collections
{"own": own_layers, "autoep": autoep}[sys.argv[1]](Path(sys.argv[2]))
forget_groups()
for check in FEATURES:
    check(Host(sys.argv[1], Path(sys.argv[2], check.__name__)))
    report(check.__name__, 0)
if sys.argv[1] == "autoep":
    folded_tensor_parallelism()  # last, since DeepSpeed keeps its tensor-parallel groups for the whole process
dist.destroy_process_group()
