"""Which kernel of `spmm` takes a product, and when it is split."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import (
    kernels_of,
    multiprocessors,
)

import numba_kernels as nk
from numba_kernels._runtime import Call
from numba_kernels._spmm import launch, routes
from numba_kernels.testing import random_array


@pytest.mark.parametrize(
    ("size", "dtype", "cols", "arch", "kernel"),
    [
        (3, "float64", 128, "sm_80", "spmm_subwarps"),
        (32, "float16", 8, "sm_80", "spmm_subwarps"),
        (8, "float16", 64, "sm_80", "spmm_mma"),
        (9, "complex64", 3, "sm_80", "spmm_general"),
    ],
)
def test_the_plan_picks_the_kernel_that_suits(kernel_backend, size, dtype, cols, arch, kernel):
    a = nk.BlockedEll.from_scipy(sp.eye_array(2 * size), size).astype(dtype)
    b = random_array(np.random.default_rng(0), (2 * size, cols), dtype)
    with nk.using(arch=arch), nk.trace() as trace:
        np.testing.assert_array_equal(a @ b, b)
    assert kernels_of(trace) == [kernel]


@pytest.mark.parametrize(("sms", "along"), [(132, 64), (1, 2)])
def test_an_idle_gpu_fits_its_subwarps_to_the_longest_row(sms, along):
    columns = np.full((256, 100), -1)
    columns[:, :4], columns[7] = np.arange(4), np.arange(100)
    a = nk.BlockedEll(np.ones((256, 100)), columns, (256, 100), 1)
    with nk.using("sim", "sm_80"), nk.trace() as trace, multiprocessors(sms):
        np.testing.assert_array_equal(a @ np.ones(100), (columns >= 0).sum(axis=1))
    assert [launch.grid[0] for launch in trace.launches] == [along]  # a block has 256 threads


@pytest.mark.parametrize(("rows", "is_split"), [(1024, True), (65536, False)])
@pytest.mark.parametrize("size", [16, 128])
def test_only_a_thin_grid_is_split(monkeypatch, size, rows, is_split):
    columns = np.arange(2048 // size) + np.zeros((rows // size, 1), int)
    a = nk.BlockedEll(np.empty((rows, 2048), np.float16), 4 * columns, (rows, 8192), size)
    monkeypatch.setattr(Call, "launch", lambda call, kernel, *args, **named: taken.append(kernel.__name__))
    taken = []
    with nk.using("sim", "sm_90"), multiprocessors(132):
        a @ np.empty((8192, 32), np.float16)
    assert ("sum_parts" in taken) == is_split


@pytest.mark.parametrize(
    ("size", "share", "cols", "route"),
    [
        (4, 0.3, 4096, "dense"),
        (4, 0.002, 4096, "subwarps"),
        (8, 0.1, 4096, "stream"),
        (8, 0.01, 4096, "mma"),
        (16, 0.1, 4096, "stream"),
        (16, 0.4, 4096, "spread"),
        (16, 0.5, 152, "spread"),
        (32, 0.1, 16, "mma"),
        (32, 0.1, 128, "mma"),
        (32, 0.01, 4096, "wgmma"),
        (128, 0.5, 4096, "wgmma"),
    ],
)
def test_routes_of_large_products(monkeypatch, size, share, cols, route):
    blocks, taken = 8192 // size, []
    slots = round(blocks * share)
    columns = np.random.default_rng(0).random((blocks, blocks)).argsort()[:, :slots]
    a = nk.BlockedEll(np.empty((8192, slots * size), np.float16), columns, (8192, 8192), size)
    monkeypatch.setattr(
        launch,
        "spmm",
        lambda call, options, operands: taken.append(routes.route_of(options, operands.b, call.arch, 132)),
    )
    with nk.using("sim", "sm_90"):
        a @ np.empty((8192, cols), np.float16)
    assert taken == [route]
