"""Loading and exporting: all of a model comes back, and nothing of the user's is lost."""

import copy
import itertools
import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import parametrizations, parametrize, prune

from ep_moe import TransportConfig, simulate
from ep_moe.integrations.ddp import DistributedDataParallel

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
from safetensors.torch import load_file, save_file  # noqa: E402

from ep_moe.distributed.ranks import Ranks  # noqa: E402
from ep_moe.integrations.transformers import export, from_pretrained, parallelize, whole_weights  # noqa: E402
from ep_moe.integrations.transformers.exporting import staging  # noqa: E402
from ep_moe.integrations.transformers.exporting.checkpoint import require_exportable, write_model  # noqa: E402
from ep_moe.integrations.transformers.loading import world  # noqa: E402

TOKENS = torch.randint(3, 60, (2, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plain(tmp_path):
    model = families.tiny_model("mixtral", num_hidden_layers=2)
    model.save_pretrained(tmp_path / "model", max_shard_size="40KB")
    return model


def on_ranks(plain, step):
    return simulate(lambda group: step(parallelize(copy.deepcopy(plain), group)), 2)


def raises_on_all(error, message, step):
    def on_rank(group):
        with pytest.raises(error, match=message):
            step(group)

    simulate(on_rank, 2)


def tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def files(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_round_trip(plain, folder, **inputs):
    """The loaded model is of the same class and has the same output, and its export has the same tensors."""
    want = plain(**inputs).logits

    def on_rank(group):
        model = from_pretrained(folder / "model", group)
        assert isinstance(model, type(plain))
        torch.testing.assert_close(model(**inputs).logits, want, atol=1e-4, rtol=1e-4)
        export(copy.deepcopy(model), folder / "exported")

    simulate(on_rank, 2)
    torch.testing.assert_close(tensors(folder / "exported"), tensors(folder / "model"), rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(folder / "exported").architectures == [type(plain).__name__]


@pytest.mark.parametrize(("family", "text"), [("qwen3_5_moe", {}), ("qwen3_vl_moe", families.MROPE)])
def test_a_vision_language_model(family, text, tmp_path):
    (plain := families.tiny_vision_language_model(family, **text)).save_pretrained(tmp_path / "model")
    ids = torch.tensor([[5, 62, 60, 63, 7]])
    image = dict(pixel_values=torch.randn(4, 12), image_grid_thw=torch.tensor([[1, 2, 2]]))
    assert_round_trip(plain, tmp_path, input_ids=ids, mm_token_type_ids=(ids == 60).int(), **image)


def test_one_list_of_experts_for_two_modules(tmp_path):
    text = families.tiny_config("ernie4_5_vl_moe_text", num_hidden_layers=2).to_dict()
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2)
    config = transformers.CONFIG_MAPPING["ernie4_5_vl_moe"](text_config=text, vision_config=vision)
    (plain := transformers.AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path / "model")

    def on_rank(group):
        for name, weight in from_pretrained(tmp_path / "model", group).named_parameters():
            whole = plain.get_parameter(name)
            assert torch.equal(weight, whole.chunk(2)[group.rank()] if ".experts." in name else whole)

    simulate(on_rank, 2)


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_classifier(task, tmp_path):
    config = families.tiny_config("qwen3_moe", num_hidden_layers=1, num_labels=3)
    (plain := getattr(transformers, f"Qwen3MoeFor{task}")(config).eval()).save_pretrained(tmp_path / "model")
    assert_round_trip(plain, tmp_path, input_ids=TOKENS)


def test_a_prediction_layer_is_kept_or_no_longer_named(tmp_path, caplog):
    whole = families.tiny_model("glm4_moe", num_hidden_layers=3)
    whole.save_pretrained(tmp_path / "model")
    whole.config.num_hidden_layers, whole.config.num_nextn_predict_layers = 2, 1  # it is stored as one more layer
    whole.config.save_pretrained(tmp_path / "model")
    assert_round_trip(plain := type(whole).from_pretrained(tmp_path / "model"), tmp_path, input_ids=TOKENS)
    on_ranks(plain, lambda model: export(model, tmp_path / "without"))  # transformers has dropped it
    configs = (transformers.AutoConfig.from_pretrained(tmp_path / name) for name in ("exported", "without"))
    assert [config.num_nextn_predict_layers for config in configs] == [1, 0]
    assert "no multi-token prediction layer" in caplog.text


def test_ranks_share_an_offload_folder(plain, tmp_path):
    pytest.importorskip("accelerate")
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = dict(device_map=device_map | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload")

    @torch.no_grad()
    def on_rank(group):
        export(model := from_pretrained(tmp_path / "model", group, **options), tmp_path / "exported")
        with pytest.raises(NotImplementedError, match="cannot be offloaded"):
            from_pretrained(tmp_path / "model", group, quantize="fp8", **options)
        return model(TOKENS).logits

    torch.testing.assert_close(simulate(on_rank, 2), [plain(TOKENS).logits] * 2, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tensors(tmp_path / "exported"), tensors(tmp_path / "model"))


@pytest.mark.parametrize("way", ["../model/", "inner/../../model/", "..\\model\\", "absolute"])
def test_an_index_names_nothing_outside_its_folder(way, plain, tmp_path):
    path = shutil.copytree(tmp_path / "model", tmp_path / "given") / "model.safetensors.index.json"
    start, listed = f"{tmp_path}/model/" if way == "absolute" else way, json.loads(path.read_text())["weight_map"]
    path.write_text(json.dumps({"weight_map": {key: start + name for key, name in listed.items()}}))
    raises_on_all(ValueError, "outside its folder", lambda group: from_pretrained(tmp_path / "given", group))


def test_the_hubs_cache_links_its_files_to_another_folder(plain, tmp_path):
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    repository, commit = tmp_path / "models--some--one", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for blob in (tmp_path / "model").rename(repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = dict(cache_dir=tmp_path, local_files_only=True)
    logits = simulate(lambda group: from_pretrained("some/one", group, **options)(TOKENS).logits, 2)
    torch.testing.assert_close(logits[1], plain(TOKENS).logits, atol=1e-4, rtol=1e-4)

    def export_after_the_branch_has_moved(group):
        model = from_pretrained("some/one", group, **options)
        torch.distributed.barrier(group)
        (repository / "refs/main").write_text("1" * 40)
        export(model, tmp_path / "out")

    simulate(export_after_the_branch_has_moved, 2)
    assert (tmp_path / "out/preprocessor_config.json").read_text() == "{}"


def test_a_missing_expert_is_named_on_every_rank(plain, tmp_path):
    state = {key: tensor for key, tensor in tensors(tmp_path / "model").items() if "experts.4.w3" not in key}
    save_file(state, tmp_path / "model/model.safetensors")
    raises_on_all(ValueError, "expert 4 of .* is missing", lambda group: from_pretrained(tmp_path / "model", group))


@pytest.mark.parametrize("name", ["config.json", "pytorch_model.bin", "adapter_model.safetensors"])
def test_an_export_spares_another_models_files(name, plain, tmp_path):
    (tmp_path / name).write_text("the only copy")
    before = files(tmp_path)
    raises_on_all(FileExistsError, name, lambda group: export(parallelize(copy.deepcopy(plain), group), tmp_path))
    assert files(tmp_path) == before


def test_an_export_that_fails_leaves_nothing_and_can_be_repeated(tmp_path):
    plain = families.tiny_model("mixtral", num_hidden_layers=1, vocab_size=2048)
    (tmp_path / "notes.txt").write_text("mine")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def attempt(group):
        export(parallelize(copy.deepcopy(plain), group), tmp_path)

    plain.generation_config.temperature = 0.5  # with no do_sample
    raises_on_all(ValueError, "temperature", attempt)
    plain.generation_config.do_sample = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # the experts fit, the embeddings do not
    try:
        raises_on_all(Exception, "too large", attempt)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == {"notes.txt": b"mine"}
    simulate(attempt, 2)
    torch.testing.assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())
    assert not list(tmp_path.glob(".*"))


def test_an_export_waits_for_no_other_and_follows_one_that_was_killed(plain, tmp_path):
    folder, stage = tmp_path / "out", tmp_path / "out" / staging.STAGE
    with staging.staging(folder):
        raises_on_all(FileExistsError, "another job", lambda g: export(parallelize(copy.deepcopy(plain), g), folder))
        assert stage.is_dir()
    stage.mkdir()  # as a kill leaves it, halfway through the move
    (stage / ".moving").write_text("config.json\nmodel.safetensors.index.json")
    (stage / "model.safetensors.index.json").touch(), (folder / "config.json").touch()
    on_ranks(plain, lambda model: export(model, folder))
    torch.testing.assert_close(tensors(folder), tensors(tmp_path / "model"))


@pytest.mark.parametrize("moves", range(8))
def test_replacing_a_model_that_fails_at_any_move_leaves_the_old_one(moves, plain, tmp_path, monkeypatch):
    export(plain, folder := tmp_path / "out")
    before, rename, count = files(folder), Path.rename, itertools.count()
    monkeypatch.setattr(Path, "rename", lambda *paths: 1 / 0 if next(count) == moves else rename(*paths))
    plain.lm_head.weight.data += 1
    with pytest.raises(ZeroDivisionError):
        write_model(plain, folder, Ranks(None), None, replace=True)
    assert files(folder) == before


def test_an_export_gets_the_models_tokenizer_unless_the_folder_has_one(plain, tmp_path):
    (tokenizer := families.word_tokenizer()).save_pretrained(tmp_path / "model")
    tokenizer.add_tokens(["mine"]), tokenizer.save_pretrained(tmp_path / "own")
    for name, size in (("new", 64), ("own", 65)):
        simulate(lambda group, name=name: export(from_pretrained(tmp_path / "model", group), tmp_path / name), 2)
        assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / name)) == size


@pytest.mark.parametrize("is_early", [False, True], ids=["after parallelize", "before"])
def test_parametrized_weights_are_exported_as_their_values(is_early, plain, tmp_path):
    def parametrized(model):
        for module, name in ((model.model.layers[0].mlp.experts, "down_proj"), (model.lm_head, "weight")):
            parametrizations.weight_norm(module, name).parametrizations[name].original0.data *= 2
        return model

    def on_rank(group):
        model = copy.deepcopy(plain)
        model = parallelize(parametrized(model), group) if is_early else parametrized(parallelize(model, group))
        export(model, tmp_path / "out")
        return model(TOKENS).logits

    want = parametrized(copy.deepcopy(plain))(TOKENS).logits
    got = [*simulate(on_rank, 2), type(plain).from_pretrained(tmp_path / "out")(TOKENS).logits]
    torch.testing.assert_close(got, [want] * 3, atol=1e-4, rtol=1e-4)


def test_what_would_change_the_model_is_refused(plain, tmp_path):
    def export_pruned(group):
        model = parallelize(copy.deepcopy(plain), group)
        prune.identity(model.lm_head, "weight")
        export(model, tmp_path / "out")

    raises_on_all(ValueError, r"needs lm_head\.weight", export_pruned)
    parametrizations.weight_norm(plain.model.layers[0].mlp.experts, "down_proj", dim=None)
    raises_on_all(NotImplementedError, "mixes experts", lambda group: parallelize(copy.deepcopy(plain), group))


def test_a_copy_lives_apart_from_its_original(plain, tmp_path):
    def on_rank(model):
        ema = copy.deepcopy(model)
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        export(ema, tmp_path / "ema")
        with pytest.raises(NotImplementedError, match="lose the others"):
            ema.save_pretrained(tmp_path / "ema")
        return ema.generate(TOKENS, max_new_tokens=3)

    torch.testing.assert_close(on_ranks(plain, on_rank), [plain.generate(TOKENS, max_new_tokens=3)] * 2)
    torch.testing.assert_close(tensors(tmp_path / "ema"), tensors(tmp_path / "model"))


class Masked(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("mask", (weight.detach() > 0).float())
        self.register_buffer("gain", torch.linspace(1, 2, weight.shape[-1]))

    def forward(self, weight):
        return weight * self.mask * self.gain


def test_the_experts_buffers_are_cut_and_gathered(plain, tmp_path):
    experts = plain.model.layers[0].mlp.experts
    parametrize.register_parametrization(experts, "down_proj", Masked(experts.down_proj))
    experts.register_buffer("ages", torch.arange(6))

    def on_rank(model):
        export(model, tmp_path / "out")
        return model(TOKENS).logits

    want = plain(TOKENS).logits
    got = [*on_ranks(plain, on_rank), type(plain).from_pretrained(tmp_path / "out")(TOKENS).logits]
    torch.testing.assert_close(got, [want] * 3, atol=1e-4, rtol=1e-4)
    assert [t.tolist() for key, t in tensors(tmp_path / "out").items() if key.endswith("ages")] == [[0, 1, 2, 3, 4, 5]]


def transposed_stacks(folder):
    families.tiny_vision_language_model("qwen3_vl_moe", **families.MROPE, moe_intermediate_size=8).save_pretrained(
        folder
    )
    return {key: t.mT.contiguous() if ".experts." in key else t for key, t in tensors(folder).items()}


def tied_and_stored_twice(folder):
    families.tiny_model("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(folder)
    state = tensors(folder)
    return state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()}


def without_the_base_prefix(folder):
    families.tiny_model("mixtral", num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(folder)
    return {key.removeprefix("model."): tensor for key, tensor in tensors(folder).items()}


def fused_in_one_layer(folder):
    model = families.tiny_model("qwen3_moe", num_hidden_layers=2)
    model.save_pretrained(folder)
    state = {key: tensor for key, tensor in tensors(folder).items() if ".1.mlp.experts" not in key}
    return state | {key: tensor for key, tensor in model.state_dict().items() if ".1.mlp.experts" in key}


@pytest.mark.parametrize("loader", ["ours", "transformers"])
@pytest.mark.parametrize(
    "build", [transposed_stacks, tied_and_stored_twice, without_the_base_prefix, fused_in_one_layer]
)
def test_an_export_has_the_layout_of_its_source(build, loader, tmp_path):
    source = tmp_path / "model"
    state = build(source)
    save_file(state, source / "model.safetensors", {"format": "pt"})
    whole = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0]).from_pretrained(
        source
    )

    def on_rank(group):
        model = from_pretrained(source, group) if loader == "ours" else parallelize(copy.deepcopy(whole), group)
        export(model, tmp_path / "out")
        return dict(whole_weights(model))

    streamed, _ = simulate(on_rank, 2)
    torch.testing.assert_close([tensors(tmp_path / "out"), streamed], [state] * 2, rtol=0, atol=0)


def test_a_classifier_from_a_chat_model_loses_only_the_old_head(tmp_path):
    families.tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    state = tensors(tmp_path / "model") | {"mtp.head.weight": torch.ones(2, 2)}
    save_file(state, tmp_path / "model/model.safetensors")
    options = dict(architectures=["Qwen3MoeForSequenceClassification"], num_labels=1)
    simulate(lambda group: export(from_pretrained(tmp_path / "model", group, **options), tmp_path / "out"), 2)
    assert tensors(tmp_path / "out").keys() == state.keys() - {"lm_head.weight"} | {"score.weight"}


def test_the_language_part_of_a_multimodal_model_is_exported_with_its_tower(tmp_path):
    whole = families.tiny_vision_language_model("qwen3_5_moe")
    whole.save_pretrained(tmp_path / "model")
    options = dict(architectures=["Qwen3_5MoeForCausalLM"])
    simulate(lambda group: export(from_pretrained(tmp_path / "model", group, **options), tmp_path / "out"), 2)
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "model"), rtol=0, atol=0)
    torch.testing.assert_close(type(whole).from_pretrained(tmp_path / "out").state_dict(), whole.state_dict())
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == [type(whole).__name__]


