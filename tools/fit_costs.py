"""Fit the cost models of the dense product to a GPU.

    python -m tools.fit_costs measure times.json    time every tile on drawn shapes; needs PyTorch and sm_90
    python -m tools.fit_costs fit times.json        print the constants for _gemm/config.py and costs_sm90.py

The fit is by least squares on the logarithm of the time. It also prints what matters in the end: how much
slower the model's choice is than the best one, before and after.
"""

import argparse
import json
import math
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
from benchmarks import draws
from benchmarks.draws import between
from numba_kernels._gemm import config, costs_sm90
from numba_kernels._runtime import ARCHITECTURES, Product
from numba_kernels._runtime.prepared import programs

_SMS = 132
# The most candidates of each kind. All but the first go by their type.
_KINDS = {"wgmma": 22, "float16": 6, "float32": 8, "float64": 8, "complex64": 8, "complex128": 6}
_FAMILIES = "layer", "weight gradient", "any 16-bit"
Shape = tuple[int, int, int, str]  # m, n, k, and a "T" for each factor that is stored by columns


class Job(NamedTuple):
    """One of the candidates, by its place in their list."""

    kind: str
    place: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float16" if self.kind == "wgmma" else self.kind)

    @property
    def arch(self) -> str:
        return "sm_80" if self.kind == "float16" else "sm_90"

    def on_hopper(self, *args: Any) -> Any:
        choices = [choice for group in costs_sm90.choices_for(*args) for choice in group]
        return choices[min(self.place, len(choices) - 1)]

    def elsewhere(self, *args: Any) -> Any:
        choices = config.choices_for(*args)
        return choices[min(self.place, len(choices) - 1)]

    def model(self, shape: Shape) -> tuple[str, Any, Callable[[Any], float]]:
        """The name of the constants, the constants, and the estimate as a function of them."""
        (m, n, k, order), dtype, arch = shape, self.dtype, ARCHITECTURES[self.arch]
        k_major = order[0] == "N", order[1] == "T"
        if self.kind == "wgmma":
            lines = [k if along else length for length, along in zip((m, n), k_major, strict=True)]
            misalignments = [bool(length % 64) + bool(length % 16) for length in lines]
            a, b = (costs_sm90.Side(*side) for side in zip((m, n), k_major, misalignments, strict=True))
            problem = costs_sm90.Problem(1, a, b, 2 * k, 2, may_turn=True)
            choice = self.on_hopper(problem, _SMS)
            return (
                "wgmma",
                costs_sm90.COSTS,
                lambda costs: costs_sm90.nanoseconds(costs, choice, problem, _SMS),
            )
        route = config.route_of(Product(dtype, dtype, dtype, 1, 0, False), dtype, dtype, False, 0, arch)
        like = config.Layouts(*k_major, False, False)
        tiling, splits = self.elsewhere(route, like, (1, 1, m, n), k, True, arch, _SMS)
        name = config.kind_of(tiling)
        return (
            name,
            config.COSTS[name],
            lambda costs: config.nanoseconds(costs, tiling, splits, (1, m, n, k), _SMS),
        )


def _shapes(kind: str) -> list[Shape]:
    rng, shapes = random.Random(kind), list[Shape]()
    if kind != "wgmma":
        step = 8 if kind == "float16" else 2  # the wide types get odd lengths, as they mostly do
        for _ in range(30):
            m, n, k = (between(rng, 128, 4096, step) + (step == 2) for _ in range(3))
            shapes.append((m, n, k, rng.choice(["NN", "NT"])))
        return shapes
    for seed in range(1, 6):
        for draw in draws.matmul(seed, 8):
            m, (k, n) = math.prod(draw.a[:-1]), (*draw.b, 1)[:2]
            if draw.family in _FAMILIES and m * n * k < 4e11 and max(m, n) * k < 2**28:
                shapes.append((m, n, k, draw.order))
    return [*shapes, *((n, n, n, "NN") for n in (1024, 2048, 4096)), (256, 256, 65536, "NN")]


def _measure(jobs: list[Job], ready: Any, turn: Any) -> list[Any]:
    """Compile beside the other processes, and then time alone."""
    import torch

    from benchmarks.timing import on_gpu

    noise, prepared, rows = torch.randn(2**28, device="cuda", dtype=torch.float16), {}, []

    def calls(job: Job) -> Any:
        costs_sm90.choose, config.tiling_of = job.on_hopper, job.elsewhere  # type: ignore[assignment]
        numbers = noise.view(getattr(torch, job.dtype.name))  # whose exponents are as tame in every type
        for m, n, k, order in _shapes(job.kind):
            a, b = numbers[: m * k], numbers[-(k * n + 63) // 64 * 64 :][: k * n]
            a = a.view(k, m).T if order[0] == "T" else a.view(m, k)
            yield (m, n, k, order), partial(nk.matmul, a, b.view(n, k).T if order[1] == "T" else b.view(k, n))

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
    jobs = [Job(kind, place) for kind, count in _KINDS.items() for place in range(count)]
    context = multiprocessing.get_context("spawn")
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
