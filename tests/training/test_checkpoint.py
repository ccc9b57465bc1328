import functools
import hashlib
import json
import os
import pickle
import resource
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hosts import TOKENS, build, largest_error, loss, make_mesh, wrap
from processes import python

from ep_moe import MoE, MoEConfig, simulate
from ep_moe.training import folder, load_checkpoint, save_checkpoint
from ep_moe.training.state import named_tensors


def train(model, optimizer, steps, world=None):
    for _ in range(steps):
        loss(model, TOKENS if world is None else TOKENS.chunk(world.size())[world.rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        for layer in getattr(model, "module", model).layers:
            layer.update_selection_bias(0.01, world)


def adam(model, lr=1e-2):
    return torch.optim.Adam(model.parameters(), lr=lr, eps=1e-4)


def sharded(world, host, ep, **sizes):
    mesh = make_mesh(world, ep)
    return wrap(build("own", mesh.get_group("ep"), **sizes), host, mesh)


@pytest.mark.parametrize(
    ("saver", "loader", "ep", "experts"),
    [
        ("ddp", "ddp", 1, 8),
        ("ddp", "ddp", 4, 6),
        ("ddp", "ddp", 4, 2),
        ("ddp", "fsdp", 4, 8),
        ("fsdp", "fsdp", 1, 8),
        ("fsdp", "ddp", 4, 6),
    ],
)
def test_resuming_at_another_size_equals_an_uninterrupted_run(saver, loader, ep, experts, tmp_path):
    plain = build("own", experts=experts)
    train(plain, adam(plain), 3)

    def save(world):
        model = sharded(world, saver, 2, experts=experts)
        train(model, optimizer := adam(model), 2, world)
        save_checkpoint(tmp_path, model, optimizer, extra={"step": 2})

    def resume(world):
        model = sharded(world, loader, ep, experts=experts)
        optimizer = adam(model, lr=5)
        assert load_checkpoint(tmp_path, model, optimizer) == {"step": 2}
        train(model, optimizer, 1, world)
        return largest_error(model, named_tensors(plain))

    simulate(save, 4)
    assert max(simulate(resume, 4)) < 1e-5


def save_numbered(path):
    def on_rank(group):
        model = build("own", group, experts=5)
        layer = model.layers[0]
        layer.experts.w2.data[:] = torch.tensor(layer.local_experts)[:, None, None]
        save_checkpoint(path, model)

    simulate(on_rank, 2)
    return path / json.loads((path / "checkpoint.json").read_text())["folder"]


def load_numbers(path):
    load_checkpoint(path, model := build("own", experts=5))
    return model.layers[0].experts.w2[:, 0, 0].tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_experts_are_in_logical_order_for_plain_torch_too(tmp_path):
    state = {"model.layers.0.experts.w2": torch.empty(5, 16, 8)}
    dcp.load(state, checkpoint_id=save_numbered(tmp_path))
    assert state["model.layers.0.experts.w2"][:, 0, 0].tolist() == load_numbers(tmp_path) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_save_that_is_killed_leaves_the_last_checkpoint(tmp_path):
    save_numbered(tmp_path)
    program = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import hosts, ep_moe
os.fsync = lambda _: os._exit(9)
ep_moe.training.save_checkpoint({str(tmp_path)!r}, hosts.build("own", experts=5))
"""
    assert python("-c", program).returncode == 9
    assert len(list(tmp_path.glob("shards-*"))) == 2
    assert load_numbers(tmp_path) == [0, 1, 2, 3, 4]
    assert [save_numbered(tmp_path)] == list(tmp_path.glob("shards-*"))


def test_a_save_that_fails_leaves_nothing(tmp_path):
    last, limits = save_numbered(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            save_numbered(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.glob("shards-*")) == [last]
    assert load_numbers(tmp_path) == [0, 1, 2, 3, 4]


def test_a_save_removes_only_what_a_save_wrote(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/v1/checkpoint", tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "shards-1", tmp_path / "shards-2")
    (notes := save_numbered(tmp_path) / "notes.txt").write_text("mine")
    save_numbered(tmp_path)
    assert not (tmp_path / "shards-1").exists()
    assert len(os.listdir(tmp_path / "shards-2")) == 4
    assert list(notes.parent.iterdir()) == [notes]


def test_a_save_spares_another_programs_checkpoint_json(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    with pytest.raises(FileExistsError, match="A save would replace it"):
        save_numbered(tmp_path)
    assert (tmp_path / "checkpoint.json").read_text() == '{"epoch": 3}'


def test_a_folder_has_one_writer_at_a_time(tmp_path, monkeypatch):
    second = threading.Thread(target=save_numbered, args=(tmp_path,))
    with folder.new_subfolder(tmp_path) as first:
        with monkeypatch.context() as patch:
            patch.setattr(folder, "_LOCK_SECONDS", 0.1)
            with pytest.raises(OSError, match="another job is saving"):
                save_numbered(tmp_path)
        second.start()
        second.join(0.5)
        assert list(tmp_path.glob("shards-*")) == [first]
    second.join()
    assert load_numbers(tmp_path) == [0, 1, 2, 3, 4]


def test_a_flipped_bit_in_any_file_is_noticed(tmp_path):
    files = list(save_numbered(tmp_path).iterdir())
    assert len(files) == 4
    for file in files:
        damaged = bytearray(whole := file.read_bytes())
        damaged[len(whole) // 2] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(OSError, match=f"{file.name} is damaged"):
            load_numbers(tmp_path)
        file.write_bytes(whole)


def test_files_that_are_links_load(tmp_path):
    for file in list(save_numbered(tmp_path / "snapshot").iterdir()):
        file.symlink_to(file.rename(tmp_path / file.name))
    assert load_numbers(tmp_path / "snapshot") == [0, 1, 2, 3, 4]


def test_the_index_of_a_later_torch_loads(tmp_path, monkeypatch):
    """From 2.15 on, torch pickles a tensor's strides as a sixth property."""
    index = dcp.FileSystemReader(subfolder := save_numbered(tmp_path)).read_metadata()
    with monkeypatch.context() as patch:
        state = dcp.metadata.TensorProperties.__getstate__
        patch.setattr(dcp.metadata.TensorProperties, "__getstate__", lambda self: (*state(self)[:5], None))
        replace_index(subfolder, pickle.dumps(index))
    assert load_numbers(tmp_path) == [0, 1, 2, 3, 4]


def edit_manifest(subfolder, **changes):
    path = subfolder.parent / "checkpoint.json"
    manifest = json.loads(path.read_text())
    for key, value in changes.items():
        manifest[key] = manifest[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(manifest))


def replace_index(subfolder, data):
    (subfolder / ".metadata").write_bytes(data)
    edit_manifest(subfolder, sizes={".metadata": len(data)}, sha256={".metadata": hashlib.sha256(data).hexdigest()})


def point_index_outside(subfolder):
    replace_index(subfolder, (subfolder / ".metadata").read_bytes().replace(b"__1_0.distcp", b"../_0.distcp"))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda f: (f / "__1_0.distcp").unlink(), FileNotFoundError, "lacks .*__1_0.distcp"),
        (lambda f: os.truncate(f / "__1_0.distcp", 99), OSError, "__1_0.distcp has 99 bytes"),
        (lambda f: (f.parent / "checkpoint.json").unlink(), FileNotFoundError, "no finished checkpoint"),
        (lambda f: edit_manifest(f, version=3), ValueError, "reads versions 1 to 2"),
        (lambda f: edit_manifest(f, folder=str(f)), ValueError, "outside its folder"),
        (lambda f: edit_manifest(f, folder=".."), ValueError, "outside its folder"),
        (lambda f: edit_manifest(f, sizes={"../checkpoint.json": 1}), ValueError, "outside its folder"),
        (point_index_outside, ValueError, "outside the checkpoint"),
        (lambda f: replace_index(f, pickle.dumps(os.getcwd)), ValueError, "getcwd, which has no place"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(damage, error, message, tmp_path):
    damage(save_numbered(tmp_path))

    def on_rank(group):
        with pytest.raises(error, match=message):
            load_checkpoint(tmp_path, build("own", group, experts=5))

    simulate(on_rank, 3)


def test_what_does_not_fit_is_refused_on_every_rank(tmp_path):
    save_numbered(tmp_path)

    def on_rank(group):
        model = build("own", group, experts=5)
        with pytest.raises(ValueError, match=r"router.weight is \[8, 16\] in the model, but \[5, 16\]"):
            load_checkpoint(tmp_path, build("own", group))
        with pytest.raises(ValueError, match="saved without an optimizer"):
            load_checkpoint(tmp_path, model, adam(model))
        with pytest.raises(ValueError, match="build it after sharding"):
            save_checkpoint(tmp_path, model, adam(build("own")))
        with pytest.raises(TypeError, match="could not be loaded safely"):
            save_checkpoint(tmp_path, model, extra=Path("x"))
        with pytest.raises(FileExistsError):
            save_checkpoint(tmp_path / "checkpoint.json", model)
        with pytest.raises(TypeError, match="first argument is the checkpoint's folder"):
            save_checkpoint(model, tmp_path)
        with pytest.raises(TypeError, match="model must be a Module"):
            save_checkpoint(tmp_path, model.state_dict())
        with pytest.raises(TypeError, match="other state goes in extra"):
            save_checkpoint(tmp_path, model, {"step": 1})
        save_checkpoint(tmp_path, model, adam(model))
        with pytest.raises(ValueError, match="the optimizer is SGD, but the saved one is Adam"):
            load_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))
        load_checkpoint(tmp_path, model)

    simulate(on_rank, 2)


