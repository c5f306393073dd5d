"""The masked product on the CPU. Every sum is formed from left to right."""

from typing import Any

import numpy as np

from .._compiler import native
from .._runtime import in_parallel
from .._sparse.rows import tensors_of
from .problem import Problem

_SKEW = 16  # a list this many times longer than the other is searched, not walked


def _masked_loop(dtype: np.dtype, mask_dtype: np.dtype, add: Any, multiply: Any, select: Any) -> Any:
    cast, as_mask, selects_all = dtype.type, mask_dtype.type, select is None

    def loop(
        start: int, stop: int,
        a_starts: Any, a_columns: Any, a_values: Any,
        b_starts: Any, b_columns: Any, b_values: Any,
        mask_starts: Any, mask_columns: Any, mask_values: Any,
        out: Any, found: Any,
    ) -> None:  # fmt: skip
        def skip_to(columns: Any, low: Any, high: Any, key: Any) -> Any:
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if columns[middle] < key else (low, middle)
            return low

        for row in range(start, stop):
            for entry in range(mask_starts[row], mask_starts[row + 1]):
                if not selects_all and not select(as_mask(mask_values[entry])):
                    continue
                i, a_end = a_starts[row], a_starts[row + 1]
                j, b_end = b_starts[mask_columns[entry]], b_starts[mask_columns[entry] + 1]
                search_a, search_b = a_end - i > _SKEW * (b_end - j), b_end - j > _SKEW * (a_end - i)
                result, hit = cast(out[entry]), False
                while i < a_end and j < b_end:
                    a_col, b_col = a_columns[i], b_columns[j]
                    if a_col == b_col:
                        term = cast(multiply(cast(a_values[i]), cast(b_values[j])))
                        result, hit = cast(add(result, term)), True
                    i, j = i + (a_col <= b_col), j + (b_col <= a_col)
                    if search_a and a_col < b_col:
                        i = skip_to(a_columns, i, a_end, b_col)
                    if search_b and b_col < a_col:
                        j = skip_to(b_columns, j, b_end, a_col)
                out[entry], found[entry] = result, hit

    return loop


def masked_product(problem: Problem) -> None:
    plan, out, found = problem.plan, problem.out.numpy(), problem.found.numpy()
    out[...], found[...] = problem.init, False
    arrays = [tensor.numpy() for rows in (problem.a, problem.b, problem.mask) for tensor in tensors_of(rows)]
    if not plan.reads_values:  # any numbers will do, and complex ones could not be cast
        arrays[2], arrays[5] = arrays[1], arrays[4]
    loop = native(
        _masked_loop, (plan.dtype, arrays[8].dtype, plan.add, plan.multiply, plan.select), *arrays, out, found
    )
    rows = int(problem.mask.count)
    in_parallel("masked_cpu", rows, loop, grain=2**12 * rows // out.size + 1)
