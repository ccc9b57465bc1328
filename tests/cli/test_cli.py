import argparse
import json
from pathlib import Path

import pytest
import torch

from ep_moe import MoEConfig, RouterConfig, SwiGLU
from ep_moe.cli import main, options
from ep_moe.cli.configs.config_file import load_config
from ep_moe.cli.measuring import bench_report, recorded_load
from ep_moe.kernels import torch_ops

SIZES = "hidden_size = 16\nintermediate_size = 8\nnum_experts = 6\ntop_k = 2\n"


@pytest.mark.parametrize("ranks", [1, 4, 8])
def test_check_passes(ranks, tmp_path, capsys):
    path = tmp_path / "layer.toml"
    path.write_text(SIZES + "expert_bias = true\n[router]\nselection_bias = true\ncapacity_factor = 1\n")
    assert main(["check", str(path), "--ranks", str(ranks), "--tokens", "20", "--device", "cpu"]) == 0
    assert "gradient of b2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("table", "flags", "complaint"),
    [
        ("", "--transport=Static --chunks=3 --fp8-dispatch", ""),
        ("kind = 'static'\nmax_tokens = 19", "", "20 tokens exceed the transport's max_tokens of 19"),
        ("kind = 'static'\nmax_tokens = 19", "--max-tokens=20", ""),
        ("kind = 'static'", "", ""),
        ("kind = 'two_level'", "", ""),
        ("", "--transport=peer-memory", "StaticAllToAll works the same way"),
    ],
)
def test_choosing_the_transport(table, flags, complaint, tmp_path, capsys):
    (path := tmp_path / "layer.toml").write_text(f"{SIZES}[transport]\n{table}")
    assert main(["check", str(path), "--ranks=2", "--tokens=20", "--device=cpu", *flags.split()]) == bool(complaint)
    assert complaint in capsys.readouterr().err


def test_check_finds_a_wrong_gradient(monkeypatch, capsys):
    right = torch_ops.weight_gradient
    monkeypatch.setattr(torch_ops, "weight_gradient", lambda plan, rows, *rest: right(plan, 1.001 * rows, *rest))
    assert main(["check", "tiny", "--ranks", "2", "--device", "cpu"]) == 1
    failed = [line.split()[2] for line in capsys.readouterr().out.splitlines() if line.endswith(" FAILED")]
    assert failed == ["w13", "w2"]


def test_run_takes_no_layer_config(capsys):
    pytest.importorskip("transformers")
    assert main(["run", "tiny"]) == 1
    assert "tiny is a layer config" in capsys.readouterr().err


