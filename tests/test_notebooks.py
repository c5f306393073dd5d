"""Every notebook runs."""

import json
import re
import runpy
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.mark.slow
@each_notebook
def test_in_jupyter(path, monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("NUMBA_KERNELS_BACKEND", "cpu")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<figure" in output.get("data", {}).get("text/html", "") for output in outputs)
    # IPython turns a picture's failure into an output, and goes on.
    assert not [output for output in outputs if output.output_type == "error"]
    complaints = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert not re.sub(r"numba_kernels: compiling \w+\n", "", complaints)


@pytest.mark.gpu
@each_notebook
def test_the_gpu_branches(path, tmp_path):
    """As a script, which needs no Jupyter."""
    cells = json.loads(path.read_text())["cells"]
    (script := tmp_path / "cells.py").write_text(
        "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code")
    )
    assert runpy.run_path(str(script))["nk"].info()["backend"] == "cuda"
