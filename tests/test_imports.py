"""Imports run one way, among the files and among the subpackages."""

import ast
import graphlib

import pytest
from helpers import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *(ROOT / "paren_rnn").rglob("*.py")]
}


def find_imports(module):
    """Our modules that this one names, also inside a function or only for a type."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in FILES else node.module)
    if module == "paren_rnn.layers":  # Its last line registers the layers of older formats.
        found.remove("paren_rnn.legacy_formats")
    return found & FILES.keys()


def get_subpackage(module):
    return ".".join(module.split(".")[:2])


@pytest.mark.parametrize("get_node", [str, get_subpackage], ids=["files", "subpackages"])
def test_there_is_no_import_cycle(get_node):
    graph = {get_node(module): set() for module in FILES}
    for module in FILES:
        graph[get_node(module)] |= set(map(get_node, find_imports(module))) - {get_node(module)}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It names any cycle.
    assert order.index("paren_rnn.layers") < order.index("paren_rnn.training")


def test_only_the_commands_import_inside_a_function():
    for module, path in FILES.items():
        nodes = ast.walk(ast.parse(path.read_bytes()))
        for function in [node for node in nodes if isinstance(node, ast.FunctionDef)]:
            imports = [n for n in ast.walk(function) if isinstance(n, ast.Import | ast.ImportFrom)]
            assert not imports or get_subpackage(module) == "paren_rnn.cli", module


def test_the_package_does_not_import_data_gen():
    assert not [name for name in FILES if "." in name and "data_gen" in find_imports(name)]
