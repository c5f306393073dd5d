"""The shipped kernels use only what anyone can import, and all of that is documented."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import numba_kernels as nk
from numba_kernels import device, layout, ptx

PACKAGE = Path(nk.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
FILES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.glob("*/kernels/*.py"))
PUBLIC = {module.__name__: module for module in (device, layout, ptx)}
OTHERS = {"numba.cuda", "numpy", "math", "typing.Any", "dataclasses.dataclass"}


def names_used_by(file):
    """All that the file imports, and the attributes that it reads of the public modules, by full name."""
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("device", "ptx"):
            yield f"numba_kernels.{node.value.id}.{node.attr}"


@pytest.mark.parametrize("file", FILES)
def test_a_kernel_file_imports_only_public_names_and_its_own_family(file):
    family = Path(file).parts[0]
    for name in names_used_by(file):
        module, _, last = name.rpartition(".")
        is_public = name in PUBLIC or (module in PUBLIC and last in PUBLIC[module].__all__)
        is_own = name.startswith(f"numba_kernels.{family}.") and not last.startswith("_")
        lies_below_device = family == "_runtime" and module == "numba_kernels._compiler"
        assert name in OTHERS or is_public or is_own or lies_below_device, name


def test_every_kernel_of_a_family_is_in_its_folder():
    families = {Path(file).parts[0] for file in FILES} - {"_runtime"}
    assert len(families) >= 6
    for path in (path for family in families for path in (PACKAGE / family).glob("*.py")):
        assert not re.search(r"^@(cuda\.jit|device_function|struct)\b", path.read_text(), re.M), path


@pytest.mark.parametrize("module", PUBLIC.values(), ids=PUBLIC)
def test_every_public_name_is_documented(module):
    pages = "".join((DOCS / page).read_text() for page in ("device.md", "blocks.md", "ptx.md"))
    prose = re.sub(r"```.*?```", "", pages, flags=re.DOTALL)
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", prose))))
    for name in module.__all__:
        assert name in documented, name
        value = getattr(module, name)
        assert inspect.getdoc(value), name
        if module is device and inspect.isclass(value):
            methods = {method for method, _ in inspect.getmembers(value, inspect.isfunction)}
            assert not {method for method in methods if not method.startswith("_")} - documented, name
