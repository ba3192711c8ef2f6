"""The package's imports go one way, torch stays behind one boundary, and only models know their kinds."""

import ast
import graphlib
import importlib.util

from helpers import ROOT
from torch_parity.models.kinds import MODELS
from torch_parity.naming.structure import KINDS

SOURCE = ROOT / "harness"
# Each may import those before it.
WITHOUT_TORCH = ["errors", "paths", "atomic", "progress", "options", "formats", "naming", "settings", "folders"]
WITHOUT_TORCH += ["results", "report"]
WITH_TORCH = ["numerics", "models", "verdict", "diagnosis", "examining", "checking", "tools", "sweeps", "strategies"]
WITH_TORCH += ["api"]
LAYERS = [*WITHOUT_TORCH, *WITH_TORCH, "pytest_plugin", "plugin", "__init__", "cli", "__main__"]

MODULES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}


def layer(module):
    return module.split(".")[1]


def imports(module, nodes):
    """Our modules by their keys in MODULES, and other packages by their first word."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                choices = [f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__"]
                yield next((name for name in choices if name in MODULES), base.partition(".")[0])


ANYWHERE = {module: set(imports(module, ast.walk(tree))) for module, tree in TREES.items()}
AT_THE_TOP = {module: set(imports(module, tree.body)) for module, tree in TREES.items()}


def needs_torch(name):
    return name == "torch" or (name in MODULES and any(map(needs_torch, AT_THE_TOP[name])))


def test_imports_go_down_the_layers_and_make_no_cycle():
    upwards = [
        (module, other)
        for module, others in ANYWHERE.items()
        for other in others & MODULES.keys()
        if LAYERS.index(layer(other)) > LAYERS.index(layer(module))
    ]
    assert upwards == []
    assert list(graphlib.TopologicalSorter(ANYWHERE).static_order())  # it raises for a cycle


def test_torch_is_imported_only_behind_the_boundary():
    light = {*WITHOUT_TORCH, "pytest_plugin", "plugin", "__init__"}
    assert [module for module in MODULES if layer(module) in light and needs_torch(module)] == []
    late = {module for module in MODULES if any(map(needs_torch, ANYWHERE[module] - AT_THE_TOP[module]))}
    assert late == {"torch_parity.__init__", "torch_parity.pytest_plugin.nodes"}


def test_no_other_code_tests_for_a_kind():
    others = [tree for module, tree in TREES.items() if layer(module) not in ("models", "naming")]
    comparisons = [ast.unparse(node) for tree in others for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    assert [text for text in comparisons if "kind" in text and any(repr(kind) in text for kind in KINDS)] == []


def test_every_kind_has_its_model():
    assert set(KINDS) == set(MODELS)
