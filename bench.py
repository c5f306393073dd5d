"""Time numba_kernels beside its peers. docs/benchmarks.md gives the method.

    python bench.py                      every suite
    python bench.py gemm --only 4096     the rows of one suite whose name holds "4096"

On a GPU it needs PyTorch. Without one it compares the CPU backend with NumPy and SciPy.
"""

import argparse
import importlib
import re
from pathlib import Path

import numba_kernels as nk
from benchmarks import report, timing

SUITES = ("gemm", "attention", "spmm", "masked", "files", "calls", "models", "startup")
_ANYWHERE = ("files", "startup")  # the same with and without a GPU


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="a regular expression that row names must match")
    parser.add_argument("--data", type=Path, help="a folder with graphs/ and matrices/, for more rows")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), help="where the JSON and the plot go"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")

    info = nk.info()
    print(info, end="\n\n")
    on_gpu = info["backend"] == "cuda"
    rows, wrong = [], 0
    for suite in options.suites or SUITES:
        module = importlib.import_module(
            f"benchmarks.{'cpu' if not on_gpu and suite not in _ANYWHERE else suite}"
        )
        for name, make in getattr(module, suite)(options.data):
            if not re.search(options.only, name):
                continue
            try:
                rows.append(timing.measure(suite, name, make(), on_gpu))
                print(report.line(rows[-1]), flush=True)
            except timing.WrongResult as error:
                print("WRONG", error, flush=True)
                wrong += 1
    print("", *report.means(rows), sep="\n")
    print("wrote", *report.save(rows, info, options.out))
    if wrong:
        raise SystemExit(f"{wrong} rows had a wrong result")


if __name__ == "__main__":
    main()
