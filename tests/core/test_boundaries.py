"""No layer knows a backend. `lint-imports` sees to the imports, and this to the names."""

import ast
from pathlib import Path

import pytest

import neonish
from neonish.backends import BACKENDS

NEUTRAL = "core", "ops", "compiler", "layers", "transforms", "initializers", "optimizers"


@pytest.mark.parametrize("package", NEUTRAL)
def test_no_backend_is_named(package):
    files = list((Path(neonish.__file__).parent / package).rglob("*.py"))
    named = [
        f"{path}:{node.lineno}: {node.value}"
        for path in files
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in BACKENDS
    ]
    assert files and not named
