"""Files and model names as users give them: the same result as from clean ones, or one line that names the cause."""

import json
import shutil
import socket

import pytest
from processes import python, succeeded

from ep_moe.cli import main
from ep_moe.cli.configs.config_file import load_config

families, transformers = pytest.importorskip("families"), pytest.importorskip("transformers")
PUBLISHED = {  # where the published model differs from its family's defaults
    "mixtral-8x7b": ("mixtral", {}),
    "deepseek-v3": ("deepseek_v3", {}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe", {}),
    "qwen3-30b-a3b": ("qwen3_moe", dict(norm_topk_prob=True)),
    "olmoe-1b-7b": ("olmoe", dict(intermediate_size=1024)),
    "granite-3.1-1b-a400m": (
        "granitemoe",
        dict(hidden_size=1024, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8),
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    families.tiny_model("mixtral", num_hidden_layers=1).save_pretrained(folder, max_shard_size="20KB")
    families.word_tokenizer().save_pretrained(folder)
    return folder


def one_line(capsys, *command):
    capsys.readouterr()
    assert main(list(map(str, command))) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("Loading"))
    return line


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_models_own_config_gives_the_named_one(name, tmp_path):
    family, changes = PUBLISHED[name]
    transformers.CONFIG_MAPPING[family](**changes).save_pretrained(tmp_path)
    assert load_config(str(tmp_path / "config.json")) == load_config(str(tmp_path)) == load_config(name)


def test_a_models_config_serves_every_verb(model, tmp_path):
    (tmp_path / "text.txt").write_text("abc" * 9)
    for verb in (
        "check --tokens=9",
        "bench --tokens=9 --repeats=1",
        f"train --steps=1 --length=4 --text={tmp_path}/text.txt",
    ):
        assert main([*verb.split(), f"{model}/config.json", "--device=cpu", "--traceback"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_local_experts=None), "config.json: this is no Mixture-of-Experts model's config"),
        (dict(num_experts_per_tok="2"), "config.json: num_experts_per_tok must be a positive integer"),
        (dict(routed_scaling_factor="big"), "config.json: a value has the wrong type"),
        (dict(hidden_size=10**13), "the experts and their gradients need"),
    ],
)
def test_a_bad_model_config(changes, message, model, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    assert message in one_line(capsys, "check", tmp_path / "config.json")


def make_dense(folder):
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    transformers.LlamaConfig(**sizes).save_pretrained(folder)


def add_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(dict(model_type="own", auto_map=dict(AutoConfig="own.Config"))))


def keep_only_a_pickle(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_text(f"cbuiltins\nopen\n(V{folder / 'ran'}\nVw\ntR.")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (make_dense, "LlamaForCausalLM is not a Mixture-of-Experts model"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "safetensors, which its model.safetensors.index"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (shutil.rmtree, "is neither a model's folder nor a name"),
        (add_own_code, "needs code of its own, which this command never runs"),
        (keep_only_a_pickle, "only safetensors are read"),
    ],
)
def test_a_bad_model_gets_one_line_and_runs_no_code(damage, message, model, tmp_path, capsys):
    damage(folder := shutil.copytree(model, tmp_path / "model"))
    assert message in one_line(capsys, "run", folder, "--ranks=2", "--device=cpu")
    assert not (folder / "ran").exists()


def test_no_network_gets_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = dict(HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}", HF_HOME=str(tmp_path), NO_PROXY="*")
        without_pauses = "import time; time.sleep = id; import ep_moe.__main__"  # between the hub's retries
        result = python("-c", without_pauses, "run", "some/model", **hub)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "some/model" in line, "connect" in line) == (1, True, True), line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_prompts_text_and_records_saved_on_windows(encoding, model, tmp_path, capsys):
    def output(text, *command, **saving):
        (tmp_path / "input").write_text(text, **saving)
        capsys.readouterr()
        assert main([str(word).format(tmp_path / "input") for word in command]) == 0
        return [
            line.partition("  gradient")[0]
            for line in capsys.readouterr().out.splitlines()
            if "prompts included" not in line
        ]

    prompts, record = "w1 w2\nw3 世界\u2028w4\n", '{"version": 1,\n"load": {"слой": [5, 1, 1, 1]}}'
    for clean, untidy, *command in [
        (prompts, f"\n {prompts}\n\n", "run", model, "--prompts={}", "--max-new-tokens=2", "--device=cpu"),
        (prompts * 3, prompts * 3, "train", "tiny", "--text={}", "--steps=1", "--length=8", "--device=cpu"),
        (record, f"\n{record.replace('load', 'Load')}\n", "balance", "{}", "--ranks=2"),
    ]:
        assert output(clean, *command, encoding="utf-8") == output(untidy, *command, encoding=encoding, newline="\r\n")


def test_other_scripts_under_an_ascii_locale(model):
    plain = dict(LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    report = succeeded(
        python("-m", "ep_moe", "run", model, "--prompt=世界", "--max-new-tokens=1", "--device=cpu", **plain)
    )
    assert r"[rank 0] \u4e16\u754c" in report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"loads": {}}', "load.json: unknown key loads; did you mean load?"),
        ('{"load": {"a": [1, -2]}}', "load.json: the load of a must be finite and not negative, but expert 1 has -2"),
        ('{"load": {"a": "12"}}', "load.json: the load of a must be a list of numbers"),
        ('{"load": [1, 2]}', "load.json: load must map each layer's name"),
        ('{"load": {"a": [0, 0]}}', "load.json counts no tokens"),
        ("", "load.json: this is not valid JSON: Expecting value: line 1"),
    ],
)
def test_a_bad_record(text, message, tmp_path, capsys):
    (tmp_path / "load.json").write_text(text)
    assert message in one_line(capsys, "balance", tmp_path / "load.json", "--ranks=2")
