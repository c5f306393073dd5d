"""What `fit_costs` times: each of a cost model's candidates, forced on drawn problems."""

import math
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import numba_kernels as nk
from benchmarks import draws
from benchmarks.draws import between
from numba_kernels._gemm import config, costs_sm80, costs_sm90
from numba_kernels._runtime import ARCHITECTURES, Product
from numba_kernels._spmm import config as spmm_config
from numba_kernels._spmm import config_sm90, costs, routes

_SMS = 132
_SEEDS = range(1001, 1017)  # of the Blocked-ELL draws
_SPLITS = 5  # the most candidates for one tile of `gemm_mma` or `gemm_fma`
# The most candidates of each kind of dense product. All but the first go by their type.
_DENSE = {"wgmma": 32, "float16": 15, "float32": 30, "float64": 20, "complex64": 10, "complex128": 15}
_FAMILIES = "layer", "weight gradient", "any 16-bit"
_LARGE = (4096, 4096, 4096), (8192, 8192, 4096), (8192, 14336, 2048), (5000, 6000, 3000), (256, 256, 65536)
KINDS = (*_DENSE, "blocked")

Model = tuple[str, Any, Callable[[Any], float]]  # the constants' name and values, and the estimate from them
Calls = Iterator[tuple[tuple[Any, ...], Callable[[], Any]]]


