"""Time numba_kernels beside its peers. docs/benchmarks.md gives the method.

    python bench.py                      every suite
    python bench.py gemm --only 4096     the rows of one suite whose name holds "4096"
    python bench.py drawn --seed 7       problems drawn from a seed

On a GPU it needs PyTorch. Without one it compares the CPU backend with NumPy and SciPy.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numba_kernels as nk
from benchmarks import report, running

SUITES: tuple[str, ...] = ("gemm", "products", "attention", "drawn", "spmm", "blocked", "masked")
SUITES += ("csr", "searches", "files", "calls", "models", "layers", "jitted", "startup", "simulator")
_ANYWHERE = ("files", "startup", "simulator")  # the same with and without a GPU


def _jobs(options: argparse.Namespace, on_gpu: bool) -> Iterator[running.Job]:
    for suite in options.suites or SUITES:
        module = importlib.import_module(f"benchmarks.{suite if on_gpu or suite in _ANYWHERE else 'cpu'}")
        drawing = (options.seed, options.draws) if suite in ("drawn", "products", "blocked") else ()
        rows = getattr(module, suite)(*drawing, *(() if suite in ("drawn", "products") else (options.data,)))
        yield from (running.Job(suite, name, make) for name, make in rows if re.search(options.only, name))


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
    parser.add_argument("--seed", type=int, default=0, help="of the drawn problems")
    parser.add_argument("--draws", type=int, default=8, help="how many problems each family gets")
    parser.add_argument("--seconds", type=float, default=0.25, help="for timing a row, past its five rounds")
    parser.add_argument(
        "--compile-jobs", type=int, default=0, metavar="N", help="first compile in N processes side by side"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")

    if options.draws < 1 or options.compile_jobs < 0:
        parser.error("--draws must be 1 or more, and --compile-jobs 0 or more")

    info = nk.info()
    print(info, end="\n\n", flush=True)
    on_gpu = info["backend"] == "cuda"
    run = (
        partial(running.in_processes, options.compile_jobs)
        if options.compile_jobs
        else running.in_this_process
    )
    rows, failures = [], []
    for outcome in run(partial(_jobs, options, on_gpu), on_gpu, options.seconds):
        if isinstance(outcome, str):
            failures.append(outcome)
        else:
            rows.append(outcome)
        print(outcome if isinstance(outcome, str) else report.line(outcome), flush=True)
    print("", *report.means(rows, failures), sep="\n", flush=True)
    print("wrote", *report.save(rows, info, options.out))
    if failures:
        raise SystemExit(f"{len(failures)} rows failed or had a wrong result, and are in no mean")


if __name__ == "__main__":
    main()
