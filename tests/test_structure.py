"""The package keeps the structure that docs/architecture.md describes."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAKERS = {"Finding", "refused", "fixed", "found", "ask", "refuse"}
LAYERS = [
    "_sizes",
    "_rewrite",
    "_shapes",
    "_passes",
    "_idioms",
    "_verify",
    "_exports",
    "_deploy",
    "_driver",
    "torch",
    "_api",
    "_gate",
    "_cli",
]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(p): ast.parse(p.read_text("utf-8")) for p in (ROOT / "onnxfix").rglob("*.py")}


def imports(tree):
    """The modules of the package that are imported anywhere, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def makers_by_code():
    found = defaultdict(set)
    for module, tree in MODULES.items():
        constants = {
            node.targets[0].id: node.value
            for node in tree.body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args):
            code = constants.get(getattr(call.args[0], "id", None), call.args[0])
            maker = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
            if maker in MAKERS and isinstance(getattr(code, "value", None), str):
                found[code.value].add(module)
    return found


def test_no_modules_import_each_other():
    graph = {name: set(imports(tree)) - {"onnxfix"} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_a_layer_knows_only_those_below_it():
    def rank(module):
        part = [*module.split("."), ""][1]
        return LAYERS.index(part) if part in LAYERS else -1

    inner = {
        name: tree for name, tree in MODULES.items() if name.removesuffix(".__main__") != "onnxfix"
    }
    upward = [(a, b) for a, tree in inner.items() for b in imports(tree) if rank(b) > rank(a)]
    assert upward == []


def test_each_finding_is_made_in_one_module_and_documented():
    makers = makers_by_code()
    docs = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("reference.md", "torch.md")
    )
    assert len(makers) > 50
    assert {code: modules for code, modules in makers.items() if len(modules) > 1} == {}
    assert [code for code in makers if f"`{code}`" not in docs] == []
