"""`ep-moe train` goes on as the same run after any stop, or says what has changed."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import torchrun

from ep_moe.cli import main, train_loop
from ep_moe.cli.training import resuming
from ep_moe.cli.training.batches import Windows
from ep_moe.cli.training.stopping import StopRequest
from ep_moe.training.load import read_record

CONFIG = "hidden_size = 16\nintermediate_size = 8\nnum_experts = 4\ntop_k = 2\n"
COMMAND = "train layer.toml --text=a.txt --text=b.txt --device=cpu --batch=4 --length=8 --log-every=1 --checkpoint=run"


def losses(report):
    return [float(loss) for loss in re.findall(r"  loss (\S+)", report)]


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {"layer.toml": CONFIG, "a.txt": "one two\n" * 9, "b.txt": "three\n" * 9}.items():
        Path(name).write_text(text)

    def run(options, status=0, command=COMMAND):
        assert main([*command.split(), *options.split()]) == status
        out, err = capsys.readouterr()
        return err if status == 1 else losses(out)

    return run


def test_changed_options_are_named(train):
    train("--steps=1")
    changes = "batch=2 length=4 lr=0.1 warmup=3 clip=2.0 seed=-1 layers=1 train-last=1 accumulate=2 dtype=bf16"
    for change in changes.split():
        assert f"would alter the run in run: --{change.replace('=', ' is ')}, not" in train(f"--resume --{change}", 1)
    assert "--lr is 0.1, not 0.003; --fp8-dispatch is True" in train("--resume --lr=0.1 --fp8-dispatch", 1)


def test_changed_files_are_named(train):
    train("--steps=1")
    Path("layer.toml").write_text(CONFIG + "[router]\nscale = 2")
    Path("a.txt").write_text("one TWO\n" * 9)
    assert re.search("--text is 126 tokens .*; the config's router.scale is 2, not 1.0", train("--resume", 1))


def test_what_does_not_alter_the_run_may_change(train):
    want = train("--steps=3 --checkpoint=whole")
    train("--steps=1")
    Path("moved.txt").write_text("one two\n" * 9, encoding="utf-8-sig", newline="\r\n")
    Path("moved.toml").write_text(CONFIG + "[transport]\nchunks = 2")
    command = COMMAND.replace("a.txt", "moved.txt").replace("layer.toml", "moved.toml")
    options = "--resume --steps=3 --ranks=2 --lr=3e-3 --dtype=fp32 --save-every=7 --recompute"
    assert train(options, command=command) == pytest.approx(want[1:], 1e-5)


def test_a_pretrained_model_may_move_but_not_change(train):
    families = pytest.importorskip("families")
    for part in (families.tiny_model("mixtral", num_hidden_layers=1), families.word_tokenizer()):
        part.save_pretrained("first")
    train("--steps=1", command=COMMAND.replace("layer.toml", "first"))
    command, config = COMMAND.replace("layer.toml", "moved"), shutil.move("first", "moved") / Path("config.json")
    assert len(train("--steps=2 --resume --accumulate=2", command=command)) == 1
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(num_experts_per_tok=1)))
    assert "the config's num_experts_per_tok is 1, not 2" in train("--resume", 1, command)


@pytest.fixture
def released(train, tmp_path):
    """The runs in `released/runs` stopped after step 2. Their losses are those that their release went on to give."""
    pytest.importorskip("peft")
    pytest.importorskip("datasets")
    shutil.copytree(Path(__file__).parents[1] / "released/runs", tmp_path, dirs_exist_ok=True)
    return json.loads(Path("runs.json").read_text())


@pytest.mark.parametrize("name", ["text", "chats", "adapter"])
def test_a_released_run_goes_on_unchanged(name, released, train):
    command = f"{released[name]['command']} --checkpoint={name} --resume"
    data = Path("book.txt" if name == "text" else "chats.jsonl")
    original = data.read_text()
    data.write_text(original.replace("Noon", "Moon").replace("tide", "time"))
    assert "--text is" in train("--steps=3", 1, command)
    data.write_text(original)
    # The second call resumes a checkpoint that this release has saved.
    got = train("--steps=3", command=command) + train("--steps=4 --ranks=2", command=command)
    assert got == pytest.approx(released[name]["losses"][2:], 1e-4)


def test_a_checkpoint_that_records_no_options_resumes(released, train, monkeypatch):
    command = f"{released['text']['command']} --checkpoint=text --resume"
    save = train_loop.save_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(
            train_loop, "save_checkpoint", lambda *state, extra, **_: save(*state, extra={"step": extra["step"]})
        )
        train("--steps=3", command=command)
    assert train("--steps=4", command=command) == pytest.approx(released["text"]["losses"][3:], 1e-4)
    assert "--seed" in train("--seed=1", 1, command)


@pytest.fixture
def tune(train):
    """As `train`, on a pretrained model."""
    families = pytest.importorskip("families")
    for part in (families.tiny_model("mixtral", num_hidden_layers=1), families.word_tokenizer()):
        part.save_pretrained("model")
    Path("a.txt").write_text("w1 w2 w3\n" * 9)
    command = COMMAND.replace("layer.toml", "model").removesuffix("--checkpoint=run")
    return lambda options, status=0: train(options, status, command)


def test_the_base_model_is_known_by_its_weights(tune):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    tune("--lora=1 --steps=1 --checkpoint=run")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    Path("model/model.safetensors").unlink()
    model.save_pretrained("model", max_shard_size="9KB")
    assert len(tune("--lora=1 --steps=2 --checkpoint=run --resume --ranks=2")) == 1
    model.lm_head.weight.data[-1, -1] += 1
    model.save_pretrained("model", max_shard_size="9KB")
    assert "base model's weights is" in tune("--lora=1 --steps=3 --checkpoint=run --resume", 1)


def test_one_command_line_starts_resumes_and_ends(tune):
    options = "--steps=2 --checkpoint=run --resume --export=out"
    assert len(tune(options.replace("--steps=2", "--steps=1").removesuffix("--export=out"))) == 1
    assert len(tune(options)) == 1
    written = {file: file.stat().st_mtime_ns for file in Path("out").iterdir()}
    assert tune(f"{options} --ranks=2") == []
    assert {file: file.stat().st_mtime_ns for file in Path("out").iterdir()} == written
    assert "out already holds" in tune(f"{options} --steps=3", 1)
    assert "model already holds" in tune(f"{options} --export=model", 1)


def test_a_stopped_run_with_no_checkpoint_exports_what_it_has(tune, monkeypatch):
    monkeypatch.setattr(StopRequest, "on_any_rank", lambda *_: signal.SIGINT)
    tune("--steps=9", 130)
    assert Path("tuned-step-1/config.json").exists()
    assert not Path("tuned").exists()


@pytest.mark.parametrize("destination", ["--checkpoint=run", "--export=run"])
def test_too_small_a_disk_is_named_before_training(destination, tune, monkeypatch):
    monkeypatch.setattr(train_loop, "_backward", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1024))
    assert "the disk of run has 1 KiB free" in tune(f"{destination} --ranks=2", 1)


@pytest.mark.parametrize("destination", ["--checkpoint=run", "--export=run", "--text=long.txt"])
def test_a_disk_that_fills_up_is_named_in_one_line(destination, tune):
    Path("long.txt").write_text("w1 " * 9000)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, before[1]))
    try:
        error = tune(f"{destination} --steps=1", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert re.search("(run|TMPDIR).*File too large", error.splitlines()[-1])


def test_a_folder_serves_one_run_at_a_time(train):
    with resuming.holding(Path("run"), False, {}):
        assert "another run is training into run" in train("--ranks=2", 1)
    train("--steps=1")


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGTERM), (2, signal.SIGTERM), (2, signal.SIGINT)])
def test_a_signal_saves(ranks, number, train, monkeypatch):
    want, batch = train(f"--steps=4 --ranks={ranks} --checkpoint=whole"), Windows.of_step
    handler = signal.getsignal(number)

    def batch_and_signal(windows, step, rank):
        if step == 2 and rank.is_first:
            os.kill(os.getpid(), number)
        return batch(windows, step, rank)

    with monkeypatch.context() as patch:
        patch.setattr(Windows, "of_step", batch_and_signal)
        before = train(f"--steps=1000 --save-every=1000 --ranks={ranks} --record-load=load.json", 128 + number)
    assert {int(load.sum()) for load in read_record("load.json").values()} == {len(before) * 4 * 8 * 2}
    assert signal.getsignal(number) == handler
    assert len(before) >= 2
    assert (before + train(f"--steps=4 --resume --ranks={ranks}"))[:4] == want


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_on_all(train):
    Path("program.py").write_text("""
import signal
from ep_moe.cli.training.batches import Windows
def batch_and_signal(windows, step, rank, batch=Windows.of_step):
    if (step, rank.group.rank()) == (2, 1):
        signal.raise_signal(signal.SIGTERM)
    return batch(windows, step, rank)
Windows.of_step = batch_and_signal
import ep_moe.__main__
""")
    report = torchrun(2, "--", "program.py", *COMMAND.split(), timeout=120).stdout
    assert "Stopped by SIGTERM after step 2" in report
    want = train("--steps=4 --checkpoint=whole")
    assert losses(report) + train("--steps=4 --resume") == pytest.approx(want, 1e-5)


@pytest.mark.slow
def test_ctrl_c_under_torchrun_saves(train):
    launcher = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = f"{launcher} --nproc-per-node=2 -m -- ep_moe {COMMAND} --steps=99999 --save-every=99999"
    with subprocess.Popen([sys.executable, *command.split()], stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 1/") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        step = int(re.search(r"Stopped by SIGINT after step (\d+)", process.stdout.read())[1])
    assert len(train(f"--resume --steps={step + 1}")) == 1
