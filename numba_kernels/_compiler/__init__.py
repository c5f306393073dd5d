"""Everything that touches llvmlite or Numba's internals. docs/architecture.md describes the dialect."""

from . import numpy_compat  # isort: skip  (must precede anything that makes numba-cuda compile)
from . import ufuncs
from .assembly import Asm, compute_capability, instruction, special_register
from .build import Binary, BlockShape, build, build_plainly, flatten, toolchain_versions
from .cache import cache_folder
from .elements import convert
from .functions import foreign_function, gpu_math, rebind
from .host_loops import around, native
from .interrupts import uninterrupted
from .loops import rolled_range, static_range
from .pointers import ArrayArgument, BlobArgument, PointerArgument, declare_pointer_functions
from .registers import declare_register_functions, register_shape
from .routines import device_function
from .structs import is_static, static, struct
from .user_functions import UserFunction
from .user_kernels import Reservation, checked, matrix_parts, reserving
