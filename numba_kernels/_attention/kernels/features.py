"""The run-time values of attention's options. Which of them are in use is compiled in, as `Features`."""

from typing import Any

import numpy as np

from numba_kernels.device import static_range, struct


@struct
class FeatureArgs:
    """The options' numbers and arrays. A field whose option is not in use holds a number."""

    scale: Any
    left: Any
    right: Any
    softcap: Any
    slopes: Any  # a Matrix, (batch, heads)
    sinks: Any  # a Matrix, (heads, 1)
    mask_args: Any
    bias_args: Any
    table: Any  # a Matrix; see `mask_plan.py`
    seed: Any  # two uint32, or a pointer to them
    threshold: Any  # a weight whose hash is below it is dropped
    kept_scale: Any


@struct
class Array:
    """An array among `mask_args` or `bias_args`. An index out of bounds reads the nearest element."""

    data: Any
    shape: Any
    steps: Any

    def _offset(self, axis: Any, index: Any) -> Any:
        length = self.shape[axis]
        return max(min(index + length if index < 0 else index, length - 1), 0) * self.steps[axis]

    def __getitem__(self, index: Any) -> Any:
        if len(self.shape) == 1:
            return self.data[self._offset(0, index)]
        offset = np.int64(0)
        for axis in static_range(len(self.shape)):
            offset += self._offset(axis, index[axis])
        return self.data[offset]
