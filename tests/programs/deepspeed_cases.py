"""Under torchrun at 4 ranks: DeepSpeed against one process. usage: deepspeed_cases.py FOLDER CASE... --way=WAY

tests/integrations/test_deepspeed.py lists the cases. One process runs many engines, because importing DeepSpeed takes
longer than any of them.
"""

import argparse
import copy
import gc
import sys
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.ep_experts import register_expert_activation
from deepspeed.utils import groups, safe_get_full_fp32_param

sys.path.insert(0, str(Path(__file__).parent.parent))
from hosts import CLIP, TOKENS, assert_even_loads, assert_runs_as_fused_experts, build, largest_error, loss, one_step
from jobs import each_case

from ep_moe import AllToAll, Placement, TransportConfig, integrations
from ep_moe.integrations.deepspeed import accelerate, expert_group, prepare
from ep_moe.layer.model import expert_shards
from ep_moe.reference import relative_error
from ep_moe.training import rebalance

TOLERANCE = 1e-5
ADAM = {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}}
SGD = {"type": "SGD", "params": {"lr": 1}}
OPTIONS = {
    "fp8": dict(precision="fp8"),
    "invariant": dict(invariant=True),
    "fp8_invariant": dict(precision="fp8", invariant=True),
}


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
    value = loss(engine, TOKENS.chunk(4)[dist.get_rank()])
    engine.backward(value)
    engine.step()
    return value.item()


def two_steps(engine):
    return torch.tensor([step(engine), step(engine)])


def assert_resumes(make_engine, folder):
    engine = make_engine()
    two_steps(engine)
    engine.save_checkpoint(folder)
    want = two_steps(engine)
    engine = make_engine()
    engine.load_checkpoint(folder)
    assert relative_error(two_steps(engine), want) < TOLERANCE


class Cases:
    def __init__(self, folder):
        self.folder = folder

    def feature(self, name):
        import deepspeed_features  # It imports transformers and PEFT, which the quick case does without.

        deepspeed_features.FEATURES[name](deepspeed_features.Host(isinstance(self, AutoEP), self.folder))


class Prepared(Cases):
    def step(self, kind, ep, stage):
        sizes = {} if kind == "own" else dict(num_local_experts=8)
        want, _ = one_step(build(kind, **sizes))
        engine = start(prepare(build(kind, expert_group(ep), **sizes)), stage)
        step(engine)
        assert largest_error(engine.module, want) < TOLERANCE

    def borrowing(self):
        want, _ = one_step(build("own"))
        engine = start(prepare(build("own", expert_group(2), transport=TransportConfig(borrow=True))), 2)
        step(engine)
        assert_even_loads(engine.module)
        assert largest_error(engine.module, want) < TOLERANCE

    def options(self, name):
        """The layers keep the options that they were built with."""
        options = OPTIONS[name] | dict(backend="torch")
        engine = start(prepare(build("own", expert_group(2), **options)), 0)
        step(engine)
        experts = engine.module.layers[0].experts
        assert experts.runner.options.backend == "torch"
        weights = dict(w13=experts.w13, w2=experts.w2, b13=experts.b13, b2=experts.b2)
        assert_runs_as_fused_experts(experts, weights, experts.layout.group, **options)
        assert accelerate(engine, **options) is engine
        with pytest.raises(ValueError, match="already runs on ep_moe with backend='torch'"):
            accelerate(engine, backend="auto")

    def resuming(self, kind, stage):
        sizes = dict(hidden_act="prelu") if kind == "mixtral" else {}
        assert_resumes(lambda: start(prepare(build(kind, expert_group(2), **sizes)), stage, ADAM), self.folder)

    def exporting_a_trained_model(self):
        engine = start(prepare(build("granitemoe", expert_group(2))), 1, ADAM)
        two_steps(engine)
        integrations.transformers.export(engine, self.folder)
        plain = type(engine.module).from_pretrained(self.folder)
        assert relative_error(engine(TOKENS).logits, plain(TOKENS).logits) < TOLERANCE

    def refusals(self):
        with pytest.raises(NotImplementedError, match="cannot move under DeepSpeed"):
            rebalance(start(prepare(build("own", expert_group(2))), 2).module, {})
        with pytest.raises(RuntimeError, match="DeepSpeed overwrites"):
            start(build("own", expert_group(2)), 0)
        with pytest.raises(AssertionError, match="Stage 3"):
            start(prepare(build("own", expert_group(2))), 3)
        strided, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        with pytest.raises(ValueError, match="but DeepSpeed's group has"):
            start(prepare(build("own", strided)), 0)
        with pytest.raises(ValueError, match="equal shares"):
            prepare(build("own", expert_group(2), experts=3))
        with pytest.raises(ValueError, match="no AutoEP layers"):
            accelerate(start(torch.nn.Linear(2, 2), 0))


