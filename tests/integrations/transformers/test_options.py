"""`precision`, `invariant` and `backend` in a transformers model, by every way in."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from ep_moe import Mxfp4Weight, SwiGLU, TransportConfig, fused_experts, reference, simulate
from ep_moe.cli import main
from ep_moe.layer.model import expert_shards
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport import choice

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
quantized = pytest.importorskip("quantized_folders")
from ep_moe.integrations.transformers import decoding, from_pretrained, generate, parallelize, register  # noqa: E402

WIDE = dict(num_hidden_layers=1, hidden_size=128, intermediate_size=128)  # fp8 has blocks of 128.
GPT_OSS = dict(activation=SwiGLU(1.702, 7.0, 1.0), interleaved=True)
TOKENS = torch.arange(3, 15).view(2, 6)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def inputs(width, dtype=torch.float32, tokens=12):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, width, generator=generator).to(dtype)
    weights, ids = torch.rand(tokens, 6, generator=generator).topk(2)
    return x, ids, weights


def results(run, x, ids, weights):
    """The output, and the gradients of the tokens and of the routing weights."""
    x = x.clone().requires_grad_()
    weights = weights.clone().requires_grad_()
    out = run(x, ids, weights)
    out.backward(x.detach().flip(1))
    return [out.detach(), x.grad, weights.grad]


def directly(experts, function=fused_experts, **options):
    """The module's weights in a function that knows nothing of transformers."""
    w13, w2 = experts.gate_up_proj, experts.down_proj
    if experts.is_transposed:
        w13, w2 = w13.mT, w2.mT
        options |= GPT_OSS | dict(b13=experts.gate_up_proj_bias, b2=experts.down_proj_bias)
    return lambda x, ids, weights: function(x, w13, w2, ids, weights, **options)


def with_plug_in(model, **options):
    register("ep_moe_with_options", **options)
    model.set_experts_implementation("ep_moe_with_options")
    return model


def take_over(way, plain, folder, group, **options):
    if way == "from_pretrained":
        return from_pretrained(folder, group, **options)
    model = copy.deepcopy(plain)
    return parallelize(model, group, **options) if way == "parallelize" else with_plug_in(model, **options)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("way", "ranks"), [("register", 1), ("parallelize", 2), ("from_pretrained", 3)])
def test_fp8_gives_what_fused_experts_gives(family, way, ranks, tmp_path):
    plain = families.tiny_model(family, **WIDE)
    plain.save_pretrained(tmp_path)
    batch = inputs(128)

    def on_rank(group):
        experts = experts_of(take_over(way, plain, tmp_path, group, precision="fp8"))
        mine = [tensor if group.rank() == 0 else tensor[:0] for tensor in batch]
        return results(experts, *mine), [experts.gate_up_proj.grad, experts.down_proj.grad]

    outcomes = simulate(on_rank, ranks)
    got = outcomes[0][0] + [torch.cat(parts) for parts in zip(*(weights for _, weights in outcomes), strict=True)]

    def expected(*function, **options):
        experts = copy.deepcopy(experts_of(plain))
        of_tokens = results(directly(experts, *function, **options), *batch)
        return [*of_tokens, experts.gate_up_proj.grad, experts.down_proj.grad]

    for ours, in_fp8, exact in zip(got, expected(precision="fp8"), expected(reference.experts), strict=True):
        assert reference.relative_error(ours, in_fp8) < 1e-5
        assert 1e-3 < reference.relative_error(ours, exact) < 0.15


def test_fp8_on_an_mxfp4_checkpoint(tmp_path):
    state = quantized.write_mxfp4(tmp_path)
    stored = {key.rpartition(".")[2]: value for key, value in state.items() if "layers.0.mlp.experts" in key}
    w13 = Mxfp4Weight(stored["gate_up_proj_blocks"], stored["gate_up_proj_scales"])
    w2 = Mxfp4Weight(stored["down_proj_blocks"], stored["down_proj_scales"])
    options = GPT_OSS | dict(b13=stored["gate_up_proj_bias"], b2=stored["down_proj_bias"])
    batch = inputs(256)

    def expected(precision):
        return results(lambda x, *routing: fused_experts(x, w13, w2, *routing, precision=precision, **options), *batch)

    def on_rank(group):
        return results(experts_of(from_pretrained(tmp_path, group, precision="fp8", dtype=torch.float32)), *batch)

    for got, in_fp8, full in zip(simulate(on_rank, 2)[1], expected("fp8"), expected("full"), strict=True):
        assert reference.relative_error(got, in_fp8) < 1e-5
        assert 1e-3 < reference.relative_error(got, full) < 0.15


