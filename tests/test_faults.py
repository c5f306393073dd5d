import ast

from tools import plant_faults
from tools.faults import FAULTS


def code_of(text):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return ast.dump(tree)


def test_every_fault_can_still_be_planted():
    for fault in FAULTS:
        before = (plant_faults.ROOT / "numba_kernels" / fault.file).read_text()
        assert code_of(plant_faults.planted(fault)) != code_of(before), fault  # not in a comment or docstring
