"""A way past the checks for a call on PyTorch tensors that is just like an earlier one.

The checks take several times as long as PyTorch's whole call, and their outcome depends only on the options
and on the tensors' layouts. So once a call has come down to one `Recording` on the caller's own tensors,
the next one with the same key makes its results and replays that.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec

from .call import RECORDINGS, witness
from .libraries import TORCH
from .recording import Recording
from .settings import choice

_P = ParamSpec("_P")
_SIMPLE = {type(None), bool, int, float, str}  # joined by PyTorch's dtype once that is loaded
_TENSORS: set[type] = set()  # no subclasses, which may mean anything
known: dict[tuple[Any, ...], "_Shortcut"] = {}
if hasattr(os, "register_at_fork"):  # so that a child takes the long way, to a clear error
    os.register_at_fork(after_in_child=known.clear)


@dataclass(frozen=True, slots=True)
class _Shortcut:
    """Tensors are numbered as they come in the call, and the new results after them."""

    recording: Recording
    operands: list[int]  # the recording's
    new: list[tuple[tuple[int, ...], Any, Any]]  # shape, dtype and device
    out: int | None
    extents: list[int]  # the bytes that each given tensor spans
    is_tuple: bool

    def run(self, torch: Any, addresses: list[int], out: Any) -> Any:
        """The results, or None if the call must take the long way."""
        results, gpu = [], self.recording.gpu
        if self.out is not None:
            if self._overlaps_out(addresses, self.out):
                return None
            TORCH.mark_written(out)
            results.append(out)
        for shape, dtype, device in self.new:
            try:
                results.append(result := torch.empty(shape, dtype=dtype, device=device))
            except torch.OutOfMemoryError:
                return None
            addresses.append(result.data_ptr())
        stream, operands = TORCH.current_stream(gpu.ordinal), [addresses[i] for i in self.operands]
        if gpu.is_current():
            self.recording.replay(stream, operands)
        else:
            with gpu:
                self.recording.replay(stream, operands)
        return tuple(results) if self.is_tuple else results[0]

    def _overlaps_out(self, addresses: list[int], out: int) -> bool:
        low, high = addresses[out], addresses[out] + self.extents[out]
        return any(low - n < addresses[i] < high and i != out for i, n in enumerate(self.extents))


def with_shortcuts(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """For a function whose only work is one `Call.repeatable`, and whose first result is `out`, if given."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        torch: Any = sys.modules.get("torch")
        if not (_TENSORS or _meet(torch)) or TORCH.may_be_transformed():
            return function(*args, **kwargs)
        parts: list[Any] = [function, choice(), *kwargs]
        addresses = []
        value: Any
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind in _TENSORS and value.is_cuda and not (value.requires_grad and torch.is_grad_enabled()):
                try:
                    addresses.append(address := value.data_ptr())
                    parts += value.dtype, value.shape, value.stride(), value.get_device(), address & 127
                except RuntimeError:  # sparse or nested
                    break
                if value.is_neg() or value.is_conj():
                    break
            elif kind in _SIMPLE:
                parts += kind, value
            elif kind is tuple and _SIMPLE.issuperset(kinds := tuple(map(type, value))):
                parts += kinds, value
            else:
                break
        else:
            if (shortcut := known.get(key := tuple(parts))) is None:
                return _learn(key, function, args, kwargs)
            if (results := shortcut.run(torch, addresses, kwargs.get("out"))) is not None:
                return results
        return function(*args, **kwargs)

    return call


def _meet(torch: Any) -> bool:
    if not hasattr(getattr(torch, "nn", None), "Parameter"):  # absent, or still being imported
        return False
    _SIMPLE.add(torch.dtype)
    _TENSORS.update((torch.Tensor, torch.nn.Parameter))
    return True


def _learn(key: tuple[Any, ...], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Take the long way, and keep a shortcut if it led to one."""
    out, given = kwargs.get("out"), []

    def distinct(name: str, value: Any) -> Any:
        """A tensor that is passed twice now may be two the next time."""
        if type(value) in _TENSORS:
            given.append(value := value if name == "out" else value.detach())
        return value

    args = tuple(distinct("", value) for value in args)
    kwargs = {name: distinct(name, value) for name, value in kwargs.items()}
    seen: list[Any] = []
    token = witness.set(seen)
    try:
        results = function(*args, **kwargs)
    finally:
        witness.reset(token)

    listed = list(results) if isinstance(results, tuple) else [results]
    out = out if listed[0] is out else None  # the backward calls only read theirs
    new = listed[out is not None :]
    numbers = {id(tensor): number for number, tensor in enumerate(given + new)}
    if len(seen) != 1 or kwargs.get("stream") is not None:
        return results
    recording, operands = seen[0]
    if all(id(t.owner) in numbers and t.address == t.owner.data_ptr() for t in operands):  # none was copied
        if len(known) >= RECORDINGS:
            known.clear()
        known[key] = _Shortcut(
            recording,
            [numbers[id(tensor.owner)] for tensor in operands],
            [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in new],
            None if out is None else numbers[id(out)],
            [] if out is None else [_extent(tensor) for tensor in given],
            isinstance(results, tuple),
        )
    return results


def _extent(tensor: Any) -> int:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(max(last + 1, 0) * tensor.element_size())