@pytest.mark.parametrize(
    ("way", "ranks", "transport"),
    [
        ("register", 1, TransportConfig()),
        ("parallelize", 2, TransportConfig()),
        ("parallelize", 3, TransportConfig("static", max_tokens=6)),
        ("from_pretrained", 4, TransportConfig()),
    ],
    ids=["plug-in", "2 ranks", "3 static ranks", "4 ranks"],
)
def test_invariant_experts_keep_their_bits(way, ranks, transport, tmp_path):
    plain = families.tiny_model("gpt_oss", num_hidden_layers=1).bfloat16()
    plain.save_pretrained(tmp_path)
    batch = inputs(32, torch.bfloat16)

    def on_rank(group):
        experts = experts_of(take_over(way, plain, tmp_path, group, invariant=True, transport=transport))
        mine = [tensor.chunk(ranks)[group.rank()] for tensor in batch]
        return results(experts, *mine), experts.down_proj.grad

    outcomes = simulate(on_rank, ranks)
    got = [torch.cat(parts) for parts in zip(*(of_tokens for of_tokens, _ in outcomes), strict=True)]
    whole = experts_of(plain)
    want = results(directly(whole, invariant=True), *batch)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert reference.relative_error(torch.cat([grad for _, grad in outcomes]), whole.down_proj.grad) < 2e-2
    assert reference.relative_error(got[0], directly(whole, reference.experts)(*batch)) < 2e-2


@pytest.mark.parametrize(("invariant", "experts_per_row"), [(False, 2), (True, 1)])
def test_the_transport_is_chosen_for_the_experts_that_a_row_serves(invariant, experts_per_row, monkeypatch):
    asked = []
    monkeypatch.setattr(choice, "launched_ranks_per_node", lambda group: 1)
    monkeypatch.setattr(choice, "pays_off", lambda ranks, per_node, top_k, waves: asked.append(top_k))
    plain = families.tiny_model("mixtral", num_hidden_layers=1)
    simulate(lambda group: parallelize(copy.deepcopy(plain), group, invariant=invariant), 2)
    assert asked == [experts_per_row] * 2


def test_a_graphs_steps_keep_the_options(monkeypatch):
    monkeypatch.setattr(decoding, "has_graphs", lambda device: True)
    monkeypatch.setattr(decoding, "capture", lambda step, device: step)
    monkeypatch.setattr(decoding, "capture_unsupported_reason", lambda shards: None)
    plain = families.tiny_model("mixtral", **WIDE)

    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group, precision="fp8", invariant=True)
        experts = experts_of(model)
        options = experts.runner.options
        used = set()
        experts.register_forward_pre_hook(
            lambda *_: used.add((type(experts.transport).__name__, experts.runner.options))
        )
        settings = dict(max_new_tokens=4, eos_token_id=None, do_sample=False)
        assert generate(model, [[5, 6], [7]], **settings) == generate(model, [[5, 6], [7]], graph=False, **settings)
        assert used == {("AllToAll", options), ("StaticAllToAll", options)}
        assert (options.precision, options.invariant) == ("fp8", True)

    simulate(on_rank, 2)


@pytest.mark.parametrize("way", ["parallelize", "from_pretrained"])
@pytest.mark.parametrize(
    ("activation", "options", "message"),
    [
        ("mish", dict(precision="fp8"), "precision='fp8' cannot be combined with an activation of your own"),
        ("mish", dict(invariant=True), "invariant=True cannot be combined with an activation of your own"),
        ("silu", dict(invariant=True, transport=TransportConfig(fp8=True)), "with a transport with fp8=True"),
        ("silu", dict(precision="fp4"), "precision must be 'full' or 'fp8'"),
    ],
)
def test_what_does_not_combine_is_refused_before_the_model_changes(way, activation, options, message, tmp_path):
    plain = families.tiny_model("mixtral", num_hidden_layers=2, hidden_act=activation)
    plain.save_pretrained(tmp_path)

    def on_rank(group):
        with pytest.raises(ValueError, match=message):
            parallelize(plain, group, **options) if way == "parallelize" else from_pretrained(
                tmp_path, group, **options
            )

    simulate(on_rank, 2)
    assert not expert_shards(plain)


def test_one_odd_layer_leaves_the_others_whole():
    plain = families.tiny_model("mixtral", num_hidden_layers=2)
    plain.model.layers[1].mlp.experts.act_fn = torch.nn.ReLU()
    with pytest.raises(ValueError, match="activation of your own"):
        simulate(lambda group: parallelize(plain, group, invariant=True), 1)
    assert not expert_shards(plain)
    with pytest.raises(TypeError, match="precison is no option"):
        register("misspelled", precison="fp8")


def test_a_later_activation_that_does_not_combine_raises_on_every_rank():
    plain = families.tiny_model("mixtral", num_hidden_layers=1)

    def on_rank(group):
        experts = experts_of(parallelize(copy.deepcopy(plain), group, invariant=True))
        if group.rank() == 1:
            experts.act_fn = torch.nn.ReLU()
        with pytest.raises((ValueError, RuntimeError), match="activation of your own"):
            experts(*inputs(32))

    simulate(on_rank, 2)


