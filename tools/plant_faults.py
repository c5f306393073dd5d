"""Plant one-line faults in copies of the kernels, and report those that no test without a GPU catches."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .faults import FAULTS, Fault

ROOT = Path(__file__).parents[1]
_SECONDS = 1800  # for a run; a fault that makes a loop endless is caught by this
# For each folder: what to select in test_every_index.py, which is tried first, and its other tests.
_TESTS = {
    "_attention": (
        "attention",
        "attention_sm80 attention_sm90 attention attention_options attention_serving",
    ),
    "_gemm": ("gemm", "matmul_shapes grouped_matmul hopper_gemm matmul"),
    "device": ("gemm", "hopper_gemm matmul device user_kernels"),
    "_spmm": ("spmm or sddmm", "spmm blocked_ell solvers torch"),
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
    environment = os.environ | {"PYTHONPATH": str(copy), "NUMBA_KERNELS_TEST_SHRINKS": "0"}
    try:
        done = subprocess.run(
            command, cwd=copy, env=environment, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "a run that did not end"
    if done.returncode > 1:
        raise RuntimeError(f"pytest could not run the tests:\n{done.stdout}{done.stderr}")
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].removeprefix("FAILED ").partition(" - ")[0] if failures else None


def catcher(folder: str, fault: Fault | None) -> str | None:
    """The first of that folder's tests to fail with the fault in place."""
    chosen, others = _TESTS[folder]
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(ROOT / "pyproject.toml", copy := Path(name))
        for part in "numba_kernels", "tests", "tools":
            shutil.copytree(ROOT / part, copy / part)
        if fault:
            (copy / "numba_kernels" / fault.file).write_text(planted(fault))
        files = [f"tests/test_{test}.py" for test in others.split()]
        return _first_failure(copy, ["tests/test_every_index.py", "-k", chosen]) or _first_failure(
            copy, [*files, "-k", "not cpu"]
        )


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.plant_faults", description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="only the files whose path holds this")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if options.part in fault.file]
    if len(set(map(planted, faults))) < len(faults):
        sys.exit("two of the faults are the same")
    folders = [fault.file.partition("/")[0] for fault in faults]
    survivors = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for failure in filter(None, pool.map(lambda folder: catcher(folder, None), set(folders))):
            sys.exit(f"{failure} fails with no fault planted")
        for fault, test in zip(faults, pool.map(catcher, folders, faults), strict=True):
            verdict = f"caught by {test}" if test else "SURVIVED"
            print(f"{fault.file}: {fault.right.strip()!r} -> {fault.wrong.strip()!r}: {verdict}", flush=True)
            survivors += not test
    print(f"{survivors} of {len(faults)} faults survived")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main())
