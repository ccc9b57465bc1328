"""The shape of the package, as docs/architecture.md describes it."""

import ast
import graphlib
import inspect
import itertools
import re
from pathlib import Path

import pytest

import ep_moe
from ep_moe import support
from ep_moe.transport import Transport

PACKAGE = Path(ep_moe.__file__).parent


def module_name(file):
    parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


def imported_modules(file, modules):
    """Wherever the import stands: at the top, within a function, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_import_circle():
    modules = {module_name(file): file for file in PACKAGE.rglob("*.py")}
    graph = {name: modules.keys() & set(imported_modules(file, modules)) for name, file in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # This raises, and names the circle.
    assert len(order) == len(modules)


def words_in_code(tree):
    """Every name and string but the docstrings. A message may still point the user to one of our integrations."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node in docstrings:
            continue
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                yield re.sub(r" ep_moe\.integrations\.[\w.]+", "", value)


def test_no_host_is_named_below_the_integrations():
    hosts = re.compile(
        r"deepspeed|ds_id|autoep|zeroredundancy|megatron|torchtitan|transformers|peft|base_layer|vllm|fsdp"
        r"|distributeddataparallel|(?<![a-z])ddp(?![a-z])|pipelining|currentframe|_getframe",
        re.IGNORECASE,
    )
    found = []
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0] not in ("integrations", "cli"):
            found += [(file.name, word) for word in words_in_code(ast.parse(file.read_text())) if hosts.search(word)]
    assert not found


def test_a_transport_has_few_methods():
    methods = [name for name, member in vars(Transport).items() if inspect.isfunction(member)]
    assert len(methods) <= 12, methods


def test_the_docs_have_the_table_of_conflicts():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert f"\n\n{support.markdown_table()}\n\n" in page, "paste the output of python -m ep_moe.support"


def test_just_the_listed_pairs_are_refused():
    listed = {frozenset((conflict.first, conflict.second)) for conflict in support.CONFLICTS}
    assert set().union(*listed) == support.FEATURES.keys()
    for pair in itertools.combinations(support.FEATURES, 2):
        if frozenset(pair) in listed:
            with pytest.raises(ValueError, match="cannot be combined with"):
                support.require_compatible(**dict.fromkeys(pair, True))
        else:
            support.require_compatible(**dict.fromkeys(pair, True))
