"""What the blocks ask of their arguments, in words."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import RegisterArray
from .._simulator import Array
from ..layout import Padded, Swizzled
from ..ptx.threads import SimulationError


def describe(value: Any) -> str:
    if isinstance(value, RegisterArray):
        return f"a register array of shape {value.shape} and type {value.dtype}"
    return (
        f"an array of {value.ndim} axes"
        if isinstance(value, np.ndarray | Array)
        else f"a {type(value).__name__}"
    )


def require_registers(name: str, value: Any, shape: tuple[int | str, ...], dtype: Any = None) -> None:
    """A name in `shape` stands for any length."""
    fits = isinstance(value, RegisterArray) and len(value.shape) == len(shape)
    if not (
        fits
        and all(isinstance(wanted, str) or wanted == n for wanted, n in zip(shape, value.shape, strict=True))
        and (dtype is None or value.dtype == dtype)
    ):
        expected = f"a register array of shape ({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
        raise TypeError(
            f"{name} is {describe(value)}; expected {expected}{f' and type {dtype}' * (dtype is not None)}"
        )


def require_matrix(name: str, value: Any) -> None:
    if not isinstance(value, np.ndarray | Array) or value.ndim != 2:
        raise TypeError(f"{name} is {describe(value)}; expected an array of 2 axes in global memory")
    _dtypes.parse(value.dtype)


def require_place(name: str, value: Any, multiple: int = 1, highest: float = float("inf")) -> None:
    """The value is known only on the simulator."""
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {describe(value)}; expected an integer")
    if not 0 <= value <= highest:
        raise SimulationError(f"access out of bounds: {name} is {value}; expected 0 to {highest}")
    if value % multiple:
        raise SimulationError(f"{name} is {value}; expected a multiple of {multiple}")


def require_layout(layout: Any) -> None:
    if not isinstance(layout, Swizzled | Padded):
        raise TypeError(f"layout is {layout!r}; expected a layout.Swizzled or a layout.Padded")
