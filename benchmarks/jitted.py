"""Attention under `jax.jit`, forward and backward on the wall clock, beside JAX's own on cuDNN."""

import os
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .timing import Case, Suite, require

_ROUNDS, _STEPS = 11, 10


def attention(shape: tuple[int, int, int, int], causal: bool, implementation: str = "cudnn") -> Case:
    """Each side gets its own layout: ours has the heads before the length, and JAX's after."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the other suites need memory too
    import jax

    import numba_kernels.jax as nkj

    def timed(attend: Any, arrays: list[Any]) -> Any:
        @jax.jit
        def step(dout: Any, *inputs: Any) -> list[Any]:
            out, pullback = jax.vjp(attend, *inputs)
            return [out, *pullback(dout)]

        def run() -> tuple[list[Any], float]:
            start = time.perf_counter()
            for _ in range(_STEPS):
                results = step(*arrays)
            return jax.block_until_ready(results), (time.perf_counter() - start) / _STEPS

        return run

    arrays = list(jax.random.normal(jax.random.key(0), (4, *shape), "bfloat16"))
    theirs = partial(jax.nn.dot_product_attention, is_causal=causal, implementation=implementation)
    peer = timed(theirs, [x.swapaxes(1, 2) for x in arrays])
    expected = [np.asarray(x.swapaxes(1, 2), np.float32) for x in peer()[0]]

    def check(results: list[Any]) -> None:
        """Each row must be near the peer's, which rounds as much as ours does."""
        for found, wanted in zip(results, expected, strict=True):
            errors, sizes = (
                np.linalg.norm(x, axis=-1) for x in (np.asarray(found, np.float32) - wanted, wanted)
            )
            require((errors <= 2**-5 * (sizes + sizes.mean())).all())

    ours = timed(partial(nkj.attention, causal=causal), arrays)
    options: dict[str, Any] = {"group": "attention", "floors": (0.95, 0.95), "own_rounds": _ROUNDS}
    return Case(ours, {implementation: peer}, check, check_peer=lambda results: None, **options)


def jitted(data: Path | None) -> Suite:
    if not find_spec("jax"):
        print("jitted    left out, since JAX is not installed")
        return
    for dim, length in (64, 2048), (128, 2048), (128, 8192):
        for causal in False, True:
            shape = 16384 // length, 2048 // dim, length, dim
            yield f"D{dim} L{length}{' causal' * causal}", partial(attention, shape, causal)
