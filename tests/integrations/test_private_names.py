"""The lists of the hosts' private names are complete, and a rename raises."""

import ast
import importlib
from pathlib import Path

import pytest

from ep_moe import integrations
from ep_moe.integrations.private import PrivateNames
from ep_moe.integrations.private.torch import DDP, FSDP

FOLDER = Path(integrations.__file__).parent
SOURCES = {
    "torch": ["ddp.py", "fsdp.py", "guards.py"],
    "accelerate": ["accelerate/*.py"],
    "deepspeed": ["deepspeed/*.py"],
    "megatron": ["megatron.py"],
    "torchtitan": ["torchtitan.py"],
    "vllm": ["vllm/*.py"],
}


def relied_on(tree):
    """The methods that the code overrides, and the private names that it uses but does not define."""
    overridden = set()
    defined = {"_replace", "_"}  # Our named tuples have the first, and f-strings join names with the second.
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            is_override = "overrides" in map(ast.unparse, node.decorator_list)
            (overridden if is_override else defined).add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.alias):
            used.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            used.add(node.value)
    return overridden | {name for name in used - defined if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize("host", SOURCES)
def test_every_private_name_in_use_is_listed(host):
    listed = set()
    for names in vars(importlib.import_module(f"ep_moe.integrations.private.{host}")).values():
        if isinstance(names, PrivateNames):
            listed.update(*names.members.values(), *names.attributes.values())
    files = [file for pattern in SOURCES[host] for file in FOLDER.glob(pattern)]
    assert files
    for file in files:
        assert relied_on(ast.parse(file.read_text())) <= listed, file


@pytest.mark.parametrize("names", [DDP, FSDP], ids=["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("field", "place", "message"),
    [
        ("members", "torch.nn:Linear", r"torch\.nn:Linear\._renamed"),
        ("members", "torch.nn:Gone", r"torch\.nn:Gone \(.*\)"),
        ("attributes", "torch.nn.modules.linear", r"_renamed in torch\.nn\.modules\.linear"),
        ("attributes", "torch.nn.gone", r"torch\.nn\.gone \(.*\)"),
    ],
)
def test_just_the_missing_name_is_reported(names, field, place, message):
    changed = names._replace(**{field: getattr(names, field) | {place: ("_renamed",)}})
    with pytest.raises(ImportError, match=f"^ep_moe relies on {message}, which this release of torch lacks.*2.11"):
        changed.require()