@pytest.mark.parametrize("family", ["own", "mixtral"])
def test_one_ranks_state_dict_does_not_load_into_another(family, tmp_path):
    def on_rank(group):
        model = build(family, group)
        torch.save(model.state_dict(), tmp_path / f"{group.rank()}.pt")
        torch.distributed.barrier()
        model.load_state_dict(torch.load(tmp_path / f"{group.rank()}.pt"))
        with pytest.raises(
            ValueError, match=r"has the experts \[.*\] in .*experts, but this rank holds .*save_checkpoint"
        ):
            model.load_state_dict(torch.load(tmp_path / f"{1 - group.rank()}.pt"))

    simulate(on_rank, 2)


def test_a_group_that_lacks_some_experts_cannot_save(tmp_path):
    def on_rank(world):
        alone = make_mesh(world, 1).get_group("ep")
        with pytest.raises((ValueError, RuntimeError), match="lacks some of"):
            save_checkpoint(tmp_path / str(world.rank()), build("own", world), group=alone)

    simulate(on_rank, 2)


@pytest.mark.parametrize("host", ["ddp", "fsdp"])
def test_export_from_under_a_host(host, tmp_path):
    hf = pytest.importorskip("ep_moe.integrations.transformers")
    sizes = dict(num_local_experts=6, tie_word_embeddings=True)
    plain = build("mixtral", **sizes)

    def on_rank(world):
        mesh = make_mesh(world, 2)
        hf.export(wrap(build("mixtral", mesh.get_group("ep"), **sizes), host, mesh), tmp_path)

    simulate(on_rank, 4)
    torch.testing.assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("hidden", [64, 72], ids=["blocks within experts", "blocks across experts"])
