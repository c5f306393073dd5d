"""Blocked-ELL times dense on the CPU."""

from typing import Any

import numpy as np

from .._compiler import native
from .._runtime import Call, in_parallel
from .problem import Operands, Options


def _spmm_loop() -> Any:
    def loop(
        start: int,
        stop: int,
        starts: Any,
        slots: Any,
        columns: Any,
        values: Any,
        b: Any,
        out: Any,
        sizes: Any,
    ) -> None:
        size, width, inner, cols = sizes[0], sizes[1], sizes[2], sizes[3]
        for row in range(start, stop):
            for block in range(starts[row // size], starts[row // size + 1]):
                left = columns[block] * size
                for c in range(min(size, inner - left)):
                    value = values[row * width + slots[block] * size + c]
                    for n in range(cols):
                        out[row * cols + n] += value * b[(left + c) * cols + n]

    return loop


def spmm(call: Call, options: Options, operands: Operands) -> None:
    product, out = options.product, operands.out.numpy()
    left, right = (np.ascontiguousarray(product.widen(t.numpy())) for t in (operands.values, operands.b))
    left, right = left.conj() if options.conj_a else left, right.conj() if options.conj_b else right
    result = np.zeros(out.shape, product.accumulator)
    blocks = [tensor.numpy() for tensor in (operands.starts, operands.slots, operands.block_columns)]
    sizes = np.array([options.block_size, left.shape[1], *right.shape], np.int64)
    loop = native(_spmm_loop, (), *blocks, left, right, result, sizes)
    in_parallel("spmm_cpu", len(out), loop, grain=2**18 // (left.shape[1] * right.shape[1] + 1) + 1)
    with np.errstate(all="ignore"):
        out[...] = product.scaled(result, out)
