"""`nk.masked_spgemm` beside spla's scalar merge, on L @ L.T at L."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numba import cuda

import numba_kernels as nk

from . import graphs
from .timing import Case, Suite


@cuda.jit
def scalar_merge(indptr: Any, indices: Any, values: Any, out: Any) -> None:
    """The fixed baseline. Do not tune it."""
    for row in range(cuda.blockIdx.x, indptr.size - 1, cuda.gridDim.x):
        for entry in range(indptr[row] + cuda.threadIdx.x, indptr[row + 1], cuda.blockDim.x):
            a, a_end = indptr[row], indptr[row + 1]
            b, b_end = indptr[indices[entry]], indptr[indices[entry] + 1]
            total = np.float32(0)
            while a < a_end and b < b_end:
                if indices[a] == indices[b]:
                    total += values[a] * values[b]
                    a += 1
                    b += 1
                elif indices[a] < indices[b]:
                    a += 1
                else:
                    b += 1
            out[entry] = total


def _case(make: Callable[[], sp.csr_array]) -> Case:
    low = make()
    low.data[:] = np.random.default_rng(0).integers(1, 4, low.nnz)  # small integers: every sum is exact
    ours = nk.Csr.from_scipy(low).to_device()
    arrays = [cuda.to_device(array) for array in (low.indptr, low.indices, low.data, low.data)]

    def baseline() -> Any:
        scalar_merge[min(low.shape[0], 65536), 32](*arrays)
        return arrays[3]

    # SciPy checks a sample of entries; beyond it, the two kernels must agree everywhere.
    sample = np.random.default_rng(1).integers(low.nnz, size=20_000)
    rows = np.searchsorted(low.indptr, sample, side="right") - 1
    expected, everywhere = low[rows].multiply(low[low.indices[sample]]).sum(axis=1), baseline().copy_to_host()

    def check(result: Any) -> None:
        values = result.to_scipy().data if isinstance(result, nk.Csr) else result.copy_to_host()
        if not (np.array_equal(values[sample], expected) and np.array_equal(values, everywhere)):
            raise AssertionError("wrong result")

    product = partial(nk.masked_spgemm, ours, ours, ours, transpose_b=True)
    return Case(product, {"scalar merge": baseline}, check, note=f"{low.nnz:,} entries")


def masked(data: Path | None) -> Suite:
    inputs: list[Any] = [(f"R-MAT {scale}", partial(graphs.rmat, scale)) for scale in (18, 20)]
    for name, make in [*inputs, ("mesh 2048x2048", partial(graphs.mesh, 2048)), *graphs.files(data)]:
        yield name, partial(_case, make)
