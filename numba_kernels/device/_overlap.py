"""Hiding the microseconds between two short kernels, on sm_90: `Call.launch(..., overlaps=True)`."""

from .. import ptx
from .._compiler import device_function


@device_function
def let_next_kernel_start() -> None:
    if ptx.capability() >= 90:
        ptx.launch_dependents()


@device_function
def wait_for_last_kernel() -> None:
    """A kernel that overlaps must call this, in every thread, before it touches global memory."""
    if ptx.capability() >= 90:
        ptx.wait_for_prerequisites()
