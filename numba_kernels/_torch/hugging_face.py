"""Attention for Hugging Face transformers. A model gets eager attention's result, or is told why not."""

from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._attention.api import attention_by_tokens
from .._attention.request import MAX_DIM
from .attention import attention, attention_varlen
from .drop_in import mask_and_bias, of_any_width
from .lazy_mask import Band, LazyMask
from .model_masks import make_mask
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
    "sinks": "attention sinks in a form other than s_aux",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "continuous batching",
    "output_attentions": "the attention weights",
}
_NUMBERS = float, NoneType
_ends = WeakIdKeyDictionary()


def register_with_transformers(name: str = "numba_kernels") -> str:
    """Make `attn_implementation=name` choose these kernels in Hugging Face transformers. Returns the name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, make_mask)
    return name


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
    s_aux: Tensor | None = None,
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
    (batch, _, queries, dim), keys = query.shape, key.shape[2]
    mask, bias, lengths, documents, offsets, blind = attention_mask, None, None, None, None, None
    if mask is None:
        causal, window = _band_without_a_mask(module, is_causal, sliding_window, queries, keys)
    elif isinstance(mask, LazyMask) and mask.shape == (batch, 1, queries, keys) and not _was_written(mask):
        (causal, window), lengths, blind = mask.band, mask.lengths, mask.blind
        if mask.documents is not None:
            documents, offsets = (mask.documents,) * 2, None if mask.offsets is None else (mask.offsets,) * 2
        mask = mask.keeps if mask.keeps.ndim else None
    else:
        causal, window = False, None
        mask, bias = mask_and_bias(mask[..., :keys])  # which also makes a plain tensor of ours
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if _has_several(cu_seq_lens_q) or _has_several(cu_seq_lens_k):
        offsets = _checked_offsets(module, cu_seq_lens_q, cu_seq_lens_k, query, key, attention_mask)
        documents = None

    options: dict[str, Any] = {} if window is None else {"window": window}
    if s_aux is not None:
        options["sinks"], blind = s_aux, None  # a sink takes all of a blind query's weight
    if softcap:
        options["softcap"] = softcap
    is_narrow = dim <= MAX_DIM and value.shape[3] <= MAX_DIM
    if offsets is not None and is_narrow and mask is None and bias is None and lengths is None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        out = attention_varlen(
            q, k, v, *offsets, causal=bool(causal), scale=scaling, dropout=dropout, **options
        )
        return out.unflatten(0, (batch, queries)).contiguous(), None
    if offsets is not None and documents is None:
        documents = _documents(offsets[0], query), _documents(offsets[1], key)
    if lengths is not None:
        options["kv_lengths"] = lengths
    if (
        documents is None
        and bias is None
        and blind is None
        and is_narrow
        and not dropout
        and type(scaling) in _NUMBERS
        and type(softcap) in _NUMBERS
        and needs_only_values(query, key, value, mask, s_aux, lengths)
    ):
        return attention_by_tokens(query, key, value, mask, causal, scaling, **options), None
    if documents is not None and mask is None:
        mask, options["mask_args"] = _in_one_document, documents
    elif documents is not None:
        mask = mask & (documents[0][:, None, :, None] == documents[1][:, None, None])
    if softcap:  # which a wide head's two parts could not share
        out = attention(
            query, key, value, mask=mask, bias=bias, causal=causal, scale=scaling, dropout=dropout, **options
        )
    else:
        out = of_any_width(query, key, value, mask, bias, causal, scaling, dropout, **options)
    out = out.transpose(1, 2)
    if blind is not None:
        # Eager attention gives padding the mean of all values, and recurrent layers and pooling pass that on.
        mean = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(blind.transpose(1, 2), mean[:, None].to(out.dtype), out)
    return out.contiguous(), None


def _has_several(offsets: Tensor | None) -> bool:
    return offsets is not None and len(offsets) > 2


def _in_one_document(batch: Any, head: Any, i: Any, j: Any, of_queries: Any, of_keys: Any) -> Any:
    return of_queries[batch, i] == of_keys[batch, j]


def _documents(offsets: Tensor, states: Tensor) -> Tensor:
    """For each token, (batch, length), the number of its sequence."""
    batch, _, length, _ = states.shape
    tokens = torch.arange(batch * length, dtype=offsets.dtype, device=states.device)
    return torch.bucketize(tokens, offsets.to(states.device), right=True, out_int32=True).view(batch, length)


def _checked_offsets(
    module: Any, of_q: Any, of_k: Any, query: Tensor, key: Tensor, mask: Any
) -> tuple[Tensor, Tensor]:
    """Models hand the text's offsets on to their other parts too, such as a vision tower.

    One causal row is the text, and the host need not wait to see whether they count its tokens.
    """
    if of_q is None or of_k is None:
        raise _refusal(module, "passes only one of cu_seq_lens_q= and cu_seq_lens_k=")
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if torch.compiler.is_compiling() or (of_q.is_cuda and torch.cuda.is_current_stream_capturing()):
        if isinstance(mask, LazyMask) and batch == 1 and queries == keys:
            return of_q, of_k
        raise _refusal(module, "passes cu_seq_lens_q=, which traced code takes only for one masked row")
    if isinstance(mask, LazyMask) and mask.band[0] and batch == 1 and queries == keys:
        return of_q, of_k
    if queries != keys or _end_of(of_q) != batch * queries or _end_of(of_k) != batch * keys:
        found = f"{batch} rows of {queries} queries and {keys} keys"
        raise _refusal(module, f"passes cu_seq_lens_q= that do not count its {found}")
    return of_q, of_k


def _end_of(offsets: Tensor) -> int:
    """Only the first layer waits for it."""
    if offsets.is_inference():  # which counts no writes
        return int(offsets[-1])
    version, end = _ends.get(offsets, (None, 0))
    if version != offsets._version:
        _, end = _ends[offsets] = offsets._version, int(offsets[-1])
    return int(end)


def _was_written(mask: LazyMask) -> bool:
    """torch.compile cannot count writes, so there any use of the mask is taken for one."""
    return (mask.is_built or _MISSES_USES) if torch.compiler.is_compiling() else mask._version > 0


def _band_without_a_mask(
    module: Any, is_causal: bool | None, window: int | None, queries: int, keys: int
) -> Band:
    """The eager attention of transformers' own models has no band without a mask, whatever they say."""
    is_theirs = type(module).__module__.startswith("transformers.")
    causal = queries != 1 and bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if causal and (queries != keys or is_theirs):
        raise _refusal(module, f"is causal, but passes no mask for its {queries} queries and {keys} keys")
    if not window or window >= max(queries, keys):
        return causal, None
    if is_theirs or queries not in (1, keys):
        raise _refusal(module, "passes sliding_window= but no mask, so eager attention would ignore it")
    return causal, (window - 1, window - 1)


def _refusal(module: Any, cause: str) -> ValueError:
    return ValueError(f'{type(module).__name__} {cause}; use attn_implementation="eager" for this model')
