"""Plant one-line faults in copies of the kernels, and report those that no test without a GPU catches.

`catchers.json` remembers the test that caught each fault, which is tried first in the next run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .faults import FAULTS, Fault

ROOT = Path(__file__).parents[1]
_CATCHERS = Path(__file__).with_name("catchers.json")
_SECONDS = 1800  # for a run; a fault that makes a loop endless is caught by this
_ENDLESS = "a run that did not end"
# For each folder: what to select in test_every_index.py, which is tried first, and its other tests.
_TESTS = {
    "_attention": (
        "attention",
        "attention_sm80 attention_sm90 attention attention_options attention_serving",
    ),
    "_gemm": ("gemm", "matmul_shapes grouped_matmul hopper_gemm matmul"),
    "device": ("gemm", "hopper_gemm matmul device user_kernels"),
    "_spmm": ("spmm or sddmm", "spmm spmm_sm90 spmm_routes blocked_ell solvers torch"),
    "_csrmm": ("masked_tables", "csr_products"),
    "_spgemm": ("masked_tables", "spgemm masked"),
    "_sparse": ("masked_tables", "csr graphs masked"),
    "_graph": ("truss", "searches graphs"),
    "_runtime": ("gemm", "spmm arrays matmul"),
    "originals.py": ("truss", "originals"),
}


def planted(fault: Fault) -> str:
    """The file's text, with the fault."""
    parts = (ROOT / "numba_kernels" / fault.file).read_text().split(fault.right)
    if len(parts) < fault.occurrence + 2:
        raise ValueError(f"{fault.file} no longer has {fault.right!r}; mend tools/faults.py")
    before, after = parts[: fault.occurrence + 1], parts[fault.occurrence + 1 :]
    text = fault.right.join(before) + fault.wrong + fault.right.join(after)
    compile(text, fault.file, "exec")  # a syntax error would fail every test
    return text


def _first_failure(copy: Path, selection: list[str]) -> str | None:
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-rf", "-m", "not gpu", *selection]
    environment = os.environ | {"PYTHONPATH": str(copy), "COLUMNS": "999", "NUMBA_KERNELS_TEST_SHRINKS": "0"}
    try:
        done = subprocess.run(
            command, cwd=copy, env=environment, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return _ENDLESS
    if done.returncode > 1 and "ERROR: not found" not in done.stderr:  # a remembered test may be gone
        raise RuntimeError(f"pytest could not run the tests:\n{done.stdout}{done.stderr}")
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].removeprefix("FAILED ").partition(" - ")[0] if failures else None


def name_of(fault: Fault) -> str:
    return f"{fault.file}: {fault.right.strip()}" + f" ({fault.occurrence + 1})" * bool(fault.occurrence)


def selections(fault: Fault, likely: str | None) -> list[list[str]]:
    chosen, others = _TESTS[fault.file.partition("/")[0]]
    files = [f"tests/test_{test}.py" for test in others.split()]
    general = [["tests/test_every_index.py", "-k", chosen], [*files, "-k", "not cpu"]]
    return [[likely], *general] if likely else general


def catcher(fault: Fault, tried: list[list[str]]) -> str | None:
    """The first test to fail with the fault in place."""
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(ROOT / "pyproject.toml", copy := Path(name))
        for part in "numba_kernels", "tests", "tools":
            shutil.copytree(ROOT / part, copy / part)
        (copy / "numba_kernels" / fault.file).write_text(planted(fault))
        return next(filter(None, (_first_failure(copy, selection) for selection in tried)), None)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.plant_faults", description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="only the files whose path holds this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if options.part in fault.file]
    if len(set(map(planted, faults))) < len(faults):
        sys.exit("two of the faults are the same")
    known, caught = json.loads(_CATCHERS.read_text()), {}
    with ThreadPoolExecutor(options.jobs) as pool:
        tests = pool.map(lambda fault: catcher(fault, selections(fault, known.get(name_of(fault)))), faults)
        for fault, test in zip(faults, tests, strict=True):
            verdict = f"caught by {test}" if test else "SURVIVED"
            print(f"{name_of(fault)} -> {fault.wrong.strip()}: {verdict}", flush=True)
            caught[name_of(fault)] = test
        witnesses = sorted({test for test in caught.values() if test and test != _ENDLESS})
        for failure in filter(None, pool.map(lambda test: _first_failure(ROOT, [test]), witnesses)):
            sys.exit(f"{failure} fails with no fault planted")
    known |= {name: test for name, test in caught.items() if test in witnesses}
    kept = {name: known[name] for name in map(name_of, FAULTS) if name in known}
    _CATCHERS.write_text(json.dumps(kept, indent=0) + "\n")
    survivors = list(caught.values()).count(None)
    print(f"{survivors} of {len(faults)} faults survived")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main())
