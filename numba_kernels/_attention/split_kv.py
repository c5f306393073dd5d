"""The tensors of a launch that packs a group's heads into its tiles, and may split the keys."""

from .._compiler import ceil_div
from .._runtime import Tensor
from .launch import Launcher
from .merge import merge


def _packed(tensor: Tensor, group: int) -> Tensor | None:
    """With each group of heads as the rows of one, if the strides allow it."""
    (batch, heads, rows, cols), (outer, inner, down, across) = tensor.shape, tensor.strides
    down = inner if rows == 1 else down
    if group > 1 and (inner != rows * down or down <= 0):
        return None
    return tensor.restrided((batch, heads // group, group * rows, cols), (outer, group * inner, down, across))


def packs_in_place(launcher: Launcher) -> bool:
    return _packed(launcher.tensors["q"], launcher.group) is not None


class PackedHeads:
    """The kernel reads `q`, and writes `out` and `lse`. Then `merge` forms the call's results."""

    def __init__(self, launcher: Launcher, num_splits: int, apart: bool = False) -> None:
        call, group, q = launcher.call, 1 if apart else launcher.group, launcher.tensors["q"]
        out, lse = launcher.tensors["out"], launcher.tensors.get("lse")
        if not _packed(q, group):
            aligned = call.empty((*q.shape[:3], ceil_div(launcher.dim, 8) * 8), q.dtype)
            q = call.copy(aligned.part(0, q.shape[3], axis=3), q)
        self._call, self._results, self._parts = call, (out, lse), None
        if num_splits > 1 or not all(_packed(result, group) for result in (out, lse or out)):
            out = call.empty((num_splits * launcher.sequences, *out.shape[1:]), launcher.dtype)
            lse = call.empty((*out.shape[:3], 1), launcher.dtype)
            self._parts = out, lse
        self.stores_lse = lse is not None
        self.q, self.out, self.lse = (_packed(tensor, group) or tensor for tensor in (q, out, lse or out))

    def merge(self) -> None:
        if self._parts:
            merge(self._call, *self._parts, *self._results)
