"""Products of CSR matrices beside cuSPARSE."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import numba_kernels as nk

from . import csr_inputs, cusparse
from .device_graphs import Matrix, rmat_symmetric
from .timing import Case, Suite, require

Build = Callable[[], Matrix]
_MIN_PLUS = nk.Semiring(lambda x, y: min(x, y), lambda x, y: x + y, math.inf, reorder=True)


@lru_cache(maxsize=1)
def held(build: Build) -> tuple[Matrix, Any]:
    """Neighbouring rows share their graph."""
    return (matrix := build()), nk.Csr(matrix.to_torch())


def uploaded(build: Callable[[], Any]) -> Matrix:
    matrix = build()
    arrays = (torch.tensor(array, device="cuda") for array in (matrix.indptr, matrix.indices, matrix.data))
    return Matrix(next(arrays), next(arrays), next(arrays), matrix.shape)


def _whole_numbers(*shape: int) -> Any:
    """So that every sum is exact in any order."""
    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.float32)


def _rows_of(matrix: Matrix) -> Any:
    return torch.repeat_interleave(matrix.starts.diff())


def _is(expected: Any) -> Callable[[Any], None]:
    return lambda result: require(torch.equal(result, expected))


def times_dense(build: Build, cols: int) -> Case:
    (matrix, a), peers = held(build), {}
    b = _whole_numbers(matrix.shape[1], *[cols] * (cols > 1))
    for number in (1, 2) if cols == 1 else cusparse.CSR_ALGORITHMS:
        arrays = list(matrix[:3])
        peer = cusparse.csr_vector(arrays, b, number) if cols == 1 else cusparse.csr(arrays, b, number, True)
        peers[f"cuSPARSE {number}"] = peer
    check, floors = _is(matrix.to_torch() @ b), (1.2, 0.8)
    return Case(partial(nk.spmm, a, b), peers, check, group="spmm", floors=floors, drops_slow_peers=True)


def in_python(build: Build, cols: int) -> Case:
    matrix, a = held(build)
    b, rows = _whole_numbers(matrix.shape[1], cols), _rows_of(matrix).long()
    last = b.new_full((matrix.shape[0],), math.inf).scatter_reduce(
        0, rows, matrix.values + b[:, -1][matrix.columns], "amin"
    )
    return Case(
        partial(nk.spmm, a, b, semiring=_MIN_PLUS),
        {"our plus_times": partial(nk.spmm, a, b)},
        lambda result: require(torch.equal(result[:, -1], last)),
        check_peer=_is(matrix.to_torch() @ b),
        group="min_plus in Python",
        floors=(0.9,),
    )


def sampled(build: Build, width: int) -> Case:
    matrix, a = held(build)
    x, y = (_whole_numbers(length, width) for length in matrix.shape)
    peer, sample = cusparse.sampled(list(matrix[:3]), x, y), torch.randint(a.nnz, (20_000,), device="cuda")
    expected, everywhere = (x[_rows_of(matrix)[sample]] * y[matrix.columns[sample]]).sum(1), peer().clone()

    def check(result: Any) -> None:
        values = torch.as_tensor(result.data, device="cuda") if isinstance(result, nk.Csr) else result
        require(torch.equal(values[sample], expected) and torch.equal(values, everywhere))

    return Case(partial(nk.sddmm, a, x, y), {"cuSPARSE": peer}, check, group="sddmm", floors=(1.5, 1.0))


def in_cupy(matrix: Matrix) -> Any:
    import cupy
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(tuple(map(cupy.asarray, matrix[2::-1])), matrix.shape)


def squared(build: Build) -> Case:
    """SciPy checks some of our rows whole, and a peer must have as many entries, with the same sum."""
    matrix, a = held(build)
    on_host, sample = matrix.to_scipy(), np.random.default_rng(0).integers(matrix.shape[0], size=100)
    expected, ours = (on_host[sample] @ on_host).sorted_indices(), partial(nk.spgemm, a, a)
    ones, peers, entries = np.ones(matrix.shape[0]), dict[str, Callable[[], Any]](), ours().nnz
    whole_sum = (on_host @ (on_host @ ones)).sum()
    forms = {"PyTorch": matrix.to_torch()} | ({"CuPy": in_cupy(matrix)} if find_spec("cupy") else {})
    for name, theirs in forms.items():
        with suppress(RuntimeError, MemoryError):  # cuSPARSE runs out of resources
            theirs @ theirs
            peers[f"cuSPARSE in {name}"] = partial(operator.matmul, theirs, theirs)

    def check_peer(result: Any) -> None:
        values = result.values() if torch.is_tensor(result) else torch.as_tensor(result.data, device="cuda")
        require(len(values) == entries and values.sum(dtype=torch.float64).item() == whole_sum)

    def check(result: Any) -> None:
        check_peer(result)
        starts, *parts = (
            torch.as_tensor(x, device="cuda") for x in (result.indptr, result.indices, result.data)
        )
        for part, wanted in zip(parts, (expected.indices, expected.data), strict=True):
            found = torch.cat([part[starts[row] : starts[row + 1]] for row in sample.tolist()])
            require(np.array_equal(found.cpu().numpy(), wanted))

    note = f"{entries:,} entries{'' if peers else '; cuSPARSE fails'}"
    return Case(ours, peers, check, note=note, check_peer=check_peer, group="spgemm", floors=(1.2, 0.9))


def _graphs(data: Path | None, scales: tuple[int, ...]) -> Iterator[tuple[str, Build]]:
    for scale in scales:
        yield f"R-MAT {scale}", partial(rmat_symmetric, scale)
    for name, build in csr_inputs.mesh_and_files(128, data):
        yield name, partial(uploaded, build)


def csr(data: Path | None) -> Suite:
    for name, build in _graphs(data, (18, 20, 22)):
        for cols in (1, 4, 16, 64, 256):
            yield f"spmm {name}, {cols} columns", partial(times_dense, build, cols)
        for cols in (1, 64):
            yield f"min_plus {name}, {cols} columns", partial(in_python, build, cols)
        for width in (16, 32, 128):
            yield f"sddmm {name}, width {width}", partial(sampled, build, width)
    yield (
        "spgemm 9-point mesh 1024^2",
        partial(squared, partial(uploaded, partial(csr_inputs.grid, 1024, 2, True))),
    )
    for name, build in _graphs(data, (12, 14, 16)):
        yield f"spgemm {name}", partial(squared, build)