@pytest.mark.parametrize("way", ["register", "parallelize", "adapter first"])
def test_fp8_refuses_an_adapter_on_the_experts_alone(way):
    peft = pytest.importorskip("peft")
    plain = families.tiny_model("mixtral", **WIDE)
    refusal = "precision='fp8' cannot be combined with LoRA"

    def adapted(model, **targets):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **targets))

    def on_rank(group):
        if way == "adapter first":
            model = adapted(copy.deepcopy(plain), target_parameters=["experts.down_proj"])
            with pytest.raises(ValueError, match=refusal):
                parallelize(model, group, precision="fp8")
            assert not expert_shards(model)
            return
        model = take_over(way, plain, None, group, precision="fp8")
        with pytest.raises(ValueError, match=refusal):
            adapted(model, target_parameters=["experts.down_proj"])
        assert not any("lora" in name or not weight.requires_grad for name, weight in model.named_parameters())
        adapted(model)(TOKENS, labels=TOKENS).loss.backward()
        assert model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.grad.any()

    simulate(on_rank, 2)


@pytest.mark.parametrize("way", ["register", "parallelize"])
@pytest.mark.parametrize("family", ["mixtral", "nemotron_h", "ergo"])  # These have SwiGLU, no gate, and a norm.
def test_a_forward_builds_no_runner(family, way, monkeypatch):
    if family not in families.all_families():
        pytest.skip("this release has no such family on the experts interface")
    plain = families.tiny_model(family)

    def on_rank(group):
        model = take_over(way, plain, None, group)
        model(TOKENS, use_cache=False)
        monkeypatch.delattr(ExpertRunner, "__init__")
        return model(TOKENS[:1], use_cache=False).logits

    torch.testing.assert_close(simulate(on_rank, 1)[0], plain(TOKENS[:1], use_cache=False).logits)


def test_a_model_follows_a_change_of_plug_in():
    model = families.tiny_model("mixtral", **WIDE)
    batch = inputs(128)
    for precision in ("full", "fp8", "full"):
        experts = experts_of(with_plug_in(model, precision=precision))
        assert torch.equal(experts(*batch), directly(experts, precision=precision)(*batch))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_its_own_activation_and_does_not_keep_the_original(clone):
    experts = experts_of(with_plug_in(families.tiny_model("mixtral", num_hidden_layers=1, hidden_act="prelu")))
    want = experts(*inputs(32)).detach()
    twin = clone(experts)
    experts.act_fn.weight.data += 1
    assert torch.equal(twin(*inputs(32)), want)
    gone = weakref.ref(twin)
    gc.disable()
    try:
        del twin
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("way", ["register", "parallelize"])
@pytest.mark.parametrize("options", [dict(precision="fp8"), dict(invariant=True)], ids=["fp8", "invariant"])
def test_the_options_compile_as_one_graph(way, options):
    plain = families.tiny_model("mixtral", **WIDE)

    def on_rank(group):
        experts = experts_of(take_over(way, plain, None, group, **options))
        want = results(experts, *inputs(128))
        got = results(torch.compile(experts, backend="aot_eager", fullgraph=True), *inputs(128))
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    torch.compiler.reset()
    simulate(on_rank, 1)


@pytest.mark.parametrize(
    "command",
    ["run {0} --prompt=w5 --max-new-tokens=2", "train {0} --text={0}/text.txt --steps=1 --batch=2 --length=4"],
    ids=["run", "train"],
)
def test_the_command_passes_its_flags_on(command, tmp_path, monkeypatch):
    families.tiny_model("mixtral", **WIDE).save_pretrained(tmp_path)
    families.word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("w5 w6 w7 " * 20)
    monkeypatch.chdir(tmp_path)
    used = set()
    start = ExpertRunner.start
    monkeypatch.setattr(ExpertRunner, "start", lambda self, *given: used.add(self.options) or start(self, *given))
    arguments = [*command.format(tmp_path).split(), "--device=cpu", "--ranks=2", "--traceback"]
    assert main([*arguments, "--precision=fp8", "--invariant"]) == 0
    assert {(options.precision, options.invariant) for options in used} == {("fp8", True)}


def test_a_run_resumes_only_with_its_options(tmp_path, capsys):
    families.tiny_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    families.word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("w5 w6 w7 " * 20)
    arguments = f"train {tmp_path} --text={tmp_path}/text.txt --batch=1 --length=4 --device=cpu".split()
    arguments += [f"--checkpoint={tmp_path}/saved", "--resume"]
    assert main([*arguments, "--steps=1"]) == 0
    assert main([*arguments, "--steps=2", "--invariant"]) != 0
    assert "--invariant is True, not False" in capsys.readouterr().err
    assert main([*arguments, "--precision=fp8", "--lora=2"]) != 0
    assert "cannot be combined with LoRA" in capsys.readouterr().err
