"""The list of other libraries' private names is whole, is true, and is enforced."""

import ast
import re
from pathlib import Path

import pytest

from ep_moe.integrations.private import PrivateNames
from ep_moe.integrations.private import transformers as private_names

transformers = pytest.importorskip("transformers")
from ep_moe.integrations import transformers as ours  # noqa: E402

PRIVATE = re.compile(r"_[A-Za-z]\w*")
# A NamedTuple's methods, our own attribute, and endings of a checkpoint's keys.
NOT_FOREIGN = {"_replace", "_fields", "_ep_moe", "_blocks", "_scale_inv", "_packed", "_zero_point"}
LISTS = {name: value for name, value in vars(private_names).items() if isinstance(value, PrivateNames)}


def foreign_names(source):
    """The private names in it, less those that one of its own classes defines."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    fragments = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    own = set()
    for kind in (node for node in nodes if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef) and "overrides" not in map(ast.unparse, node.decorator_list):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                own.update([node.attr] if ast.unparse(node.value) == "self" else [])
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, (ast.keyword, ast.arg)):
            used.add(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in fragments:
            used.add(node.value)
        elif isinstance(node, ast.FunctionDef) and "overrides" in map(ast.unparse, node.decorator_list):
            used.add(node.name)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("ep_moe"):
            used.update(node.module.split("."), (alias.name for alias in node.names))
    return set(filter(PRIVATE.fullmatch, used)) - own - NOT_FOREIGN


def test_the_lists_have_just_the_names_in_our_source():
    sources = [file.read_text() for file in Path(ours.__file__).parent.rglob("*.py")]
    listed = set(private_names.UNCHECKED)
    for feature, names in LISTS.items():
        listed.update(*names.members.values(), *names.attributes.values())
        assert any(f"private_names.{feature}.require()" in source for source in sources), feature
    assert set().union(*map(foreign_names, sources)) == listed


@pytest.mark.parametrize("feature", LISTS)
def test_the_installed_releases_have_them(feature):
    pytest.importorskip(LISTS[feature].library)
    LISTS[feature].require()


def test_a_rename_raises_as_the_feature_starts(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_update_model_kwargs_for_generation")
    with pytest.raises(ImportError, match="_update_model_kwargs_for_generation, which this release of transformers"):
        ours.generate(None, [[3]])
