"""`ep-moe plan`, beside what its commands really hold."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from ep_moe import simulate
from ep_moe.cli import main
from ep_moe.cli.planning.experts import expected_load
from ep_moe.layer.model import expert_parameters

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("families")
import library_checkpoints  # noqa: E402

from ep_moe.cli.planning.blueprint import Blueprint  # noqa: E402
from ep_moe.integrations.transformers import from_pretrained  # noqa: E402

MODELS = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "gpt-oss-20b"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return __import__("planned_memory")


@pytest.fixture
def config_alone(tmp_path):
    """Two layers of Qwen3-30B-A3B, with no weights and no tokenizer."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, head_dim=128, architectures=["Qwen3MoeForCausalLM"])
    config.save_pretrained(tmp_path)
    return str(tmp_path)


def planned(capsys, *arguments):
    assert main(["plan", *arguments, "--traceback"]) == 0
    return capsys.readouterr().out


def assert_within_a_tenth(benchmark, name, folder, options, on_gpu):
    benchmark.publish(benchmark.random_model(name, not on_gpu, "cuda" if on_gpu else "cpu"), folder)
    results = benchmark.compare(folder, options, on_gpu)
    ratios = {plan.workload.job: plan.footprint.peak / peak for plan, peak in results}
    assert ratios == pytest.approx(dict(inference=1, lora=1, full=1), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gpus"), list(zip(MODELS, (1, 2, 1), strict=True)))
def test_the_peaks_are_those_of_the_commands_on_cpu_ranks(name, gpus, benchmark, tmp_path):
    """Random routers are nearly even."""
    options = ["--length=128", "--max-new-tokens=4", f"--gpus={gpus}", "--imbalance=1.1"]
    assert_within_a_tenth(benchmark, name, tmp_path, options, on_gpu=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_the_peaks_are_those_of_the_commands_on_a_gpu(name, benchmark, tmp_path):
    assert_within_a_tenth(benchmark, name, tmp_path, [], on_gpu=True)


def test_a_config_is_enough(config_alone, capsys):
    report = planned(capsys, config_alone, "--gpus=8", "--job=inference", "--length=16")
    experts = 2 * 128 * 3 * 768 * 2048
    assert f"{experts:,} of them are in 2 layers of 128 experts" in report
    assert re.search(rf"experts +{2 * experts // 8 // 2**20} MiB", report)
    assert "--nproc-per-node 8 -m -- ep_moe run" in report


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ("--job=inference --memory=6.3", r"Inference on [124] x 2,048 tokens per GPU fits:"),
        ("--job=inference --memory=5 --length=16", r"experts in fp8, which changes the model's results"),
        ("--job=inference --memory=3 --length=16", r"does not fit: it needs .* more"),
        ("--job=full --memory=20 --gpus=4 --length=16", r"Full tuning .* fits with FSDP:\n.* --fsdp"),
        ("--job=lora --gpus=16 --length=16", r"--nnodes 2 --nproc-per-node 8 .* --batch 16 --length 16 --lora 16"),
    ],
)
@pytest.mark.slow_unless("memory=5")
def test_it_takes_the_mildest_settings_that_fit(options, verdict, config_alone, capsys):
    assert re.search(verdict, planned(capsys, config_alone, "--gpus=1", *options.split()))


@pytest.mark.slow
def test_the_printed_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    families.tiny_model("mixtral").save_pretrained("my model")
    families.word_tokenizer().save_pretrained("my model")
    Path("book.txt").write_text("w1 w2 w3 w4 w5\n" * 9)
    report = planned(capsys, "my model", "--gpus=2", "--length=4", "--max-new-tokens=2", "--text=book.txt")
    commands = [shlex.split(line) for line in re.findall(r"-m -- ep_moe (.*)", report)]
    assert [command[0] for command in commands] == ["run", "train", "train"]
    for command in commands:
        steps = ["--steps=1"] if command[0] == "train" else []
        assert main([*command, "--ranks=2", "--device=cpu", *steps]) == 0
    assert Path("adapter/adapter_model.safetensors").exists()
    assert transformers.AutoModelForCausalLM.from_pretrained("tuned").config.model_type == "mixtral"


@pytest.mark.parametrize(
    ("name", "format_name"),
    dict(
        compressed_nvfp4="nvfp4",
        compressed_mxfp4="mxfp4",
        compressed_int4="int4",
        compressed_fp8_channels="fp8",
        modelopt_nvfp4="nvfp4",
        modelopt_mxfp8="fp8",
        gptq="int4",
        awq="int4",
    ).items(),
)
def test_a_packed_checkpoint_is_planned_at_its_size(name, format_name, tmp_path):
    pytest.importorskip("compressed_tensors")
    library_checkpoints.write(name, tmp_path / "model")
    blueprint = Blueprint(str(tmp_path / "model"))
    (model,) = simulate(lambda group: from_pretrained(tmp_path / "model", group), 1)
    held = sum(weight.nbytes for weight in expert_parameters(model))
    assert blueprint.stored_format == format_name
    assert blueprint.least_expert_bytes(format_name) == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_the_expected_load_is_that_of_random_routing(seed):
    torch.manual_seed(seed)
    ranks, held, top_k = (int(value) for value in torch.randint(2, 7, (3,)))
    ids = torch.rand(ranks * 2000, ranks * held).topk(min(top_k, ranks * held)).indices
    load = expected_load(2000, top_k, ranks * held, held, ranks, imbalance=1)
    assert load.assignments == pytest.approx((ids < held).sum().item(), rel=0.05)
    assert load.rows == pytest.approx((ids < held).any(1).sum().item(), rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpus=9", "2 machines cannot have equal shares of 9 GPUs"),
        ("--gpus=8192", "limit of 4096"),
        ("--gpus=1 --memory=nan", "--memory must be a GPU's size in GiB"),
        ("--gpus=1 --memory=1", "no room beside what CUDA itself takes"),
        ("--gpus=1 --imbalance=0.5", "must be at least 1"),
        ("--gpus=1 --length=1000000", "limit of 4194304 tokens"),
    ],
)
def test_bad_options_are_named(options, message, config_alone, capsys):
    assert main(["plan", config_alone, *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_dense_model_is_refused(tmp_path, capsys):
    transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--gpus=1"]) == 1
    assert "experts" in capsys.readouterr().err
