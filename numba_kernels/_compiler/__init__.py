"""Everything that touches llvmlite or Numba's internals. docs/architecture.md describes the dialect.

Only `gpu` needs numba-cuda, which macOS lacks.
"""

from importlib.util import find_spec

from .cache import cache_folder
from .freezing import freeze, frozen_kernel
from .functions import foreign_function, is_device_function, is_recursive, rebind
from .host_assembly import HostFunction, assemble
from .host_loops import around, half_widener, native
from .interrupts import uninterrupted
from .language import (
    Asm,
    Reservation,
    ceil_div,
    checked,
    convert,
    declaration_of,
    declared,
    device_function,
    instruction,
    is_shipped,
    is_static,
    reserving,
    rolled_range,
    static,
    static_range,
    struct,
)
from .launches import (
    ArrayArgument,
    Binary,
    BlobArgument,
    BlockShape,
    PointerArgument,
    ScalarArgument,
    flatten,
)
from .plain_arithmetic import as_element, gpu_math
from .plain_kernels import with_numba_arithmetic, with_signatures
from .plain_types import element_type, is_numba_type, libdevice_signature, library_helper, require_simulable
from .registers import RegisterArray, make_array, register_array
from .toolchain import toolchain_versions
from .user_functions import UserFunction, UserFunctionError, fingerprint

if find_spec("numba_cuda"):
    from .gpu import build, build_plainly, require_accepted
else:
    from .toolchain import accept_anything as require_accepted  # type: ignore[assignment]
    from .toolchain import refuse_to_build as build  # type: ignore[assignment]
    from .toolchain import refuse_to_build as build_plainly  # type: ignore[assignment]
