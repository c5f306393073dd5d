"""Every notebook runs, and so does the code of its folded answers."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tools import run_notebooks

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(cells):
    return [output for cell in cells for output in cell.get("outputs", ())]


@pytest.mark.slow
@each_notebook
def test_in_jupyter(path, monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("NUMBA_KERNELS_BACKEND", "cpu")
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for position, cell in reversed(list(enumerate(notebook.cells))):
        if answer := re.search(r"<details>.*```python\n(.*?)```", cell.source, re.DOTALL):
            notebook.cells.insert(position + 1, nbformat.v4.new_code_cell(answer[1]))
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    outputs = outputs_of(notebook.cells)
    assert any("<figure" in output.get("data", {}).get("text/html", "") for output in outputs)
    # IPython turns a picture's failure into an output, and goes on.
    assert not [output for output in outputs if output.output_type == "error"]
    complaints = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert not re.sub(r"numba_kernels: compiling \w+\n", "", complaints)


@pytest.mark.gpu
@each_notebook
def test_the_gpu_branches(path):
    assert outputs_of(run_notebooks.run(path)["cells"])


@each_notebook
def test_the_outputs_of_one_whole_run_are_stored(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert outputs_of(cells)


def test_each_drawing_of_a_picture_is_an_image_of_its_own(tmp_path):
    cells = [{"cell_type": "code", "source": "import numba_kernels as nk\nnk.layout.OutputTileLayout(32, 4)"}]
    (path := tmp_path / "lesson.ipynb").write_text(json.dumps({"cells": cells}))
    images = [output["data"].get("image/svg+xml") for output in outputs_of(run_notebooks.run(path)["cells"])]
    assert len([ElementTree.fromstringlist(image) for image in images if image]) == 2


def test_outputs_are_stored_with_no_jupyter(tmp_path):
    sources = "import numba_kernels as nk\nprint(1)\n2 + 3", "nk.layout.Swizzled(8, 16, 'float16')", "x = 1"
    cells = [{"cell_type": "code", "source": source} for source in sources]
    (path := tmp_path / "lesson.ipynb").write_text(json.dumps({"cells": cells}))
    printed, value, image, caption = outputs_of(run_notebooks.run(path)["cells"])
    assert printed["text"] == ["1\n"] and value["data"] == {"text/plain": ["5"]}
    assert image["data"]["image/svg+xml"][0].startswith("<svg xmlns=") and caption["data"]["text/html"]