@pytest.mark.parametrize("given", ["no tokenizer", "the same", "a changed one"])
def test_an_export_has_the_files_that_go_with_the_model_and_no_stale_ones(given, plain, tmp_path):
    source = tmp_path / "model"
    tokenizer = families.word_tokenizer()
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained(source)
    kept = {"preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "LICENSE"}
    stale = {"pytorch_model.bin", "consolidated.safetensors", "hf_quant_config.json", "optimizer.pt", "chats.json"}
    for name in (*kept, *stale, "special_tokens_map.json"):
        (source / name).write_text("{}")
    (source / "generation_config.json").write_text('{"temperature": 0.5}')  # transformers refuses to save this.
    if given == "a changed one":
        tokenizer.add_tokens(["mine"])
        tokenizer.chat_template = "c"

    def on_rank(group):
        passed = None if given == "no tokenizer" else tokenizer
        write_model(from_pretrained(source, group), tmp_path / "out", Ranks(group), passed, replace=False)

    simulate(on_rank, 2)
    names = files(tmp_path / "out").keys()
    assert (kept | stale) & names == kept
    assert ("special_tokens_map.json" in names) == (given != "a changed one")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (len(exported), exported.chat_template) == (len(tokenizer), tokenizer.chat_template)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.5


@pytest.mark.parametrize("moves", range(0, 10, 2))
def test_replacing_an_adapter_and_its_tokenizer_is_all_or_nothing(moves, plain, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(plain, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    tokenizer = families.word_tokenizer()
    write_model(model, tmp_path / "out", Ranks(None), tokenizer, replace=False)
    before = files(tmp_path / "out")
    tokenizer.add_tokens(["mine"])
    model.peft_config["default"].lora_alpha = 99
    rename = Path.rename
    count = itertools.count()
    monkeypatch.setattr(Path, "rename", lambda *paths: 1 / 0 if next(count) == moves + 1 else rename(*paths))
    with pytest.raises(ZeroDivisionError):
        write_model(model, tmp_path / "out", Ranks(None), tokenizer, replace=True)
    assert files(tmp_path / "out") == before


def test_a_tokenizer_that_cannot_be_saved_leaves_no_folder(plain, tmp_path):
    tokenizer = families.word_tokenizer()
    tokenizer.init_kwargs["note"] = object()
    with pytest.raises(TypeError, match="JSON"):
        write_model(plain, tmp_path / "out", Ranks(None), tokenizer, replace=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: prune.identity(model.lm_head, "weight"), r"needs lm_head\.weight"),
        (lambda model: setattr(model.generation_config, "temperature", 0.5), "temperature"),
    ],
)
def test_what_an_export_would_refuse_is_known_beforehand(spoil, message, plain):
    assert require_exportable(plain) is plain
    spoil(plain)
    with pytest.raises(ValueError, match=message):
        require_exportable(plain)


def test_a_transport_that_is_built_by_a_collective(plain, tmp_path):
    def on_rank(group):
        return from_pretrained(tmp_path / "model", group, transport=TransportConfig("two_level"))(TOKENS).logits

    torch.testing.assert_close(simulate(on_rank, 2, timeout=20), [plain(TOKENS).logits] * 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("variables", "backend"),
    [
        ({}, "cpu:gloo,cuda:nccl"),
        (dict(WORLD_SIZE="8", LOCAL_WORLD_SIZE="8"), "cpu:gloo,cuda:nccl"),
        (dict(WORLD_SIZE="16", LOCAL_WORLD_SIZE="8"), "nccl"),
        (dict(WORLD_SIZE="16"), "nccl"),
        (dict(WORLD_SIZE="16", LOCAL_WORLD_SIZE="8", GLOO_SOCKET_IFNAME="eth0"), "cpu:gloo,cuda:nccl"),
    ],
)
def test_gpus_on_several_machines_do_without_gloo(variables, backend, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert world.choose_backend() == backend


def test_a_value_head_around_the_model_is_kept(plain, tmp_path):
    head = torch.nn.Linear(32, 1)

    def on_rank(model):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
        whole = torch.nn.ModuleDict(dict(policy=model, value=copy.deepcopy(head)))
        export(DistributedDataParallel(whole, mesh), tmp_path / "out")

    on_ranks(plain, on_rank)
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "model"))
    torch.testing.assert_close(tensors(tmp_path / "out/wrapper"), dict(head.named_parameters("value")))
