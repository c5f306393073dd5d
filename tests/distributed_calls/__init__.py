"""`numba_kernels.dask` on worker processes, against the one-process calls."""

import pytest

# Here and not in conftest.py, since the workers import these modules too.
pytest.importorskip("numba_kernels.dask", exc_type=ImportError)