def mixtral():
    return build("mixtral", num_local_experts=8)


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


class AutoEP(Cases):
    def step(self, ep, stage):
        want, _ = one_step(mixtral())
        transport = TransportConfig("static", 12, chunks=2) if stage % 2 else TransportConfig()
        engine = accelerate(autoep_engine(mixtral(), ep, stage), transport=transport)
        step(engine)
        assert autoep_error(engine, want, ep) < TOLERANCE

    def borrowing(self, stage):
        want, _ = one_step(mixtral())
        engine = accelerate(autoep_engine(mixtral(), 2, stage), transport=TransportConfig(borrow=True))
        step(engine)
        assert_even_loads(engine.module)
        assert autoep_error(engine, want, 2) < TOLERANCE

    def options(self, name, ep):
        options = OPTIONS[name] | dict(backend="torch")
        engine = accelerate(autoep_engine(mixtral(), ep, 0), **options)
        step(engine)
        experts = engine.module.model.layers[1].mlp.experts
        assert experts.runner.options.backend == "torch"
        weights = dict(w13=(experts.w1, experts.w3), w2=experts.w2)
        assert_runs_as_fused_experts(experts, weights, experts.layout.group, **options)

    def resuming(self, stage):
        assert_resumes(lambda: accelerate(autoep_engine(mixtral(), 2, stage, ADAM)), self.folder)

    def against_stock(self, variant):
        settings = {
            "scores_first": dict(score_apply="pre"),
            "invariant_scores_first": dict(score_apply="pre"),
            "gated_shared_expert": {},
            "geglu": dict(expert_activation="geglu_tanh"),
            "clamped_swiglu": dict(expert_activation="swiglu_oai"),
        }[variant]
        model = build("qwen2_moe") if variant == "gated_shared_expert" else mixtral()
        ours = accelerate(autoep_engine(model, 2, 1, **settings), invariant=variant.startswith("invariant"))
        stock = autoep_engine(model, 2, 1, **settings)
        step(ours)
        step(stock)
        got = [*ours.module.parameters(), *ours.module.buffers()]
        want = [*stock.module.parameters(), *stock.module.buffers()]
        assert max(relative_error(*pair) for pair in zip(got, want, strict=True)) < TOLERANCE

    def refusals(self):
        """Only the last layer conflicts with fp8, so a refusal that came late would have changed the first."""

        def rounding(num_experts, group):
            return AllToAll(num_experts, group, fp8=True)

        def placed(num_experts, group):
            return AllToAll(num_experts, group, placement=Placement.contiguous(num_experts, group.size()))

        engine = autoep_engine(mixtral(), 2, 0)
        register_expert_activation("sine", lambda gate, up, alpha, limit: gate.sin() * up)
        engine.module.model.layers[1].mlp.experts.activation = "sine"
        for arguments, error, message in (
            (dict(precision="fp8"), ValueError, "cannot be combined with an activation of your own"),
            (dict(invariant=True, transport=TransportConfig(fp8=True)), ValueError, "a transport with fp8=True"),
            (dict(invariant=True, transport=rounding), ValueError, "a transport with fp8=True"),
            (dict(transport=placed), NotImplementedError, "takes no placement"),
            (dict(precision="fp4"), ValueError, "precision must be"),
            (dict(activation=None), TypeError, "activation is no option"),
        ):
            with pytest.raises(error, match=message):
                accelerate(engine, **arguments)
            assert not expert_shards(engine.module)
        accelerate(engine)
        with pytest.raises(ValueError, match="already runs on ep_moe with invariant=False"):
            accelerate(engine, invariant=True)

    def folded_tensor_parallelism(self):
        attention = [
            {"patterns": [r".*\.[qkv]_proj\.weight$"], "partition_type": "column"},
            {"patterns": [r".*\.o_proj\.weight$"], "partition_type": "row"},
        ]
        folded = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": attention}}
        with pytest.raises(NotImplementedError, match="folded tensor parallelism"):
            accelerate(autoep_engine(mixtral(), 2, 0, more={"tensor_parallel": folded}))


WAYS = {"prepared": Prepared, "autoep": AutoEP}
parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("cases", nargs="+")
parser.add_argument("--way", choices=WAYS, required=True)
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # This skips a minute's build that only speeds CPUs up.
deepspeed.init_distributed("gloo")
for (name, *arguments), folder in each_case(args.folder, args.cases):
    forget_groups()
    gc.freeze()  # Each engine starts several full collections, which can then skip what is imported.
    getattr(WAYS[args.way](folder), name)(*arguments)
dist.destroy_process_group()
