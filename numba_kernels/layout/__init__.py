"""Where elements live: in which lane's registers, and at which place in shared memory.

Everything here is plain Python. The kernels compile these very methods, and the simulator runs them.
"""

from ._banks import bank_conflicts
from ._fragments import Fragment, mma_fragment
from ._output_tile import OutputTileLayout
from ._tiles import Padded, Swizzled

__all__ = ["OutputTileLayout", "Padded", "Swizzled", "bank_conflicts", "mma_fragment"]
