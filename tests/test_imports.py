"""Imports run one way, as docs/architecture.md lays out. An import inside a function counts like any other."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A part may import only from the lines below its own. Names without a package are in `trainer`.
LAYERS = """
    launch
    __main__
    cli
    api
    commands
    contest
    preflight
    diagnose
    runs
    collect
    learn
    runtime
    sampler envs data methods selection optim
    model
    kernels
    system
    config types objects errors
    evaluation
    rewards
"""
DEPTH = {part: depth for depth, line in enumerate(LAYERS.splitlines()) for part in line.split()}
PACKAGES = ("launch", "trainer", "evaluation", "rewards")
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in sorted((ROOT / package).rglob("*.py"))
}
# The package's front door imports the Python API on first use.
DOORS = ("trainer",)
# `load_config` imports `cli` to parse overrides, and the config has the built-in methods check their own arguments.
UPWARD = {("api", "cli"), ("config", "methods")}


def imported(node, types_too=False):
    """The modules that code imports. What is imported only for annotations never runs."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "write imports in full"
        for alias in node.names:
            yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in FILES else node.module
    else:
        for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        for child in node.orelse if for_types and not types_too else ast.iter_child_nodes(node):
            yield from imported(child, types_too)


def part(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] if package == "trainer" else package


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(file.read_text()) for module, file in FILES.items() if module not in DOORS}


def test_imports_are_found_wherever_they_stand():
    code = "import a\nif TYPE_CHECKING:\n import b\ndef f():\n from trainer import types\n from trainer.types import S"
    assert list(imported(ast.parse(code))) == ["a", "trainer.types", "trainer.types"]
    assert "b" in imported(ast.parse(code), types_too=True)


def test_imports_run_downwards(trees):
    assert {part(module) for module in trees} == DEPTH.keys(), "give each part a place in LAYERS"
    faults = {
        f"{module} imports {target}"
        for module, tree in trees.items()
        for target in imported(tree)
        if target in FILES and part(target) != part(module) and (part(module), part(target)) not in UPWARD
        if target in DOORS or DEPTH[part(target)] <= DEPTH[part(module)]
    }
    assert not faults, "\n".join(sorted(faults))


def test_no_modules_import_each_other(trees):
    graphlib.TopologicalSorter({module: set(imported(tree)) - {module} for module, tree in trees.items()}).prepare()


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        (("hydra", "omegaconf"), {"cli", "contest"}),  # Hydra's parser reads a contest's arms.
        (("torch", "transformers"), DEPTH.keys() - {"evaluation", "rewards"}),
        (("trainer.runtime",), {"commands", "runs", "collect", "learn"}),  # only the functions that build parts
    ],
)
def test_who_may_import(trees, libraries, allowed):
    prefixes = tuple(f"{library}." for library in libraries)
    users = [name for name, tree in trees.items() if any(f"{t}.".startswith(prefixes) for t in imported(tree, True))]
    assert users and not [name for name in users if part(name) not in allowed]


def test_no_library_brings_torch_into_scoring_or_the_checks():
    modules = [name for name in FILES if part(name) in ("evaluation", "rewards", "config") and "__main__" not in name]
    code = f"import sys, {', '.join(modules)}; assert not {{'torch', 'hydra'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
