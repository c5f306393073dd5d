"""Run the notebooks and store their outputs: python -m tools.run_notebooks [--into FOLDER] [name ...]

It needs no Jupyter, so it runs on any machine with a GPU. A drawing is stored as an image, since GitHub drops
one that stands in HTML.
"""

import argparse
import ast
import contextlib
import html
import io
import json
import linecache
import re
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path(__file__).parents[1] / "notebooks"
Output = dict[str, Any]


def _lines(text: str) -> list[str]:
    return text.splitlines(keepends=True)


def _without_root(text: str) -> str:
    return text.replace(f"{FOLDER.parent}/", "").replace(f"{Path.home()}/", "~/")


def _display(data: dict[str, str]) -> Output:
    return {
        "data": {kind: _lines(_without_root(x)) for kind, x in data.items()},
        "metadata": {},
        "output_type": "display_data",
    }


def _shown(value: Any) -> list[Output]:
    if not hasattr(value, "_repr_html_"):
        return [_display({"text/plain": repr(value)})]
    page, name = value._repr_html_(), f"<{type(value).__name__}>"
    if "<svg " not in page:
        return [_display({"text/html": page, "text/plain": name})]
    paper = '<rect width="100%" height="100%" fill="white"/>'  # an image has no page to take its colours from
    outputs = []
    for found in re.finditer(
        r"<svg ([^>]*)>(.*?)</svg>|<figcaption[^>]*>(.*?)</figcaption>", page, re.DOTALL
    ):
        attributes, drawing, caption = found.groups()
        if caption is None:
            image = f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{paper}{drawing}</svg>'
            outputs.append(_display({"image/svg+xml": image, "text/plain": name}))
        else:
            outputs.append(_display({"text/html": f"<p>{caption}</p>", "text/plain": html.unescape(caption)}))
    return outputs


def _run_cell(source: str, file: str, scope: dict[str, Any]) -> list[Output]:
    linecache.cache[file] = len(source), None, _lines(source), file  # for messages and traces
    tree, value = ast.parse(source), None
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(tree, file, "exec"), scope)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), file, "eval"), scope)
    stream = {"name": "stdout", "output_type": "stream", "text": _lines(_without_root(printed.getvalue()))}
    return [stream] * bool(stream["text"]) + ([] if value is None else _shown(value))


def run(path: Path) -> dict[str, Any]:
    """The notebook, with new outputs. A cell's error is raised."""
    notebook = json.loads(path.read_text())
    module = sys.modules[path.stem] = ModuleType(path.stem)
    for number, cell in enumerate((cell for cell in notebook["cells"] if cell["cell_type"] == "code"), 1):
        cell["outputs"] = _run_cell("".join(cell["source"]), f"cell {number}", vars(module))
        cell["execution_count"] = number
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="parts of the notebooks' names; by default all")
    parser.add_argument("--into", type=Path, default=FOLDER, help="by default, they are rewritten in place")
    options = parser.parse_args()
    paths = sorted(
        {path for name in options.names or [""] for path in FOLDER.glob(f"*{name}*.ipynb".replace("**", "*"))}
    )
    if not paths:
        parser.error(f"no notebook has {' or '.join(options.names)} in its name")
    options.into.mkdir(parents=True, exist_ok=True)
    for path in paths:
        start, text = time.perf_counter(), json.dumps(run(path), indent=1, ensure_ascii=False)
        (options.into / path.name).write_text(text + "\n")
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
