import copy
import re

import pytest
import torch
from cases import DEVICE, assert_close
from processes import ON_CPUS, PROGRAMS, succeeded, torchrun

from ep_moe import GeGLU, ReLU2, SwiGLU, TransportConfig, integrations, simulate
from ep_moe.activation import FusedActivation
from ep_moe.cli import main
from ep_moe.integrations.recognition import recognize
from ep_moe.layer.model import expert_shards

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
from_pretrained, parallelize = integrations.transformers.from_pretrained, integrations.transformers.parallelize
export, tiny_model = integrations.transformers.export, families.tiny_model

FAMILIES = """mixtral qwen3_moe qwen3_5_moe_text deepseek_v3 deepseek_v4 gpt_oss olmoe granitemoe nemotron_h qwen2_moe
    glm4_moe gemma4_text minimax_m3_vl_text openai_privacy_filter ergo longcat_flash inkling2_text""".split()  # noqa: SIM905


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_export(family, tmp_path):
    if family not in families.all_families():
        pytest.skip("this release has no such family on the experts interface")
    plain = tiny_model(family)
    for way, ranks in (("ep_moe", 1), ("parallelize", 1), ("from_pretrained", 2)):
        error, where = families.compare(plain, way, ranks, tmp_path)
        assert error < 1e-4, (way, where)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("mixtral", dict(num_local_experts=13)), ("olmoe", dict(num_experts=3)), ("gpt_oss", dict(num_local_experts=3))],
)
@pytest.mark.parametrize("way", ["parallelize", "from_pretrained"])
def test_uneven_and_empty_shares(family, sizes, way, tmp_path):
    assert families.compare(tiny_model(family, **sizes), way, 4, tmp_path)[0] < 1e-5


@pytest.mark.parametrize(
    ("family", "sizes", "fused"),
    [
        ("mixtral", {}, SwiGLU()),
        ("mixtral", dict(hidden_act="quick_gelu"), SwiGLU(1.702)),
        ("gpt_oss", {}, SwiGLU(1.702, 7.0, 1.0)),
        ("deepseek_v4", dict(swiglu_limit=2.5), SwiGLU(limit=2.5)),
        ("mixtral", dict(hidden_act="gelu"), GeGLU()),
        ("mixtral", dict(hidden_act="relu"), None),
        ("mixtral", dict(hidden_act="prelu"), None),
        ("nemotron_h", {}, ReLU2()),
        ("gemma4_text", {}, GeGLU("tanh")),
    ],
)
def test_which_activations_are_fused(family, sizes, fused, tmp_path):
    plain = tiny_model(family, **sizes)
    (model,) = simulate(lambda group: parallelize(copy.deepcopy(plain), group), 1)
    used = [shard.runner.options.activation for shard in expert_shards(model).values()]
    if DEVICE == "cuda" and not isinstance(fused, SwiGLU):  # Only SwiGLU is a default there.
        fused = None
    assert {activation if isinstance(activation, FusedActivation) else None for activation in used} == {fused}
    assert families.compare(plain, "parallelize", 2, tmp_path)[0] < 1e-4


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda g, u: torch.nn.functional.silu(g).clamp(max=7) * u.clamp(-5, 5),
        lambda g, u: SwiGLU(limit=7)(g.clamp(min=-7), u),
        lambda g, u: SwiGLU()(g.clamp(max=7), u),
        lambda g, u: SwiGLU()(u, g),
        lambda g, u: SwiGLU()(g, u).roll(1, 1),
        lambda g, u: SwiGLU()(g, u).clamp(max=1e4),
        lambda g, u: 1.001 * SwiGLU()(g, u),
        lambda g, u: g * u.square(),
    ],
)
def test_a_similar_activation_is_not_taken_for_swiglu(near_miss):
    assert recognize(lambda pre: near_miss(*pre.chunk(2, 1)), 32, interleaved=False) is None


def test_the_implementation_is_chosen_at_loading_and_skips_marked_slots(tmp_path):
    plain = tiny_model("mixtral").to(DEVICE)
    plain.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="ep_moe").to(DEVICE)
    x, weights, ids = torch.randn(2, 32, device=DEVICE), torch.rand(2, 2, device=DEVICE), [[1, 6], [6, 6]]
    ids = torch.tensor(ids, device=DEVICE)
    got = ours.model.layers[0].mlp.experts(x, ids, weights)
    want = plain.model.layers[0].mlp.experts(x, ids % 6, weights * (ids < 6))
    assert_close(dict(out=got), dict(out=want), torch.float32)


@pytest.mark.slow
def test_as_a_plug_in_of_transformers_own_parallelism(tmp_path):
    if not hasattr(pytest.importorskip("transformers.distributed.expert_parallel"), "EPImplementationInterface"):
        pytest.skip("this release has no such registry")
    tiny_model("mixtral").save_pretrained(tmp_path)
    report = succeeded(torchrun(2, PROGRAMS / "transformers_plugin.py", tmp_path, **ON_CPUS))
    assert report.count("matches") == 3


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_a_rank_reads_only_its_experts(family, tmp_path):
    from ep_moe.integrations.transformers.interface import expert_modules
    from ep_moe.integrations.transformers.loading.files import read_checkpoint, take_state

    plain = tiny_model(family, num_local_experts=6)
    plain.save_pretrained(tmp_path)
    checkpoint = read_checkpoint([str(tmp_path / "model.safetensors")], plain)
    share = take_state(checkpoint, plain, dict.fromkeys(expert_modules(plain), range(2, 4)), (), torch.float32)
    experts = sum(p.numel() for name, p in plain.named_parameters() if ".experts." in name)
    assert sum(t.numel() for t in share.values()) == plain.num_parameters() - experts + experts // 3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_another_transport_under_torch_compile(family, tmp_path):
    plain, tokens = tiny_model(family), torch.randint(3, 60, (2, 5))
    plain.save_pretrained(tmp_path)

    def on_rank(group):
        model = from_pretrained(tmp_path, group, transport=TransportConfig("static", max_tokens=10, chunks=2))
        with pytest.raises(ValueError, match="20 tokens exceed"):
            model(tokens.repeat(2, 1))
        for layer in model.model.layers:
            layer.mlp.compile(fullgraph=True, backend="aot_eager")
        return model(tokens).logits

    assert_close(dict(logits=simulate(on_rank, 2)[1]), dict(logits=plain(tokens).logits), torch.float32)


