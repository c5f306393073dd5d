"""Hypothesis strategies. They draw shapes and seeds, and take the values from NumPy, which is far quicker."""

from typing import Any

import numpy as np

from .._runtime import ARCHITECTURES, driver
from ._inputs import LAYOUTS, laid_out, random_array, random_blocked, random_sparse


def _strategies() -> Any:
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError("the strategies need Hypothesis: pip install hypothesis") from error
    return strategies


def _given(value: Any) -> Any:
    """A strategy for a value, which may be one already or a tuple with some in it."""
    st = _strategies()
    if isinstance(value, tuple):
        return st.tuples(*map(_given, value))
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def generators() -> Any:
    """Seeded `np.random.Generator`s."""
    return _strategies().integers(0, 2**32).map(np.random.default_rng)


def layouts() -> Any:
    """The names that `laid_out` takes."""
    return _strategies().sampled_from(LAYOUTS)


def runnable_architectures() -> list[str]:
    gpu = None if driver.problem() else driver.default_device()
    return [
        name for name, arch in ARCHITECTURES.items() if not gpu or arch.runs_on(gpu.number, gpu.shared_bytes)
    ]


def architectures() -> Any:
    """Those that the GPU can run; with none, all. sm_90 has kernels of its own, so it comes often."""
    names = runnable_architectures()
    return _strategies().sampled_from(names + ["sm_90"] * 3 * ("sm_90" in names))


def arrays(shape: Any, dtype: Any) -> Any:
    """`random_array`s in all `layouts`."""

    def make(rng: np.random.Generator, shape: Any, dtype: Any, layout: str) -> np.ndarray:
        return laid_out(random_array(rng, shape, dtype), layout)

    return _strategies().builds(make, generators(), _given(shape), _given(dtype), layouts())


def sparse_matrices(shape: Any, dtype: Any = np.float64) -> Any:
    """`random_sparse` matrices, from empty to full."""
    densities = _strategies().sampled_from([0.2, 0.02, 0.7, 1, 0])
    return _strategies().builds(random_sparse, generators(), _given(shape), densities, _given(dtype))


def blocked_matrices(dtype: Any = np.float64, block_size: Any = None) -> Any:
    """What `random_blocked` gives, of up to three blocks each way. By default blocks are 1 to 16."""
    st = _strategies()

    def of_size(size: int) -> Any:
        shape = _given((st.integers(0, 3 * size),) * 2)
        others = st.sampled_from([2, 1, 4, 0]), _given(dtype), st.integers(0, 1)
        return st.builds(random_blocked, generators(), shape, st.just(size), *others)

    return (st.integers(1, 16) if block_size is None else _given(block_size)).flatmap(of_size)
