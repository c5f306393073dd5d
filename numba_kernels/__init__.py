"""Fast GPU kernels in plain Python."""

from . import device, layout
from ._gemm import matmul
from ._runtime import info, simulate, trace, using
from ._version import __version__
from .ptx import SimulationError
