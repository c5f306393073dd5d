import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name} {number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path):
    for optional in re.findall(
        r"^(?:import|from) (torch|transformers|distributed|jax)\b", EXAMPLES[name], re.M
    ):
        pytest.importorskip(optional)
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    found = runpy.run_path(str(tmp_path / "example.py")).values()
    assert any("numba_kernels" in str(getattr(x, "__module__", getattr(x, "__name__", ""))) for x in found)
