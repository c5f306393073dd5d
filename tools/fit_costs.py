"""Fit the cost models of the dense and the Blocked-ELL products to a GPU.

    python -m tools.fit_costs measure times.json    time every tile on drawn shapes; needs PyTorch and sm_90
    python -m tools.fit_costs fit times.json        print the constants of each `Costs`

The fit is by least squares on the logarithm of the time. It also prints what matters in the end: how much
slower the model's choice is than the best one, before and after.
"""

import argparse
import json
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

import numba_kernels as nk
from numba_kernels._runtime.prepared import programs

from .cost_jobs import KINDS, job_of, jobs_of


def _measure(jobs: list[Any], ready: Any, turn: Any) -> list[Any]:
    """Compile beside the other processes, and then time alone."""
    import torch

    from benchmarks.timing import on_gpu

    noise, prepared, rows = torch.randn(2**28, device="cuda", dtype=torch.float16), {}, []

    def calls(job: Any) -> Any:
        for patch in job.patches():
            setattr(*patch)
        return job.calls(noise.view(getattr(torch, job.dtype.name)))  # exponents are as tame in every type

    try:
        for job in jobs:
            programs.clear()
            with nk.using(arch=job.arch):
                for _, call in calls(job):
                    call()
            prepared[job] = dict(programs)
        torch.cuda.synchronize()
    finally:
        ready.wait()
    with turn:
        for job in jobs:
            programs.update(prepared[job])
            with nk.using(arch=job.arch):
                for shape, call in calls(job):
                    rows.append((job, shape, 1e9 * sorted(on_gpu(call, 200_000) for _ in range(5))[2]))
    return rows


def measure(path: Path, kinds: list[str], processes: int) -> None:
    """Neighbours tend to need the same kernels, so a process gets them two at a time."""
    jobs, context = [job for kind in kinds for job in jobs_of(kind)], multiprocessing.get_context("spawn")
    shares = [[job for n, job in enumerate(jobs) if n // 2 % processes == mine] for mine in range(processes)]
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        work = partial(_measure, ready=manager.Barrier(processes), turn=manager.Lock())
        path.write_text(json.dumps([row for share in pool.map(work, shares) for row in share]))


def _regret(problems: list[Any], estimates: np.ndarray, times: np.ndarray) -> str:
    by_problem = defaultdict(list)
    for problem, estimate, time in zip(problems, estimates, times, strict=True):
        by_problem[problem].append((estimate, time))
    ratios = [min(pairs)[1] / min(time for _, time in pairs) for pairs in by_problem.values()]
    return f"{np.exp(np.log(ratios).mean()):.3f} (at worst {max(ratios):.2f})"


def _fit(name: str, rows: list[Any]) -> None:
    problems, (start, *_), models, measured = map(list, zip(*rows, strict=True))
    times, numbers = np.array(measured), {problem: n for n, problem in enumerate(set(problems))}
    ids, least = np.array([numbers[problem] for problem in problems]), np.full(len(numbers), np.inf)
    np.minimum.at(least, ids, times)
    weights = (least[ids] / times) ** 2  # a hopeless candidate need only stay hopeless

    def estimates(logs: np.ndarray) -> np.ndarray:
        costs = type(start)(*np.exp(logs).tolist())
        return np.array([model(costs) for model in models])

    def errors(logs: np.ndarray) -> np.ndarray:
        """An error that all of a problem's candidates share changes no choice, so it counts less."""
        each = np.log(estimates(logs) / times)
        shared = (np.bincount(ids, weights * each) / np.bincount(ids, weights))[ids]
        return np.r_[weights * (each - 0.75 * shared), 0.05 * (logs - np.log(start))]  # few data, small moves

    best = least_squares(errors, np.log(start), loss="soft_l1", f_scale=0.03, max_nfev=30).x
    before, after = (_regret(problems, estimates(logs), times) for logs in (np.log(start), best))
    print(f"# {name}: the choice takes {before} times the best one's time now, and {after} with")
    print(f"{name!r}: {type(start)(*(float(f'{value:.3g}') for value in np.exp(best)))},")


def fit(path: Path) -> None:
    by_name = defaultdict(list)
    for job, shape, time in json.loads(path.read_text()):
        name, costs, model = job_of(*job).model(shape)
        by_name[name].append(((job[0], *shape), costs, model, time))
    for name, rows in by_name.items():
        _fit(name, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--processes", type=int, default=15, help="that compile side by side")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="to measure")
    options = parser.parse_args()
    measure(options.path, options.kinds, options.processes) if options.step == "measure" else fit(
        options.path
    )