def _matrix(numbers: Any, rows: int, cols: int, order: str = "N", last: bool = False) -> Any:
    part = numbers[len(numbers) - (rows * cols + 63) // 64 * 64 if last else 0 :][: rows * cols]
    return part.view(cols, rows).T if order == "T" else part.view(rows, cols)


class DenseJob(NamedTuple):
    """One candidate, by its place in their list. A shape is m, n, k and a "T" for a column-major factor."""

    kind: str
    place: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float16" if self.kind == "wgmma" else self.kind)

    @property
    def arch(self) -> str:
        return "sm_80" if self.kind == "float16" else "sm_90"

    def _on_hopper(self, *args: Any) -> Any:
        choices = [choice for group in costs_sm90.choices_for(*args) for choice in group]
        return choices[min(self.place, len(choices) - 1)]

    def _elsewhere(self, route: Any, like: Any, shape: Any, k: int, _: bool, arch: Any, sms: int) -> Any:
        tiling = costs_sm80.tilings_for(route, like, arch)[self.place // _SPLITS]
        splits = costs_sm80.splits_of(tiling, shape, k, sms)
        return tiling, splits[min(self.place % _SPLITS, len(splits) - 1)]

    def patches(self) -> list[tuple[Any, str, Any]]:
        return [(costs_sm90, "choose", self._on_hopper), (costs_sm80, "tiling_of", self._elsewhere)]

    def _shapes(self) -> Iterator[tuple[Any, ...]]:
        if self.kind != "wgmma":
            # The wide types get odd lengths, as they mostly do.
            rng, step = random.Random(self.kind), 8 if self.kind == "float16" else 2
            for _ in range(40):
                yield *(between(rng, 128, 4096, step) + (step == 2) for _ in "mnk"), rng.choice(["NN", "NT"])
            for _ in range(4 * (step == 2)):
                rows, k, n = (
                    between(rng, 10**5, 2 * 10**5, 2) + 1,
                    *(between(rng, 40, 126, 2) + 1 for _ in "kn"),
                )
                yield from ((rows, n, k, "NN"), (n, k, rows, "TN"))
            return
        for draw in (draw for seed in range(1, 8) for draw in draws.matmul(seed, 8)):
            m, (k, n) = math.prod(draw.a[:-1]), (*draw.b, 1)[:2]
            if draw.family in _FAMILIES and m * n * k < 2e11 and max(m, n) * k < 2**28:
                yield m, n, k, draw.order
        yield from ((*sizes, "NN") for sizes in _LARGE)
        yield from (
            (m, n, 4096, order) for m in (16, 128, 200) for n in (4096, 14336) for order in ("NN", "NT")
        )
        rng = random.Random("small")  # of these, a microsecond is a tenth
        for _ in range(120):
            m, n, k = (between(rng, 128, 8192, 8) for _ in "mnk")
            if m * n * k < 4e9:
                yield m, n, k, rng.choice(["NN", "NT", "TN", "TT"])

    def calls(self, numbers: Any) -> Calls:
        for m, n, k, order in self._shapes():
            _, known, estimate = self.model((m, n, k, order))
            if math.isfinite(estimate(known)):
                a, b = _matrix(numbers, m, k, order[0]), _matrix(numbers, k, n, order[1], last=True)
                yield (m, n, k, order), partial(nk.matmul, a, b)

    def model(self, shape: tuple[Any, ...]) -> Model:
        (m, n, k, order), dtype, arch = shape, self.dtype, ARCHITECTURES[self.arch]
        k_major = order[0] == "N", order[1] == "T"
        if self.kind == "wgmma":
            lines = [k if along else length for length, along in zip((m, n), k_major, strict=True)]
            misalignments = [bool(length % 64) + bool(length % 16) for length in lines]
            a, b = (costs_sm90.Side(*side) for side in zip((m, n), k_major, misalignments, strict=True))
            problem = costs_sm90.Problem(1, a, b, 2 * k, 2, may_turn=True)
            rest = self._on_hopper(problem, _SMS), problem, _SMS
            return "wgmma", costs_sm90.COSTS, lambda known: costs_sm90.nanoseconds(known, *rest)
        route = config.route_of(Product(dtype, dtype, dtype, 1, 0, False), dtype, dtype, False, 0, arch)
        like = config.Layouts(*k_major, False, False)
        tiling, splits = self._elsewhere(route, like, (1, 1, m, n), k, True, arch, _SMS)
        name, args = costs_sm80.kind_of(tiling), (tiling, splits, (1, m, n, k), _SMS)
        return name, costs_sm80.COSTS[name], lambda known: costs_sm80.nanoseconds(known, *args)


@cache
def _pattern(size: int, rows: int, inner: int, share: float) -> nk.BlockedEll:
    places = np.random.default_rng(0).random((rows // size, inner // size)).argsort()
    columns = np.sort(places[:, : max(round(share * inner / size), 1)])
    unread = np.broadcast_to(np.float16(0), (rows, columns.shape[1] * size))
    return nk.BlockedEll(unread, columns, (rows, inner), size)


class BlockedJob(NamedTuple):
    """One kernel of `spmm` with one tile. A shape is one of `draws.blocked`."""

    kind: str
    size: int
    route: str
    rows: int
    width: int
    splits: int = 1
    repacks: bool = False

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float16")

    @property
    def arch(self) -> str:
        return "sm_90"

    def patches(self) -> list[tuple[Any, str, Any]]:
        answers = [
            (routes, "route_of", self.route),
            (routes, "splits_of", self.splits),
            (routes, "repacks", self.repacks),
            (spmm_config, "mma_tile", (self.rows, self.width)),
            (config_sm90, "tile_width", self.width),
            (config_sm90, "spread_width", self.width),
        ]
        return [(owner, name, lambda *_, answer=answer: answer) for owner, name, answer in answers]

    def _suits(self, draw: draws.Blocked) -> bool:
        if draw.size != self.size or draw.rows * draw.inner * draw.cols > 5e11:
            return False
        if (self.splits > 1 and draw.rows * draw.cols > 2**21) or (self.repacks and draw.cols % 16 == 0):
            return False
        if self.route == "mma":
            return self.width // 4 < draw.cols <= 16 * self.width
        return self.route != "spread" or _pattern(*draw[:4])._pattern.facts.slices > 0

    def calls(self, numbers: Any) -> Calls:
        for draw in filter(self._suits, (draw for seed in _SEEDS for draw in draws.blocked(seed, 4))):
            pattern = _pattern(*draw[:4])
            a = nk.BlockedEll._of(pattern._pattern, _matrix(numbers, *pattern.values.shape))
            yield draw, partial(nk.spmm, a, _matrix(numbers, draw.inner, draw.cols, last=True))

    def model(self, shape: tuple[Any, ...]) -> Model:
        facts, cols = _pattern(*shape[:4])._pattern.facts, shape[4]

        def estimate(known: costs.Costs) -> float:
            more = known.split_sector if cols % 16 else known.split_line if cols % 64 else 0
            common = known, facts, cols, self.splits, 0 if self.repacks else more, _SMS
            copying = costs.copying(known, 2 * facts.shape[1] * cols) * self.repacks
            if self.route == "mma":
                return copying + costs.gathering(*common, (self.rows, self.width, 2))
            if self.route == "stream":
                return copying + costs.streaming(*common)
            return copying + (costs.grouped if self.route == "wgmma" else costs.spreading)(
                *common, self.width
            )

        return "blocked", costs.COSTS, estimate


def jobs_of(kind: str) -> Iterator[Any]:
    if kind != "blocked":
        yield from (DenseJob(kind, place) for place in range(_DENSE[kind]))
        return
    for size in 16, 32, 64, 128:
        tiles = [("mma", *tile) for tile in spmm_config.narrow_tiles(size)]
        tiles += [("stream", 0, 0)] if size == 16 else [("wgmma", 0, 128), ("wgmma", 0, 256)]
        tiles += [("spread", 0, width) for width in (128, 160, 192, 224, 256) if size <= 32]
        for tile in tiles:
            yield from (BlockedJob(kind, size, *tile, *way) for way in ((1, False), (3, False), (1, True)))


def job_of(kind: str, *fields: Any) -> Any:
    return (BlockedJob if kind == "blocked" else DenseJob)(kind, *fields)
