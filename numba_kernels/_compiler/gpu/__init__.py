"""The compiled form of everything in `language`, for numba-cuda. Importing it teaches Numba those forms."""

from . import numpy_compat  # isort: skip  (must precede anything that makes numba-cuda compile)
from . import (
    assembly,
    division,
    elements,
    loops,
    pointers,
    registers,
    routines,
    signatures,
    structs,
    ufuncs,
    user_kernels,
)
from .acceptance import require_accepted
from .build import build, build_plainly
