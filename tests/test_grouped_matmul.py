"""Grouped products, and scaled ones."""

from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn as float8
from support import ARCHS, bfloat16, multiprocessors, needs_hopper

import numba_kernels as nk
from numba_kernels._gemm import config, costs_sm80, costs_sm90, grouped
from numba_kernels.testing import assert_guards_intact, laid_out

slow = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def whole(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def powers(rng, shape):
    """Scales that keep every sum exact."""
    return np.float32(rng.choice([-1, 0.25, 0.5, 2, 4], shape))


def spread(scale, shape):
    """A scale for each element of a factor, whose lengths are not 1."""
    scale = np.atleast_2d(1 if scale is None else scale)
    for axis in -2, -1:
        if scale.shape[axis] not in (1, shape[axis]):
            scale = scale.repeat(128, axis).take(range(shape[axis]), axis)
    return scale.astype(float)


def reference(a, b, offsets, bias=0, scale_a=None, scale_b=None, function=lambda x: x):
    a, b = a.astype(float) * spread(scale_a, a.shape), b.astype(float) * spread(scale_b, b.shape)
    bias = np.broadcast_to(bias, (len(offsets) - 1, b.shape[-1])).astype(float)
    if b.ndim == 2:
        return np.array(
            [function(a[:, i:j] @ b[i:j] + bias[g]) for g, (i, j) in enumerate(pairwise(offsets))]
        )
    out = np.zeros((len(a), b.shape[2]))
    for g, (i, j) in enumerate(pairwise(offsets)):
        out[i:j] = function(a[i:j] @ b[g] + bias[g])
    return out


ROUTES = [
    pytest.param("sm_90", bfloat16, marks=needs_hopper, id="wgmma"),
    pytest.param("sm_80", np.float16, id="mma"),
    pytest.param(ARCHS[0], np.float32, marks=slow, id="fma"),
    pytest.param("sm_80", np.int8, marks=slow, id="int8"),
    pytest.param("sm_90", float8, marks=[needs_hopper, slow], id="float8"),
]


@pytest.mark.parametrize(("arch", "dtype"), ROUTES)
@pytest.mark.parametrize("along_k", [False, True], ids=["rows", "k"])
def test_groups_of_any_size(backend, rng, arch, dtype, along_k):
    """What lies outside the offsets is NaN, where the type has one, and must not show."""
    offsets = np.int64([2, 5, 5, 74] if backend == "sim" else [2, 5, 5, 74, 75, 2500, 2500, 3001])
    tokens, groups, (k, n) = offsets[-1] + 3, len(offsets) - 1, (16, 24) if backend == "sim" else (208, 264)
    x, bias = whole(rng, (tokens, k), dtype), whole(rng, (groups, n), np.float32)
    b = whole(rng, (tokens, n) if along_k else (groups, k, n), dtype)
    expected = reference(x.T if along_k else x, b, offsets, bias, function=lambda x: x + 1)
    for factor in [x, b][: (1 + along_k) * (dtype != np.int8)]:
        factor[:2] = factor[-3:] = np.nan
    out = laid_out(np.full(expected.shape, 99, np.float32), "packed")
    with nk.using(arch=arch):
        nk.grouped_matmul(x.T if along_k else x, b, offsets, bias=bias, epilogue=lambda x: x + 1, out=out)
    np.testing.assert_array_equal(out, expected)
    assert_guards_intact(out)


@slow
@needs_hopper
@pytest.mark.parametrize("along_k", [False, True], ids=["rows", "k"])
def test_groups_in_a_cluster_with_idle_warpgroups(kernel_backend, monkeypatch, rng, along_k):
    monkeypatch.setattr(costs_sm90, "choose", lambda *args: costs_sm90.Choice(128, 64, 2, 1))
    offsets = np.int32([0, 9, 150])
    x, b = whole(rng, (150, 8), np.float16), whole(rng, (150, 72) if along_k else (2, 8, 72), np.float16)
    a = np.ascontiguousarray(x.T) if along_k else x  # a copy has to put k across the lines
    with nk.using(arch="sm_90"), multiprocessors(2):
        np.testing.assert_array_equal(nk.grouped_matmul(a, b, offsets), reference(a, b, offsets))


@needs_hopper
@pytest.mark.parametrize(("rows", "cluster"), [(64, 1), pytest.param(128, 2, marks=slow)])
def test_a_16_bit_result_is_formed_transposed(kernel_backend, monkeypatch, rng, rows, cluster):
    """Each group's tiles have a width of their own, and must not store into the next group."""
    monkeypatch.setattr(costs_sm90, "choose", lambda *args: costs_sm90.Choice(rows, 256, cluster, 1, True))
    offsets = np.int32([2, 5, 5, 275, 315] + [2900, 3001] * (kernel_backend == "cuda"))
    groups, n = len(offsets) - 1, rows + 8
    x, b = whole(rng, (offsets[-1] + 3, 72), np.float16), whole(rng, (groups, 72, n), np.float16)
    bias = whole(rng, (groups, n), np.float32)
    expected, x[:2], x[-3:] = reference(x, b, offsets, bias), np.nan, np.nan
    out = laid_out(np.full(expected.shape, 99, np.float16), "packed")
    with nk.using(arch="sm_90"), multiprocessors(2):
        np.testing.assert_array_equal(nk.grouped_matmul(x, b, offsets, bias=bias, out=out), expected)
    assert_guards_intact(out)


def test_more_groups_than_lanes_and_more_rows_than_a_band(kernel_backend, monkeypatch, rng):
    monkeypatch.setattr(costs_sm80, "_tiles", lambda *args: [(16, 16, 16, 1, 1, 3, True, 1)])
    monkeypatch.setattr(config.Grouping, "band", 2)
    offsets = np.cumsum([0, 1, *[0] * 31, 2, 50, 3])
    a, b = whole(rng, (56, 8), np.float16), whole(rng, (35, 8, 24), np.float16)
    with nk.using(arch="sm_80"):
        np.testing.assert_array_equal(nk.grouped_matmul(a, b, offsets), reference(a, b, offsets))


@pytest.mark.parametrize("offsets", [[0, 9, 4], [-1, 2, 8], [0, 4, 9], [0, 4, 2**32 + 8]])
@pytest.mark.parametrize("b_shape", [(2, 8, 8), (8, 8)])
def test_bad_offsets(kernel_backend, monkeypatch, offsets, b_shape):
    a, b = np.ones((8, 8), np.float16), np.ones(b_shape, np.float16)
    with nk.trace() as trace, pytest.raises(ValueError, match="offsets"):
        nk.grouped_matmul(a, b, offsets)
    assert not trace.launches
    monkeypatch.setattr(grouped, "check_offsets_on_host", lambda *args: None)  # as if they were on the GPU
    with nk.using(arch="sm_80"):
        assert np.isnan(nk.grouped_matmul(a, b, offsets)).all()


def test_sizes_of_zero(backend):
    ones = np.ones((4, 8), np.float16)
    assert nk.grouped_matmul(ones[:0], np.ones((2, 8, 3), np.float16), [0, 0, 0]).shape == (0, 3)
    assert not nk.grouped_matmul(ones, np.ones((2, 8, 8), np.float16), [1, 1, 1]).any()
    assert nk.grouped_matmul(ones[:, :0], ones[:0], [0, 0], bias=np.ones((1, 8))).tolist() == [ones.tolist()]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"offsets": [0, 4]}, ValueError, r"offsets has shape \(2,\); expected \(3,\)"),
        ({"offsets": [0.0, 2, 4]}, TypeError, "offsets is float64"),
        ({"a": np.ones((2, 4, 8))}, ValueError, "two axes in a"),
        ({"b": np.ones((2, 7, 3))}, ValueError, "expected b to have 8 rows"),
        ({"bias": np.ones((4, 3))}, ValueError, "bias has shape"),
        ({"out": np.ones((2, 4, 3))}, ValueError, r"expected \(4, 3\)"),
        ({"a": np.ones((4, 8)), "scale_a": 2.0}, TypeError, "a is float64; expected int8 or float8"),
        ({"b": np.ones((2, 8, 3)), "scale_a": 2.0}, TypeError, "b is float64"),
        ({"scale_a": np.ones((4, 1))}, TypeError, "scale_a is float64"),
        ({"scale_a": np.ones(4, np.float32)}, ValueError, r"scale_a has shape \(4,\)"),
        ({"scale_b": np.ones((3, 1, 3), np.float32)}, ValueError, "scale_b has shape"),
        ({"scale_a": 2.0, "out_dtype": np.int32}, TypeError, "out_dtype is int32"),
        (
            {
                "a": np.ones((4, 200), float8),
                "b": np.ones((200, 3), float8),
                "scale_b": np.ones((2, 1), np.float32),
            },
            ValueError,
            "the groups lie along k",
        ),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    given = {"a": np.ones((4, 8), float8), "b": np.ones((2, 8, 3), float8), "offsets": [0, 2, 4]}
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.grouped_matmul(**given | arguments)
    assert not trace.launches


