"""From what transformers knows of a batch to its `LazyMask`."""

from typing import Any

import torch
from torch import Tensor

from .lazy_mask import Band, LazyMask
from .mask_rules import Rules, rules_of

_Facts = tuple[Band, dict[str, Any]]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    *,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **options: Any,
) -> Tensor | None:
    """It gives None only where eager attention's mask would be None too."""
    from transformers.masking_utils import causal_mask_function, prepare_padding_mask
    from transformers.utils import is_tracing

    shape, real = (batch_size, 1, q_length, kv_length), options.get("attention_mask")
    is_traced, facts = is_tracing(real), None
    rules = rules_of(options.get("mask_function", causal_mask_function))
    # A step on a static cache is compiled, and must get the same kind of mask each time. It has one row.
    is_static_step = q_length == 1 and not allow_is_causal_skip and rules is not None and rules.right == 0
    is_known = not any(isinstance(x, Tensor) for x in (*shape, kv_offset, q_offset if is_traced else 0))
    if rules is not None and is_known and not is_static_step and (real is None or real.dtype == torch.bool):
        real = prepare_padding_mask(real, kv_length, kv_offset)
        real = None if real is None else real[:, kv_offset : kv_offset + kv_length]
        shift = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) - kv_offset
        facts = _by_rules(rules, shape, shift, real, is_traced, device)
    if facts is not None and options.get("allow_is_bidirectional_skip") and not is_traced:
        reach, is_padded = options.get("local_size"), bool(facts[1])
        if not is_padded and (reach is None or kv_length < reach):
            return None
    if facts is None:
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        # transformers takes a mask for causal without a look at its function. That is right within one chunk.
        may_skip = allow_is_causal_skip and options.get("local_size") is not None
        if (facts := _by_elements(sizes, may_skip, device, options)) is None:
            return None
    band, tensors = facts
    if "keeps" not in tensors:
        tensors["keeps"] = torch.ones((), dtype=torch.bool, device=device)
    if torch.compiler.is_compiling():
        return LazyMask(shape, dtype, band, tensors)
    with torch.inference_mode(False):  # or the mask would not count the writes to it
        return LazyMask(shape, dtype, band, tensors)


def _by_elements(sizes: Any, may_skip: bool, device: Any, options: dict[str, Any]) -> _Facts | None:
    """For any mask function."""
    from transformers.masking_utils import sdpa_mask
    from transformers.utils import is_tracing

    keeps = sdpa_mask(*sizes, allow_is_causal_skip=may_skip, device=device, **options)
    if keeps is None:
        # Either the first query is at the first key, and any further keys are unused slots of a cache, or
        # the last query is at the last key.
        return (("top_left" if sizes[3] == 0 else True, None), {}) if may_skip else None
    sees = keeps.any(-1, keepdim=True)
    return (False, None), {"keeps": keeps, "blind": ~sees if is_tracing(keeps) or not sees.all() else None}


def _by_rules(
    rules: Rules, shape: tuple[int, ...], shift: int, real: Tensor | None, is_traced: bool, device: Any
) -> _Facts | None:
    """Query i stands at key `i + shift`, and `real` is false for the keys that are padding."""
    (batch, _, queries, keys), (left, right, documents, positions) = shape, rules
    is_causal, used = right == 0, shift + queries
    has_band = left is not None or right is not None
    if not (batch and queries and keys) or (real is not None and real.shape != (batch, keys)):
        return None
    if positions is not None and (is_traced or not _count_up(positions, documents)):
        return None
    if has_band and not (shift >= 0 and (used <= keys if is_causal else used == keys)):
        return None
    left, right = None if left is None or left >= used - 1 else left, None if is_causal else right
    window = None if left is None and right is None else (left, right)
    band: Band = "top_left" if is_causal and shift == 0 else is_causal, window
    if documents is not None:
        if real is not None or shift or queries != keys or documents.shape != (batch, keys):
            return None
        return band, {
            "documents": documents.to(device),
            "offsets": None if is_traced else _offsets(documents, device),
        }

    tensors: dict[str, Any] = {}
    if is_causal and shift and used < keys:  # the rest of a static cache is still empty
        tensors["lengths"] = torch.full((batch,), used, dtype=torch.int32, device=device)
    if real is None:
        return band, tensors
    read = real[:, : used if is_causal else keys]
    if not is_traced and (read := read.cpu()).all():
        return band, tensors
    # Lengths would move any other band, which is counted from the last key.
    is_fixed = band[0] == "top_left" or not has_band
    if is_fixed and not is_traced and (read[:, 1:] <= read[:, :-1]).all():
        tensors["lengths"] = read.sum(1, dtype=torch.int32).to(device)
    else:
        tensors["keeps"] = real[:, None, None].clone()
    blind = _blind(read, rules, shift, queries)
    if is_traced or blind.any():
        tensors["blind"] = blind.to(device)
    return band, tensors


def _count_up(positions: Tensor, documents: Tensor | None) -> bool:
    """Whether, within each document, two positions are as far apart as their places."""
    if documents is None or documents.shape != positions.shape:
        return False
    steps = documents.diff()
    return bool(((steps > 0) | ((steps == 0) & (positions.to(steps.device).diff() == 1))).all())


def _blind(real: Tensor, rules: Rules, shift: int, queries: int) -> Tensor:
    """The queries that have only padding in their band, as (batch, 1, queries, 1)."""
    keys, before = real.shape[1], torch.nn.functional.pad(real.cumsum(1), (1, 0))
    i = torch.arange(queries, device=real.device) + shift
    first = torch.zeros_like(i) if rules.left is None else (i - rules.left).clamp(0, keys)
    stop = torch.full_like(i, keys) if rules.right is None else (i + rules.right + 1).clamp(0, keys)
    return (before[:, stop] == before[:, first])[:, None, :, None]


def _offsets(documents: Tensor, device: Any) -> Tensor | None:
    """None if a document may come back after another. transformers has just waited to look at them too."""
    numbers = documents.cpu()
    if not (numbers[:, 1:] >= numbers[:, :-1]).all():
        return None
    starts = torch.nn.functional.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True)
    return torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int().to(device)