def test_8_bit_adamw_resumes_exactly_and_at_other_ranks(hidden, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    x = torch.randn(12, 8, hidden)

    def last_update(group, resume):
        torch.manual_seed(0)
        experts = (layer := MoE(MoEConfig(hidden, 20, 6, 2), group)).experts
        optimizer = bitsandbytes.optim.AdamW8bit(experts.parameters(), min_8bit_size=1)
        if resume:
            load_checkpoint(tmp_path, layer, optimizer)
        for step in range(2 if resume else 0, 3):
            if step == 2 and not resume:
                save_checkpoint(tmp_path, layer, optimizer)
            before = experts.w2.detach().clone()
            optimizer.zero_grad()
            layer(x.chunk(group.size())[group.rank()].roll(step, -1)).square().sum().backward()
            optimizer.step()
        assert optimizer.state[experts.w2]["state1"].dtype == torch.uint8
        return experts.w2.detach() - before

    straight, same, other = (
        torch.cat(simulate(functools.partial(last_update, resume=resume), ranks))
        for ranks, resume in ((2, False), (2, True), (3, True))
    )
    assert torch.equal(same, straight)
    assert (other - straight).norm() <= (0.02 if hidden == 72 else 1e-3) * straight.norm()


@pytest.mark.parametrize("most_bytes", [500, 8000])
def test_a_full_disk_is_named(most_bytes, tmp_path):
    model, limits = build("own"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save_checkpoint(tmp_path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_checkpoint_with_only_the_first_ranks_part_of_a_buffer_opens(tmp_path, caplog):
    def on_rank(group):
        layer = MoE(MoEConfig(16, 8, 4, 2), group)
        layer.experts.register_buffer("mask", torch.full((2, 3), group.rank()))
        layer.experts.dense_parts = ("mask",)  # That is how it used to be stored.
        save_checkpoint(tmp_path, layer)
        layer.experts.dense_parts = ()
        load_checkpoint(tmp_path, layer)
        return layer.experts.mask.unique().item()

    assert simulate(on_rank, 2) == [0, 1]
    assert "only one rank's experts.mask" in caplog.text
