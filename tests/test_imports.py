"""Imports point one way. Those inside functions or under `TYPE_CHECKING` count too."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors version arguments arrays installation windows machine scratch atomic untrusted "
    "jsonfile stops",
    "schemas library runtime reference graph modelfile folder generation_settings tokenizer",
    "fusions passes plain vision",
    "generate engine export fusing verify",
    "chat generator evaluate",
    "serve bench",
    "ortgdn",  # the names at the top of the package
    "demo cli __main__ serve.load.__main__",
]
"""From the bottom up. A part may import from its own layer and those below."""
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}


def imports_of(source, package, modules):
    """Which of `modules` the text imports. `package` is where its relative imports start."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[:1] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            names = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in modules else base for name in names}
    return found & set(modules)


@pytest.fixture(scope="module")
def imports():
    files = {}
    for top, name in (("ortgdn", ()), ("fusions", ("ortgdn",)), ("schemas", ("ortgdn",))):
        for file in (ROOT / top).rglob("*.py"):
            parts = (*name, *file.relative_to(ROOT).with_suffix("").parts)
            files[".".join(parts).removesuffix(".__init__")] = file, ".".join(parts[:-1])
    return {
        module: imports_of(file.read_text(), package, files) - {module}
        for module, (file, package) in files.items()
    }


def path_of(module):
    """The part that `LAYERS` places, and then the folders and the module within it."""
    name = module.removeprefix("ortgdn.")
    return [name] if name in LEVELS else name.split(".")


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_every_kind_of_import_counts():
    source = "from a import b\nif TYPE_CHECKING:\n from a.c import C\ndef f():\n from ..d import D"
    modules = ["a", "a.b", "a.c", "a.d"]
    assert imports_of(source, "a.e", modules) == {"a.b", "a.c", "a.d"}
    assert circle_in({"a": {"b"}, "b": {"a"}}) == "a imports b imports a"


def test_no_part_imports_from_a_layer_above_its_own(imports):
    unplaced = {path_of(module)[0] for module in imports} - LEVELS.keys()
    assert not unplaced, "give each a place in LAYERS"
    level = {module: LEVELS[path_of(module)[0]] for module in imports}
    assert not [(a, b) for a in imports for b in imports[a] if level[b] > level[a]]


def test_no_modules_import_one_another(imports):
    assert circle_in(imports) is None


def test_no_folders_import_one_another(imports):
    """At the first step where two paths part, a folder counts as one with all that it holds."""
    siblings = defaultdict(set)
    pairs = [(path_of(module), path_of(each)) for module in imports for each in imports[module]]
    for a, b in pairs:
        depth = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
        if depth is not None:
            siblings[".".join(a[: depth + 1])].add(".".join(b[: depth + 1]))
    assert circle_in(siblings) is None
