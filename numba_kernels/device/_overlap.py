"""Programmatic dependent launch, which hides the microseconds between two short kernels on sm_90."""

from .. import ptx
from .._compiler import device_function


@device_function
def launch_dependents() -> None:
    """Let the next kernel start, if it was launched to overlap with this one."""
    if ptx.capability() >= 90:
        ptx.griddepcontrol_launch_dependents()


@device_function
def wait_for_prerequisites() -> None:
    """A kernel that overlaps must call this, in every thread, before it touches global memory."""
    if ptx.capability() >= 90:
        ptx.griddepcontrol_wait()
