"""The Hopper kernels of `spmm` at their edges: many tiles, many steps, and NaN beside skipped zeros."""

import numpy as np
import pytest
from support import (
    by_route,
    kernels_of,
    multiprocessors,
    needs_hopper,
)

import numba_kernels as nk
from numba_kernels._spmm import config_sm90, routes
from numba_kernels.testing import assert_product, random_array, random_blocked


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize(("size", "width", "order"), [(16, 160, "C"), (32, 224, "F")])
def test_spreading_keeps_a_nan_to_the_rows_that_meet_it(kernel_backend, monkeypatch, size, width, order):
    """With several tiles to a block, and more steps than stages."""
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.spread_width", lambda *args: width)
    rng = np.random.default_rng(0)
    kept = np.kron(rng.random((160 // size, 416 // size)) < 0.4, np.ones((size, size), bool))
    dense, b = (
        kept * rng.choice([-1, 1], kept.shape),
        rng.integers(-2, 3, (416, width + 8)).astype("f2", order),
    )
    with nk.using("cpu"):
        a = nk.BlockedEll.from_dense(dense.astype(np.float16), size)
    expected, b[70, 5] = dense @ b, np.nan
    expected[kept[:, 70], 5] = np.nan
    with nk.using(arch="sm_90"), multiprocessors(2), by_route("spread"):
        np.testing.assert_array_equal(a @ b, expected)


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize(
    ("route", "size", "across", "share"), [("spread", 16, 68, 0.15), ("wgmma", 32, 90, 0.4)]
)
def test_more_steps_than_a_warp_holds_at_once(kernel_backend, monkeypatch, route, size, across, share):
    monkeypatch.setattr(routes, "splits_of", lambda *args: 1)
    rng = np.random.default_rng(0)
    kept = np.kron(rng.random((160 // size, across)) < share, np.ones((size, size), np.float16))
    dense, b = (rng.choice(np.float16([-1, 1]), shape) for shape in (kept.shape, (across * size, 24)))
    with nk.using("cpu"):
        a = nk.BlockedEll.from_dense(kept * dense, size)
    with nk.using(arch="sm_90"), multiprocessors(2), by_route(route):
        np.testing.assert_array_equal(a @ b, (kept * dense) @ b)


@needs_hopper
@pytest.mark.parametrize(
    ("size", "steps", "order"),
    [(16, 11, "C"), pytest.param(32, 29, "F", marks=pytest.mark.slow), (16, 2, "C")],
)
def test_spreading_in_splits(kernel_backend, monkeypatch, size, steps, order):
    """They start within a word of `needed`, or have no step. Only the last one meets the NaN."""
    monkeypatch.setattr(routes, "splits_of", lambda *args: 3)
    rng, shape = np.random.default_rng(0), (96, 64 * steps)
    kept = np.kron(rng.random((shape[0] // size, shape[1] // size)) < 0.3, np.ones((size, size), bool))
    kept[:, -size:] = np.arange(96)[:, None] // size == 1
    dense, b, old = (rng.choice(np.float16([-1, 1]), each) for each in (shape, (shape[1], 24), (96, 24)))
    with nk.using("cpu"):
        a, out = nk.BlockedEll.from_dense(kept * dense, size), old.copy(order)
    expected, b[-1, 5] = (kept * dense) @ b - old, np.nan
    expected[kept[:, -1], 5] = np.nan
    with nk.using(arch="sm_90"), nk.trace() as trace, multiprocessors(2), by_route("spread"):
        nk.spmm(a, b, beta=-1, out=out)
    assert kernels_of(trace)[-3:] == ["spmm_spread", "sum_parts", "mend_columns"]
    np.testing.assert_array_equal(out, expected)


@needs_hopper
@pytest.mark.parametrize("block_row", [1, 5])
def test_a_nan_that_only_one_warpgroup_multiplies(kernel_backend, block_row):
    columns = (np.arange(8) == block_row).astype(int)[:, None]
    a, b = (
        nk.BlockedEll(np.ones((128, 16), np.float16), columns, (128, 32), 16),
        np.ones((32, 24), np.float16),
    )
    b[20, 3], expected = np.nan, np.full((128, 24), 16.0)
    expected[16 * block_row : 16 * block_row + 16, 3] = np.nan
    with nk.using(arch="sm_90"), by_route("spread"):
        np.testing.assert_array_equal(a @ b, expected)


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize("splits", [1, 3])
def test_spreading_past_the_bits_that_a_warp_holds(kernel_backend, monkeypatch, splits):
    monkeypatch.setattr(routes, "splits_of", lambda *args: splits)
    columns = np.r_[1:1024:8, 1026]
    a = nk.BlockedEll(np.ones((16, 16 * len(columns)), np.float16), [columns], (16, 16 * 1028), 16)
    b = np.zeros((a.shape[1], 24), np.float16)
    b[::16], b[-32] = 1, 100
    with nk.using(arch="sm_90"), by_route("spread"):
        assert (a @ b == 128 + 100).all()


def test_spreading_multiplies_only_the_slices_that_hold_a_block():
    counts = []
    for columns in [[0], [0], [0], [0]], [[0], [1], [2], [2]]:
        a = nk.BlockedEll(np.ones((64, 16), np.float16), columns, (64, 64), 16)
        with nk.using("sim", "sm_90"), by_route("spread"), nk.trace() as trace:
            assert (a @ np.ones((64, 24), np.float16) == 16).all()
        counts.append(trace.launches[0].instructions["wgmma.mma_async"])
    assert counts == [4, 12]  # a warpgroup has four warps


def test_a_split_with_no_step_releases_no_stage(monkeypatch):
    a, arrivals = nk.BlockedEll(np.ones((16, 64), np.float16), [range(4)], (16, 64), 16), []
    for splits in 1, 2:
        monkeypatch.setattr(routes, "splits_of", lambda *args, splits=splits: splits)
        with nk.using("sim", "sm_90"), multiprocessors(2), by_route("spread"), nk.trace() as trace:
            assert (a @ np.ones((64, 24), np.float16) == 64).all()
        arrivals.append(trace.launches[0].instructions["mbarrier.arrive"])
    assert arrivals[0] == arrivals[1] > 0


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize(
    ("route", "size", "order"),
    [("wgmma", 16, "C"), ("wgmma", 64, "F"), ("wgmma", 128, "C"), ("stream", 8, "C")],
)
def test_a_hopper_block_forms_several_wide_tiles(kernel_backend, monkeypatch, route, size, order):
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.tile_width", lambda *args: 256)
    rng = np.random.default_rng(0)
    a, by_slot = random_blocked(rng, (384, 256), size, 2, np.float16)
    b, out = random_array(rng, (256, 320), np.float16), np.full((384, 320), np.nan, np.float16, order)
    with nk.using(arch="sm_90"), nk.trace() as trace, multiprocessors(2), by_route(route):
        nk.spmm(a, b, out=out)
    assert [(one.kernel, one.grid[0]) for one in trace.launches] == [(f"spmm_{route}", 2)]
    assert_product(out, by_slot.reshape(384, -1), np.tile(b, (2, 1)))


@needs_hopper
def test_a_large_a_goes_across_all_strips_at_once(kernel_backend, monkeypatch):
    monkeypatch.setattr("numba_kernels._spmm.config_sm90._CACHED_BYTES", 20_000)
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.tile_width", lambda *args: 128)
    rng = np.random.default_rng(0)
    a, by_slot = random_blocked(rng, (384, 64), 32, 2, np.float16)
    b = random_array(rng, (64, 136), np.float16)
    assert config_sm90.groups_first(a._pattern.facts, 136, 3) == 3
    with nk.using(arch="sm_90"), by_route("wgmma"):
        assert_product(a @ b, by_slot.reshape(384, -1), np.tile(b, (2, 1)))


@needs_hopper
@pytest.mark.parametrize(("size", "order"), [(32, "C"), (48, "F")])  # in two panels, and in three
def test_a_tile_leaves_whole_however_few_steps_follow_it(kernel_backend, size, order):
    rng, members = np.random.default_rng(0), 128 // size
    columns = np.full((5, members, 3), -1)
    columns[:, 0] = np.where(np.arange(3) < np.c_[[2, 3, 0, 1, 0]], np.arange(3), -1)
    values = random_array(rng, (5 * members * size, 3 * size), np.float16)
    a = nk.BlockedEll(values, columns.reshape(-1, 3), values.shape, size)
    b, old = (random_array(rng, (length, 24), np.float16) for length in values.shape[::-1])
    out = old.copy(order)
    with nk.using(arch="sm_90"), nk.trace() as trace, multiprocessors(1), by_route("wgmma"):
        nk.spmm(a, b, beta=2, out=out)
    assert [one.grid[0] for one in trace.launches if one.kernel == "spmm_wgmma"] == [1]
    assert_product(out, values * np.kron(a.columns >= 0, np.ones((size, size), bool)), b, 1, 2, old)
