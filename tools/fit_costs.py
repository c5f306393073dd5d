"""Fit the cost models of the dense product to a GPU.

    python -m tools.fit_costs measure times.json    time every tile on drawn shapes; needs PyTorch and sm_90
    python -m tools.fit_costs fit times.json        print the constants for _gemm/config.py and config_sm90.py

The fit is by least squares on the logarithm of the time. It also prints what matters in the end: how much
slower the model's choice is than the best one, before and after.
"""

import argparse
import json
import multiprocessing
import random
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import numba_kernels as nk
from benchmarks.draws import WIDTHS, between
from numba_kernels._gemm import config, config_sm90
from numba_kernels._runtime import ARCHITECTURES, Product
from numba_kernels._runtime.prepared import programs

_SMS = 132
_KINDS = ("wgmma", "float16", "float32", "float64", "complex64", "complex128")  # the rest go by their type
Shape = tuple[int, int, int, bool]  # m, n, k, and whether B is stored by columns


class Job(NamedTuple):
    """One tile, with k whole or split."""

    kind: str
    tile: int
    splits: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float16" if self.kind == "wgmma" else self.kind)

    @property
    def arch(self) -> str:
        return "sm_80" if self.kind == "float16" else "sm_90"

    def among(self, choices: list[Any], tile_of: Callable[[Any], Any]) -> Any:
        tile = list(dict.fromkeys(map(tile_of, choices)))[self.tile]
        return [choice for choice in choices if tile_of(choice) == tile][-self.splits]

    def on_hopper(self, *args: Any) -> Any:
        return self.among(config_sm90.choices_for(*args), lambda choice: choice[:3])

    def elsewhere(self, *args: Any) -> Any:
        return self.among(config.choices_for(*args), lambda choice: choice[0])

    def model(self, shape: Shape) -> tuple[str, Any, Callable[[Any], float]]:
        """The name of the constants, the constants, and the estimate as a function of them."""
        (m, n, k, by_columns), dtype, arch = shape, self.dtype, ARCHITECTURES[self.arch]
        if self.kind == "wgmma":
            problem = config_sm90.Problem(1, m, n, 2 * k, 2, k % 64 + (0 if by_columns else n % 64))
            choice = self.on_hopper(dtype, problem, True, False, _SMS)
            return (
                "wgmma",
                config_sm90.COSTS,
                lambda costs: config_sm90.nanoseconds(costs, choice, problem, _SMS),
            )
        route = config.route_of(Product(dtype, dtype, dtype, 1, 0, False), dtype, dtype, False, 0, arch)
        like = config.Layouts(True, by_columns, False, False)
        tiling, splits = self.elsewhere(route, like, (1, 1, m, n), k, True, arch, _SMS)
        name = config.kind_of(tiling)
        return (
            name,
            config.COSTS[name],
            lambda costs: config.nanoseconds(costs, tiling, splits, (1, m, n, k), _SMS),
        )


def _jobs() -> list[Job]:
    jobs = []
    for kind in _KINDS:
        for tile in range(100):
            try:
                Job(kind, tile, False).model((512, 512, 512, False))
            except IndexError:
                break
            jobs += [Job(kind, tile, False), Job(kind, tile, True)]
    return jobs


def _shapes(kind: str) -> list[Shape]:
    rng, shapes = random.Random(kind), list[Shape]()
    if kind != "wgmma":
        step = 8 if kind == "float16" else 2  # the wide types get odd lengths, as they mostly do
        for _ in range(30):
            m, n, k = (between(rng, 128, 4096, step) + (step == 2) for _ in range(3))
            shapes.append((m, n, k, rng.random() < 0.5))
        return shapes
    for _ in range(50):
        m, n, k = (between(rng, 128, 8192, 8) for _ in range(3))
        shapes.append((m, n, k, rng.random() < 0.5))
        shapes.append((between(rng, 1, 8192), rng.choice(WIDTHS[:-2]), rng.choice(WIDTHS[:-2]), True))
    return [*shapes, *((n, n, n, False) for n in (1024, 2048, 4096, 8192)), (256, 256, 65536, False)]


def _measure(jobs: list[Job], ready: Any, turn: Any) -> list[Any]:
    """Compile beside the other processes, and then time alone."""
    import torch

    from benchmarks.timing import on_gpu

    noise, prepared, rows = torch.randn(2**28, device="cuda", dtype=torch.float16), {}, []

    def calls(job: Job) -> Any:
        config_sm90.choose, config.tiling_of = job.on_hopper, job.elsewhere  # type: ignore[assignment]
        numbers = noise.view(getattr(torch, job.dtype.name))  # whose exponents are as tame in every type
        for m, n, k, by_columns in _shapes(job.kind):
            a, b = numbers[: m * k].view(m, k), numbers[-(k * n + 63) // 64 * 64 :][: k * n]
            yield (m, n, k, by_columns), partial(nk.matmul, a, b.view(n, k).T if by_columns else b.view(k, n))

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
                rows += [
                    (job, shape, 1e9 * min(on_gpu(call, 200_000) for _ in range(3)))
                    for shape, call in calls(job)
                ]
    return rows


def measure(path: Path, processes: int) -> None:
    jobs, context = _jobs(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        work = partial(_measure, ready=manager.Barrier(processes), turn=manager.Lock())
        shares = pool.map(work, [jobs[n::processes] for n in range(processes)])
        path.write_text(json.dumps([row for share in shares for row in share]))


def _regret(problems: list[Any], estimates: np.ndarray, times: np.ndarray) -> str:
    by_problem = defaultdict(list)
    for problem, estimate, time in zip(problems, estimates, times, strict=True):
        by_problem[problem].append((estimate, time))
    ratios = [min(pairs)[1] / min(time for _, time in pairs) for pairs in by_problem.values()]
    return f"{np.exp(np.log(ratios).mean()):.3f} (at worst {max(ratios):.2f})"


def _fit(name: str, rows: list[Any]) -> None:
    problems, (start, *_), models, measured = map(list, zip(*rows, strict=True))
    times = np.array(measured)

    def estimates(logs: np.ndarray) -> np.ndarray:
        costs = type(start)(*np.exp(logs).tolist())
        return np.array([model(costs) for model in models])

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.r_[np.log(estimates(logs) / times), 0.05 * (logs - np.log(start))]  # few data, small moves

    best = least_squares(errors, np.log(start), loss="soft_l1", f_scale=0.05, max_nfev=30).x
    before, after = (_regret(problems, estimates(logs), times) for logs in (np.log(start), best))
    print(f"# {name}: the choice takes {before} times the best one's time now, and {after} with")
    print(f"{name!r}: {type(start)(*(float(f'{value:.3g}') for value in np.exp(best)))},")


def fit(path: Path) -> None:
    by_name = defaultdict(list)
    for job, shape, time in json.loads(path.read_text()):
        name, costs, model = Job(*job).model(shape)
        if np.isfinite(model(costs)):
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
    options = parser.parse_args()
    measure(options.path, options.processes) if options.step == "measure" else fit(options.path)
