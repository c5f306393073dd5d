"""From a product to its launches: its simplest form, the choice of kernel, and any copies that it needs."""

from dataclasses import replace

import numpy as np

from .._runtime import Call, Tensor, minimum
from . import config, launch_thin, launch_tiles
from .config import Route
from .folding import fold_and_launch
from .operands import Gemm


def matmul(call: Call, gemm: Gemm) -> None:
    for part in gemm.with_two_batch_axes():
        fold_and_launch(call, part, _route_and_launch)


def _route_of(call: Call, gemm: Gemm) -> Route:
    a, b, shortest = gemm.a, gemm.b, minimum(*gemm.out.shape[-2:])
    k_major = not a.is_column_major() and b.is_column_major()
    route = config.route_of(gemm.product, a.dtype, b.dtype, k_major, shortest, call.arch)
    return route if a.shape[-1] else replace(route, kernel="tiled")


def _route_and_launch(call: Call, gemm: Gemm) -> None:
    if gemm.out.is_column_major() and not gemm.has_blocks:
        gemm = gemm.transposed()  # so that stores run along rows
    route = _route_of(call, gemm)
    is_fast = route.kernel in ("wgmma", "mma") and route.a_type.itemsize <= 2
    is_fast = (
        is_fast and _fits(gemm.a, route.a_type, route) and _fits(gemm.b.transposed(), route.b_type, route)
    )
    if not (gemm.a.shape[-1] and launch_thin.try_launch(call, gemm, is_fast)):
        _copy_and_launch(call, gemm, route)


def grouped_matmul(call: Call, gemm: Gemm) -> None:
    """The host does not know the groups, so a factor that has to be copied is copied whole."""
    assert gemm.groups
    route, a, b = _route_of(call, gemm), gemm.a, gemm.b
    if gemm.groups.along_k and route.kernel != "tiled":
        # A group starts at any k, so k must not be the contiguous axis. That rules some routes out.
        if route.k_major:
            product = gemm.product
            kernel = "tiled" if route.a_type == np.int8 else "mma" if product.tf32 else route.kernel
            route = Route(kernel, product.factors, product.factors)
        a = call.with_aligned_rows(a.transposed(), route.a_type).transposed()
        b = call.with_aligned_rows(b, route.b_type)
    elif route.kernel != "tiled":
        a, b = (
            call.with_aligned_rows(a, route.a_type),
            _copied(call, b.transposed(), route.b_type, route).transposed(),
        )
    launch_tiles.launch(call, replace(gemm, a=a, b=b), route)


def _fits(lines: Tensor, dtype: np.dtype, route: Route) -> bool:
    """Whether the kernel can read a factor, given as A or as the transpose of B, where it lies."""
    if route.kernel == "tiled" or lines.dtype != dtype:
        return route.kernel == "tiled"
    if route.kernel != "wgmma" and dtype.itemsize >= 4:  # these can be fetched one at a time
        return not lines.address % dtype.itemsize
    return any(t.has_aligned_rows(16) for t in ([lines] if route.k_major else [lines, lines.transposed()]))


def _copied(call: Call, lines: Tensor, dtype: np.dtype, route: Route) -> Tensor:
    return call.with_aligned_rows(lines, dtype) if route.k_major else call.in_either_order(lines, dtype)[0]


def _copy_and_launch(call: Call, gemm: Gemm, route: Route) -> None:
    """A factor that is too large to copy whole is halved, along with the output, until it is not."""
    with call.scope():
        factors, too_large = [gemm.a, gemm.b.transposed()], []
        for side, dtype in enumerate((route.a_type, route.b_type)):
            factor = factors[side]
            if _fits(factor, dtype, route):
                continue
            if (stored := factor.without_repeats()).size * dtype.itemsize > config.SCRATCH_BYTES:
                too_large.append(max(zip(stored.shape[:3], (0, 1, 2 + side), strict=True)))
            else:
                factors[side] = _copied(call, factor, dtype, route)
        gemm = replace(gemm, a=factors[0], b=factors[1].transposed())
        if not too_large:
            launch_tiles.launch(call, gemm, route)
        elif max(too_large)[0] == 1:  # a single row that large
            launch_tiles.launch(call, gemm, replace(route, kernel="tiled"))
        else:
            for half in gemm.halves(max(too_large)[1]):
                _copy_and_launch(call, half, route)