def test_options_reach_transformers(tmp_path):
    plain = tiny_model("mixtral")
    plain.generation_config.max_new_tokens = 7
    plain.save_pretrained(tmp_path, variant="small")
    options = dict(dtype=torch.bfloat16, attn_implementation="eager", router_jitter_noise=0.5, variant="small")
    model = simulate(lambda group: from_pretrained(tmp_path, group, **options), 2)[0]
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (model.config.router_jitter_noise, model.generation_config.max_new_tokens) == (0.5, 7)


def test_saving_never_loses_experts(tmp_path):
    plain = tiny_model("mixtral")
    plain.save_pretrained(tmp_path)

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group)
        for part in (model, model.model):
            with pytest.raises(NotImplementedError, match="lose the others"):
                part.save_pretrained(tmp_path)
        with pytest.raises(FileExistsError, match=r"already holds model\.safetensors"):
            export(model, tmp_path)

    simulate(on_rank, 2)


@pytest.mark.parametrize(
    ("family", "change", "error", "message"),
    [
        ("llama", None, ValueError, "LlamaForCausalLM is not a Mixture-of-Experts model"),
        ("mixtral", lambda e: e.to(torch.float8_e4m3fn), NotImplementedError, "3.mlp.experts.*is quantized: gate_up"),
        ("mixtral", lambda e: setattr(e, "gain", torch.nn.Parameter()), NotImplementedError, "but it has.*gain"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(family, change, error, message):
    model = tiny_model(family)
    if change:
        change(model.model.layers[3].mlp.experts)
    with pytest.raises(error, match=message):
        simulate(lambda group: parallelize(model, group), 1)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_shard_is_named(damage, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path, max_shard_size="40KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(OSError, match=shard.name):
        simulate(lambda group: from_pretrained(tmp_path, group), 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_run_with_ranks_that_finish_at_different_steps(ranks, tmp_path, capsys):
    tokenizer = families.word_tokenizer()
    plain, prompts = tiny_model("mixtral"), ["w9 w8 w7", "w30", "w41 w42"]

    def answer(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        return plain.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]

    plain.generation_config.eos_token_id = int(answer(prompts[0])[2])
    want = [answer(prompt) for prompt in prompts]
    assert len({len(ids) for ids in want}) > 1
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "prompts.txt").write_text("\n\n".join(prompts), encoding="utf-8-sig", newline="\r\n")

    options = ["--prompts", str(tmp_path / "prompts.txt"), "--max-new-tokens=12", "--device=cpu", "--traceback"]
    assert main(["run", str(tmp_path), f"--ranks={ranks}", *options]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"\[rank \d\] .*\n(.*)", report) == [
        tokenizer.decode(ids, skip_special_tokens=True) for ids in want
    ]
    assert f"\n{sum(map(len, want))} tokens in" in report


def relu_gate(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return gate.relu() * up


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("family", "name", "value"),
    [("mixtral", "act_fn", torch.nn.ReLU()), ("mixtral", "_apply_gate", relu_gate), ("gpt_oss", "limit", 0.1)],
)
def test_a_change_of_the_activation_takes_effect(family, name, value, is_compiled):
    plain = tiny_model(family, num_hidden_layers=1)
    model = copy.deepcopy(plain)
    model.set_experts_implementation("ep_moe")
    plain.set_experts_implementation("batched_mm")
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, plain))
    inputs = torch.randn(4, 32), torch.rand(4, 6).topk(2).indices, torch.rand(4, 2)
    before = ours(*inputs)
    torch.compiler.reset()
    run = torch.compile(ours, backend="eager") if is_compiled else ours
    torch.testing.assert_close(run(*inputs), before)
    for experts in (ours, theirs):
        setattr(experts, name, value)
    assert not torch.allclose(theirs(*inputs), before)
    torch.testing.assert_close(run(*inputs), theirs(*inputs))


def test_layers_share_their_compiled_code():
    model = tiny_model("mixtral")
    model.set_experts_implementation("ep_moe")
    model(torch.tensor([[3, 4]]))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in copy.deepcopy(model).model.layers:
        torch.compile(layer.mlp, backend=backend, fullgraph=True)(torch.randn(1, 3, 32))
    assert len(graphs) == 1


ENDS_WITH_A_COLLECTIVE = """
import sys, time, torch
from ep_moe.integrations.transformers.loading.world import all_ranks

group = all_ranks()
torch.distributed.barrier()
sys.setswitchinterval(5)  # From here on, gloo's thread gets the GIL only if this one lets go of it.
torch.distributed.all_reduce(torch.ones(3), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


@pytest.mark.slow
def test_a_script_that_ends_with_a_collective_exits_cleanly(tmp_path):
    (tmp_path / "script.py").write_text(ENDS_WITH_A_COLLECTIVE)
    assert torchrun(2, tmp_path / "script.py", **ON_CPUS).returncode == 0