def test_run_batches_prompts_of_different_lengths(tmp_path):
    families = pytest.importorskip("families")
    families.tiny_model("mixtral").save_pretrained(tmp_path)
    families.word_tokenizer().save_pretrained(tmp_path)
    batches = []

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            batches.append(tuple(args[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        prompts = "--prompt=w5", "--prompt=w5 w6", "--prompt=w5 w6 w7"
        assert main(["run", str(tmp_path), *prompts, "--max-new-tokens=2", "--device=cpu"]) == 0
    assert batches == [(3, 3), (3, 1)]


def test_named_configs():
    assert load_config("gpt-oss-20b").activation == SwiGLU(1.702, 7.0, 1.0)
    assert load_config("DeepSeek-V3").router == RouterConfig(
        "sigmoid", normalize=True, scale=2.5, selection_bias=True, num_groups=8, top_groups=4
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, tmp_path):
    path = tmp_path / "layer.toml"
    path.write_text(SIZES.upper() + '\n[Router]\nScore = "Sigmoid"\n', encoding=encoding, newline="\r\n")
    assert load_config(str(path)) == MoEConfig(16, 8, 6, 2, RouterConfig("sigmoid"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            SIZES + "[router]\nnormalise = true",
            "layer.toml: unknown key router.normalise; did you mean router.normalize?",
        ),
        (SIZES + "interleaved = 1", "interleaved must be of type bool"),
        (SIZES + "router = 'sigmoid'", "router must be a table"),
        (SIZES + "version = 5", "this release reads versions 1 to 4"),
        (SIZES + "[transport]\nwaves = 'many'", "waves must be 'auto' or a count"),
        (SIZES + "[transport]\nmax_imbalance = 0.5", "max_imbalance must be a number of at least 1"),
        (SIZES + '[transport]\nborrow = "yes"', "borrow must be 'auto', True or False, not 'yes'"),
        ("top_k = 2", "missing hidden_size, intermediate_size, num_experts"),
        ("top_k 2", "line 1"),
        (SIZES.replace("16", "1_000_000_000_000"), "the experts and their gradients need"),
    ],
)
def test_a_bad_config_gets_one_line(text, message, tmp_path, capsys):
    (tmp_path / "layer.toml").write_text(text)
    assert main(["check", str(tmp_path / "layer.toml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "command",
    [
        *(f"check tiny --{flag}" for flag in ("ranks", "chunks", "tokens", "max-tokens", "timeout", "seed")),
        *(f"train tiny --text=absent --{flag}" for flag in ("batch", "length", "spare-slots")),
        *(f"run --{flag}" for flag in ("max-new-tokens", "batch-size")),
        "bench tiny --repeats",
        "balance absent --ranks",
    ],
)
def test_an_absurd_flag_is_refused_with_its_limit(command, capsys):
    assert main([*command.split(), str(10**20)]) == 1
    assert f"{command.split()[-1]} is {10**20}, but needs to be within the limit of" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["check", f"train --text={__file__}"], ids=["check", "train"])
@pytest.mark.parametrize(
    "table",
    ["[shared_expert]\nintermediate_size = 1e13", "[transport]\nkind = 'static'\nmax_tokens = 1e13"],
    ids=["weights", "tokens"],
)
def test_a_config_that_cannot_fit_is_refused(verb, table, tmp_path, capsys):
    (tmp_path / "layer.toml").write_text(SIZES + table.replace("1e13", str(10**13)))
    assert main([*verb.split(" ", 1), str(tmp_path / "layer.toml"), "--device=cpu"]) == 1
    assert "TiB" in (error := capsys.readouterr().err)
    assert "the limit is" in error


@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_as_json(ranks, capsys):
    assert main(["bench", "tiny", f"--ranks={ranks}", "--tokens=100", "--repeats=2", "--dtype=fp32", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    forward, train = summary["modes"].values()
    released = json.loads((Path(__file__).parents[1] / "released/v1/bench.json").read_text())
    assert (summary["version"], summary.keys(), train.keys()) == (1, released.keys(), released["modes"]["train"].keys())
    assert train["stages_ms"].keys() - forward["stages_ms"].keys() == {"SwiGLU backward", "weight gradients"}
    assert ("dispatch" in forward["stages_ms"]) == (forward["wire_bytes"] > 0) == (ranks > 1)
    if ranks == 1:  # each token visits two routed experts and the shared one
        assert forward["TFLOP/s"] * forward["ms"] * 1e9 == pytest.approx(100 * 3 * 6 * 64 * 32)


def test_bench_as_table_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "tiny", "--tokens=100", "--repeats=2", "--mode=forward", f"--plot={tmp_path}/a.svg"]) == 0
    assert "up + SwiGLU" in capsys.readouterr().out
    assert "up + SwiGLU" in (tmp_path / "a.svg").read_text()


def write_record(path, **loads):
    path.write_text(json.dumps({"version": 1, "load": loads}))
    return f"--load={path}"


def test_bench_under_a_recorded_load(tmp_path, capsys):
    load = write_record(
        tmp_path / "load.json", worst=[9, 9, 0, 0, 0, 0, 0, 0], even=[1] * 8, idle=[0] * 8, middle=[3] * 4 + [1] * 4
    )
    assert main(["bench", "tiny", "--ranks=2", "--tokens=500", "--repeats=1", "--mode=train", "--json", load]) == 0
    summary = json.loads(capsys.readouterr().out)
    released = json.loads((Path(__file__).parents[1] / "released/v4/bench.json").read_text())
    found = summary["modes"]["train"]["under_load"]
    assert (summary["version"], summary.keys()) == (4, released.keys())
    assert found.keys() == released["modes"]["train"]["under_load"].keys()
    assert summary["load"]["layer"] == "middle"
    assert found["borrow=false"]["busiest_rank"] == pytest.approx(1.5, abs=0.05)
    assert found["borrow=true"]["busiest_rank"] == 1
    assert "Under the load of middle" in bench_report.text(summary)


@pytest.mark.parametrize(
    ("ranks", "load", "message"),
    [(1, [1] * 8, "--load needs several ranks"), (2, [1] * 5, "has 5 experts in layer"), (2, [0] * 8, "no tokens")],
)
def test_bench_refuses_a_load_that_it_cannot_use(ranks, load, message, tmp_path, capsys):
    assert main(["bench", "tiny", f"--ranks={ranks}", write_record(tmp_path / "load.json", layer=load)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("load", "chances"),
    [([6, 3, 2, 1, 0], [1, 1 / 2, 1 / 3, 1 / 6, 0]), ([1, 0, 0], [1, 1 / 2, 1 / 2]), ([5, 5], [1, 1])],
)
def test_drawn_ids_are_distinct_and_have_the_recorded_load(load, chances):
    ids = recorded_load.draw_ids(torch.tensor(load).double(), 20000, 2)
    assert (ids[:, 0] != ids[:, 1]).all()
    assert (ids.flatten().bincount(minlength=len(load)) / 20000).tolist() == pytest.approx(chances, abs=0.015)


@pytest.mark.parametrize(
    ("setting", "flags", "want"),
    [
        ("", [], "auto"),
        ("", ["--borrow"], True),
        ("borrow = true", [], True),
        ("borrow = true", ["--borrow", "False"], False),
        ("borrow = false", ["--borrow=auto"], "auto"),
        ('Borrow = "AUTO"', [], "auto"),
    ],
)
def test_the_borrow_flag_overrides_the_config(setting, flags, want, tmp_path):
    (tmp_path / "layer.toml").write_text(f"{SIZES}[transport]\n{setting}")
    parser = argparse.ArgumentParser()
    options.add_rank_arguments(parser)
    config = load_config(str(tmp_path / "layer.toml"))
    assert options.choose_transport(parser.parse_args(flags), config, 1).borrow == want


@pytest.mark.gpu
def test_bench_under_a_graph(capsys):
    assert main(["bench", "tiny", "--tokens=1", "--graph", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["modes"]["forward"]["peak_bytes"] > 0
