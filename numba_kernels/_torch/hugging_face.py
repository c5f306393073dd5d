"""Attention for Hugging Face transformers. A model gets eager attention's result, or is told why not."""

from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._attention.api import attention_by_tokens
from .._attention.request import MAX_DIM
from .attention import attention
from .drop_in import mask_and_bias, of_any_width
from .lazy_mask import LazyMask
from .operators import needs_only_values

# Models hand their own arguments on to every layer. Eager attention ignores these, and so do we: they are
# for other parts of the model, or the mask already holds what they say.
_OF_THE_MODEL = """
    input_ids inputs_embeds token_type_ids mm_token_type_ids position_ids cache_position use_cache labels
    shift_labels num_items_in_batch logits_to_keep return_dict output_hidden_states output_router_logits
    encoder_hidden_states encoder_attention_mask pixel_values image_sizes image_grid_thw video_grid_thw
    interpolate_pos_encoding rope_deltas deterministic seq_idx max_length_q max_length_k
"""
_NOT_FOR_ATTENTION = frozenset(_OF_THE_MODEL.split())
_MISSES_USES = torch.__version__ < "2.11"  # there torch.compile does not show a mask's item assignments
_MEANINGS = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "continuous batching",
    "output_attentions": "the attention weights",
}


def register_with_transformers(name: str = "numba_kernels") -> str:
    """Make `attn_implementation=name` choose these kernels in Hugging Face transformers. Returns the name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, _make_mask)
    return name


def _make_mask(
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
    from transformers.masking_utils import sdpa_mask
    from transformers.utils import is_tracing

    sizes, shape = (
        (batch_size, q_length, kv_length, q_offset, kv_offset),
        (batch_size, 1, q_length, kv_length),
    )
    keeps = sdpa_mask(*sizes, allow_is_causal_skip=allow_is_causal_skip, device=device, **options)
    if keeps is None and not allow_is_causal_skip:
        return None
    causal: bool | str = False
    blind = None
    if keeps is None:
        # Either the first query is at the first key, and any further keys are unused slots of a cache, or
        # the last query is at the last key.
        causal, keeps = "top_left" if q_offset == 0 else True, torch.ones((), dtype=torch.bool, device=device)
    else:
        sees = keeps.any(-1, keepdim=True)
        blind = ~sees if is_tracing(keeps) or not sees.all() else None
    if torch.compiler.is_compiling():
        return LazyMask(shape, dtype, causal, keeps, blind)
    with torch.inference_mode(False):  # or the mask would not count the writes to it
        return LazyMask(shape, dtype, causal, keeps, blind)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        if (
            given is not None
            and name not in _NOT_FOR_ATTENTION
            and (name not in _MEANINGS or given is not False)
        ):
            meaning = _MEANINGS.get(name, "an unknown purpose")
            raise _refusal(module, f"passes {name}=, for {meaning}, which numba_kernels cannot honour")
    lengths, mask, blind = (query.shape[2], key.shape[2]), attention_mask, None
    causal: bool | str = False
    if mask is None:
        is_packed = any(ends is not None and len(ends) > 2 for ends in (cu_seq_lens_q, cu_seq_lens_k))
        if is_packed or (sliding_window and sliding_window < max(lengths)):
            name = "cu_seq_lens_q" if is_packed else "sliding_window"
            raise _refusal(module, f"passes {name}= but no mask, so eager attention would ignore it")
        causal = _is_causal_without_a_mask(module, is_causal, *lengths)
    elif isinstance(mask, LazyMask) and mask.shape[2:] == lengths and not _was_written(mask):
        causal, blind, mask = mask.causal, mask.blind, None if mask.causal else mask.keeps
    else:
        mask = mask[..., : lengths[1]]  # which also makes a plain tensor of ours

    mask, bias = mask_and_bias(mask)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    only_masks = (
        bias is None and blind is None and not softcap and not dropout and type(scaling) in (float, NoneType)
    )
    if (
        only_masks
        and needs_only_values(query, key, value, mask)
        and max(query.shape[3], value.shape[3]) <= MAX_DIM
    ):
        return attention_by_tokens(query, key, value, mask, causal, scaling), None
    if softcap:
        options = {"causal": causal, "scale": scaling, "softcap": softcap, "dropout": dropout}
        out = attention(query, key, value, mask=mask, bias=bias, **options)  # type: ignore[arg-type]
    else:
        out = of_any_width(query, key, value, mask, bias, causal, scaling, dropout)
    if blind is not None:
        # Eager attention gives padding the mean of all values, and recurrent layers and pooling pass that on.
        mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(blind, mean.to(out.dtype), out)
    return out.transpose(1, 2).contiguous(), None


def _was_written(mask: LazyMask) -> bool:
    """torch.compile cannot count writes, so there any use of the mask is taken for one."""
    return (mask.is_built or _MISSES_USES) if torch.compiler.is_compiling() else mask._version > 0


def _is_causal_without_a_mask(module: Any, is_causal: bool | None, queries: int, keys: int) -> bool:
    """The eager attention of transformers' own models is never causal without a mask, whatever they say."""
    if queries == 1 or not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return False
    if queries != keys or type(module).__module__.startswith("transformers."):
        raise _refusal(module, f"is causal, but passes no mask for its {queries} queries and {keys} keys")
    return True


def _refusal(module: Any, cause: str) -> ValueError:
    return ValueError(f'{type(module).__name__} {cause}; use attn_implementation="eager" for this model')
