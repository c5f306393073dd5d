"""What one of transformers' mask functions says, if it is made only of the rules that the kernels have."""

from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rules(NamedTuple):
    """Query i sees the keys from `i - left` to `i + right`, and with `documents` only those of its own.

    With `positions`, the band may be counted in those, and not in places.
    """

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None
    positions: Tensor | None = None


def rules_of(function: Any) -> Rules | None:
    # torch.compile 2.11 cannot import from transformers' lazy top module.
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        return Rules(right=0)
    if function is bidirectional_mask_function:
        return Rules()
    if torch.compiler.is_compiling():  # which cannot look into a closure
        return None
    kind = _kinds().get(getattr(function, "__code__", None))  # type: ignore[arg-type]
    held = function.__closure__[0].cell_contents if kind else None
    if kind == "all":
        return _all_of([rules_of(part) for part in held])  # type: ignore[union-attr]
    if kind == "positions":
        inner, positions = rules_of(held), function.__closure__[1].cell_contents
        is_band = inner is not None and inner.documents is inner.positions is None
        return (
            inner._replace(positions=positions) if inner and is_band and type(positions) is Tensor else None
        )
    if kind == "window" and type(held) is int and held > 0:
        return Rules(left=held - 1)
    if kind == "both sides" and type(held) is int and held >= 0:
        return Rules(held, held)
    return Rules(documents=held) if kind == "documents" and type(held) is Tensor else None


def _all_of(parts: list[Any]) -> Rules | None:
    if any(part is None for part in parts):
        return None
    lefts, rights, *tensors = ([part[n] for part in parts if part[n] is not None] for n in range(4))
    if any(len(each) > 1 for each in tensors):
        return None
    return Rules(
        min(lefts, default=None), min(rights, default=None), *(next(iter(each), None) for each in tensors)
    )


@cache
def _kinds() -> dict[CodeType, str]:
    """Each is tried first, so that one whose meaning changes in a later transformers is just not known."""
    found, index = {}, torch.arange(5, device="cpu")
    for kind, function, arguments, row in _samples(index):
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        is_as_expected = len(held) == len(arguments) and (len(held) == 1 or held[0] is arguments[0])
        if is_as_expected and function(0, 0, index[2], index).tolist() == row:
            found[function.__code__] = kind
    return found


def _samples(index: Tensor) -> Iterator[tuple[str, Any, list[Any], list[int]]]:
    """With their makers' arguments, and the keys that query 2 should see."""
    from transformers import masking_utils

    causal = masking_utils.causal_mask_function
    for kind, name, *arguments, row in (
        ("all", "and_masks", causal, [1, 1, 1, 0, 0]),
        ("window", "sliding_window_overlay", 2, [0, 1, 1, 1, 1]),
        ("both sides", "sliding_window_bidirectional_overlay", 1, [0, 1, 1, 1, 0]),
        ("documents", "packed_sequence_mask_function", index[None] // 2, [0, 0, 1, 1, 0]),
        ("positions", "remap_positions_for_packed_sequence", causal, index[None] % 2, [1, 0, 1, 0, 1]),
    ):
        if hasattr(masking_utils, name):
            yield kind, getattr(masking_utils, name)(*arguments), arguments, row
