"""What the command writes reaches the file that the user means, whole, and touches nothing else."""

import json
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from ep_moe import files
from ep_moe.cli import main


@pytest.fixture
def balance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "load.json").write_text('{"load": {"experts": [9, 1, 1, 5]}}')
    return lambda *flags: main(["balance", "load.json", "--ranks=2", *flags])


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(exists, balance, tmp_path):
    (link := tmp_path / "link.json").symlink_to(target := tmp_path / "target.json")
    (own := tmp_path / "target.json.partial").write_text("the user's")
    if exists:
        target.touch(0o600)
    assert balance("--output=link.json") == 0
    assert link.is_symlink()
    assert "layers" in json.loads(target.read_text())
    assert not exists or stat.S_IMODE(target.stat().st_mode) == 0o600
    assert set(tmp_path.iterdir()) == {link, target, own, tmp_path / "load.json"}


def test_standard_output_gets_the_placement_alone(balance, capfd):
    os.write(1, b"earlier\n")
    assert balance("--output=/dev/stdout") == 0
    out, err = capfd.readouterr()
    assert out.startswith("earlier\n")
    assert "layers" in json.loads(out.removeprefix("earlier\n"))
    assert "busiest rank" in err


def test_a_pipe_stays_a_pipe(balance, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert balance("--output=pipe") == 0
        assert "layers" in json.load(reader)
    assert pipe.is_fifo()


def test_a_full_disk_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "file").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, before[1]))
    try:
        with pytest.raises(OSError, match=f"too large: '{path}'"):
            files.write_bytes(path, bytes(2 * 10**6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_several_writers_leave_one_whole_file(tmp_path):
    contents = [bytes([number]) * 10**4 * number for number in range(1, 5)]

    def write_and_read(data):
        files.write_bytes(tmp_path / "file", data)
        return (tmp_path / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 10)) <= set(contents)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("balance load.json --ranks=2 --output=.", "--output . cannot be written: it is a folder"),
        ("balance load.json --ranks=2 --output=load.json", "--output load.json would replace an input"),
        ("balance load.json --ranks=2 --output=new.json --plot=a.docx", "--plot a.docx names no format"),
        ("bench tiny --plot=load.json/a.png", "load.json is not a writable folder"),
        ("run --record-load=load.json/a/b.json", "load.json is not a writable folder"),
        ("run --prompts=load.json --record-load=load.json", "would replace an input"),
        ("train tiny --text=load.json --record-load=load.json", "would replace an input"),
        ("train tiny --text=load.json --checkpoint=load.json", "load.json is not a writable folder"),
    ],
)
@pytest.mark.usefixtures("balance")
def test_a_destination_is_checked_first(command, message, capsys):
    if "--plot" in command:
        pytest.importorskip("matplotlib")
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert message in err
    assert (out, os.listdir()) == ("", ["load.json"])
