"""Four operations over a `dask.distributed` cluster, on its current client. docs/dask.md is the manual."""

try:
    import dask.array  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"numba_kernels.dask needs dask and distributed ({error}); install the extra dask"
    ) from error

from ._dask import attention, masked_spgemm, spmm, triangle_count

__all__ = ["attention", "masked_spgemm", "spmm", "triangle_count"]
