"""`ep-moe train` goes on as the same run after any stop, or says what has changed."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from processes import torchrun

from ep_moe.cli import main, resuming, train_loop
from ep_moe.cli.batches import Windows

CONFIG = "hidden_size = 16\nintermediate_size = 8\nnum_experts = 4\ntop_k = 2\n"
COMMAND = "train layer.toml --text=a.txt --text=b.txt --device=cpu --batch=4 --length=8 --log-every=1 --checkpoint=run"


def losses(report):
    return [float(loss) for loss in re.findall(r"loss (\S+)", report)]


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


def test_a_checkpoint_that_records_no_options_resumes(train, monkeypatch):
    want, save = train("--steps=2 --checkpoint=whole"), train_loop.save_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(
            train_loop, "save_checkpoint", lambda *state, extra, **_: save(*state, extra={"step": extra["step"]})
        )
        train("--steps=1")
    assert train("--steps=2 --resume") == want[1:]
    assert "--seed" in train("--resume --seed=1", 1)


def test_a_folder_serves_one_run_at_a_time(train):
    with resuming.holding(Path("run"), False, {}):
        assert "another run is training into run" in train("--ranks=2", 1)
    train("--steps=1")


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_saves(ranks, train, monkeypatch):
    want, batch = train(f"--steps=4 --ranks={ranks} --checkpoint=whole"), Windows.of_step
    handler = signal.getsignal(signal.SIGTERM)

    def batch_and_signal(windows, step, rank):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return batch(windows, step, rank)

    with monkeypatch.context() as patch:
        patch.setattr(Windows, "of_step", batch_and_signal)
        before = train(f"--steps=1000 --save-every=1000 --ranks={ranks}", 143)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert len(before) >= 2
    assert (before + train(f"--steps=4 --resume --ranks={ranks}"))[:4] == want


def test_sigterm_to_one_rank_saves_on_all(train):
    Path("program.py").write_text("""
import signal
from ep_moe.cli.batches import Windows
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
