import ast
import graphlib
import tomllib
from pathlib import Path

from helpers import read_json_output, start_python

import rage

PACKAGE_DIRECTORY = Path(rage.__file__).parent
# A module may import from its own package and from earlier ones.
LAYERS = [
    "core", "backend", "io", "layers", "models", "sampling", "constraints", "decoding", "search", "text", "engine",
    "steering", "training", "evaluation", "methods", "cli", "__main__",
]  # fmt: skip


def build_import_graph():
    """Map each module of rage to the modules of rage that it imports, inside functions and for typing too."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    paths = {module.removesuffix(".__init__"): path for module, path in paths.items()}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                submodules = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else node.module for name in submodules} & paths.keys()
    return graph


def get_layer_index(module):
    """The top-level package exports names of every layer up to `methods`, so it counts as `evaluation`."""
    return LAYERS.index([*module.split("."), "evaluation"][1])


def test_imports_follow_layer_order():
    edges = [(module, imported) for module, imports in build_import_graph().items() for imported in imports]
    assert ("rage.search.beam", "rage.search.scorers") in edges
    assert [edge for edge in edges if get_layer_index(edge[0]) < get_layer_index(edge[1])] == []


def test_import_graph_has_no_cycle():
    graph = build_import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # A cycle raises CycleError.


def test_pyproject_lists_every_package():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
    expected = {"rage", "rage_checkpoints"} | {f"rage.{layer}" for layer in LAYERS[:-1]}
    assert set(project["tool"]["setuptools"]["packages"]) == expected


def test_heavy_libraries_are_imported_lazily():
    script = """
import json, sys, rage.cli
found = ["jax" in sys.modules]
rage.generate, rage.beam_search, rage.EnergySearch, rage.Paced, rage.Particles, rage.Guided
found.append("flax" in sys.modules)
[getattr(rage, name) for name in rage.__all__]
print(json.dumps([*found, "torch" in sys.modules, "transformers" in sys.modules]))"""
    assert read_json_output(start_python(script)) == [False] * 4
