"""Imports go down only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import numba_kernels

ROOT = Path(numba_kernels.__file__).parent
LAYERS = [
    ["_version", "_dtypes"],
    ["layout"],
    ["_compiler"],
    ["ptx"],
    ["_simulator"],
    ["_runtime"],
    ["device"],
    ["_sparse", "originals"],
    ["_gemm", "_attention", "_spgemm", "_csrmm"],
    ["_spmm", "_graph"],
    ["testing", "_torch", "_jax", "_networkx"],
    ["__init__", "torch", "jax"],
    ["_dask"],
    ["dask"],
    ["__main__"],
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
FILES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))


def imports_of(file):
    package = ".".join(("numba_kernels", *file.parts[:-1]))
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", HEIGHT)
def test_imports(layer):
    files = [file for file in FILES if file.parts[0].removesuffix(".py") == layer]
    assert files
    for file in files:
        for name in imports_of(file):
            top, below = [*name.split("."), "__init__"][:2]
            if top == "numba_kernels":
                assert below == layer or HEIGHT[below] < HEIGHT[layer], f"{file} imports {name}"
            if top in ("llvmlite", "numba", "numba_cuda") and name not in ("numba", "numba.cuda"):
                assert layer == "_compiler", f"{file} imports {name}"
            if top in ("torch", "transformers"):
                assert layer in ("torch", "_torch"), f"{file} imports {name}"
            if top == "networkx":
                assert layer == "_networkx", f"{file} imports {name}"
            assert top != "jax" or layer in ("jax", "_jax"), f"{file} imports {name}"
            assert top not in ("cupy", "cupyx", "triton"), f"{file} imports {name}"


def test_every_file_has_a_layer():
    assert {file.parts[0].removesuffix(".py") for file in FILES} == set(HEIGHT)