@pytest.mark.parametrize(
    ("arch", "types", "kinds"),
    [
        pytest.param("sm_90", (float8, float8), ("rows", "cols"), marks=needs_hopper),
        pytest.param("sm_90", (float8, float8), ("blocks", "blocks"), marks=needs_hopper),
        pytest.param("sm_90", (np.int8, np.int8), ("blocks", "cols"), marks=[needs_hopper, slow]),
        pytest.param("sm_90", (bfloat16, float8), (None, "blocks"), marks=[needs_hopper, slow]),
        ("sm_89", (float8, float8), ("blocks", "blocks")),
        ("sm_80", (np.int8, np.int8), ("one", "cols")),
        pytest.param("sm_80", (np.int8, np.int8), ("rows", "blocks"), marks=slow),
        pytest.param(ARCHS[0], (float8, np.int8), ("blocks", "one"), marks=slow),
    ],
    ids=lambda value: (
        "-".join(map(str, value)) if isinstance(value, tuple) and isinstance(value[1], str) else None
    ),
)
def test_scales(backend, rng, arch, types, kinds):
    m, n, k = (10, 136 if kinds[1] == "blocks" else 8, 144) if backend == "sim" else (300, 392, 1040)
    k += 512 * (arch == "sm_90" and kinds[0] == "blocks")  # there scales are read four steps at a time
    a, b = whole(rng, (m, k), types[0]), whole(rng, (n, k), types[1]).T
    shapes = {"one": (), "rows": (m, 1), "cols": (1, n)}
    blocks = (m, -(-k // 128)), (-(-k // 128), -(-n // 128))
    scale_a, scale_b = (
        kind and powers(rng, shapes.get(kind, both)) for kind, both in zip(kinds, blocks, strict=True)
    )
    with nk.using(arch=arch):
        found = nk.matmul(a, b, alpha=2, bias=1, scale_a=scale_a, scale_b=scale_b)
    expected = 2 * reference(a, b[None], [0, m], 0, scale_a, scale_b) + 1
    np.testing.assert_array_equal(found, expected.astype(bfloat16), strict=True)


@pytest.mark.parametrize("blocks", [False, True])
def test_scales_follow_batches_splits_and_a_transposed_result(backend, monkeypatch, rng, blocks):
    monkeypatch.setattr(costs_sm80, "_tiles", lambda *args: [(16, 16, 64, 1, 1, 3, True, 1)])
    monkeypatch.setattr(costs_sm80, "splits_of", lambda *args: [2])
    a, b = whole(rng, (2, 5, 256), np.int8), whole(rng, (256, 6), np.int8)
    scale_a, scale_b = powers(rng, (2, 5, 1 + blocks)), powers(rng, (1, 6))
    out = np.empty((2, 6, 5), np.float32).mT
    with nk.using(arch="sm_80"):
        nk.matmul(a, b, scale_a=scale_a, scale_b=scale_b, out=out)
    np.testing.assert_array_equal(out, (a * spread(scale_a, a.shape)) @ (b * scale_b))


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=[needs_hopper, slow]), "sm_89"])
@pytest.mark.parametrize("blocks", [False, pytest.param(True, marks=slow)])
def test_each_group_has_its_own_scales(backend, rng, arch, blocks):
    a, b, offsets = whole(rng, (9, 144), float8), whole(rng, (2, 8, 144), float8).mT, [1, 4, 9]
    scales = {
        "scale_a": powers(rng, (9, 1 + blocks)),
        "scale_b": powers(rng, (2, 2, 1) if blocks else (2, 1, 8)),
    }
    with nk.using(arch=arch):
        found = nk.grouped_matmul(a, b, offsets, out_dtype=np.float32, **scales)
    np.testing.assert_array_equal(found, reference(a, b, offsets, **scales))
