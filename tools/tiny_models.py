"""Tiny random Hugging Face models, and the batches on which they are compared with eager attention."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LENGTH = 300, 12
_MOST_PARAMETERS = 40_000_000
_HEADS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "CAUSAL_LM": "AutoModelForCausalLM",
}
# A field of a configuration is cut down to the size that stands before its name.
_FIELDS = {
    VOCABULARY: """
        vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab unpadded_vocab_size
    """,
    64: """
        hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim ffn_hidden_size
        dff intermediate_size_mlp dense_intermediate_size pooler_hidden_size lru_width input_embedding_size
        output_embedding_size cross_attention_hidden_size out_hidden_size d_inner mamba_d_ssm
    """,
    32: """
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank
        expert_ffn_hidden_size moe_shared_expert_intermediate_size o_lora_rank
    """,
    16: """
        head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank index_head_dim global_head_dim qk_head_dim
        linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state swa_head_dim
        ssm_state_size mamba_head_dim mamba_d_head
    """,
    8: """
        qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts
        moe_num_experts mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size zero_expert_num
    """,
    4: """
        num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads index_n_heads
        index_num_heads decoder_attention_heads num_key_value_heads linear_num_key_heads
        linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads num_hidden_layers n_layer
        n_layers num_layers sliding_window attention_chunk_size local_attention window_size index_topk
    """,
    2: """
        encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth num_experts_per_tok
        moe_topk moe_k top_k_experts
    """,
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _FIELDS.items() for name in names.split()}
_NEEDED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "vocab_size"
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
}
# Sizes depend on each other in many ways. If one choice of fields to keep does not build, the next may.
KEPT = "^$", "head_dim|rotary", "layer", "index_|mamba", "layer|head_dim|rotary|index_"


def text_models() -> Iterator[tuple[str, str]]:
    """Each model type with the auto class of each head that it has for text, or else the bare model's."""
    for model_type, bare in modeling_auto.MODEL_MAPPING_NAMES.items():
        heads = _heads_of(model_type)
        with contextlib.suppress(AttributeError, ImportError, TypeError):
            if not heads and "input_ids" in inspect.signature(getattr(transformers, bare).forward).parameters:
                heads = ["AutoModel"]
        yield from ((model_type, head) for head in heads)
    for model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if model_type not in modeling_auto.MODEL_MAPPING_NAMES:
            yield model_type, _HEADS["CAUSAL_LM"]


def _heads_of(model_type: str) -> list[str]:
    return [
        auto
        for task, auto in _HEADS.items()
        if model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    ]


def _shrunk(fields: dict[str, Any], kept: str) -> dict[str, Any]:
    """The fields that have to change. Those whose names match `kept` do not."""
    changes: dict[str, Any] = {}
    layers = fields.get("num_hidden_layers", fields.get("num_layers"))
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            changes[name] = value | _shrunk(value, kept)
        elif value is None and name in _NEEDED:
            changes[name] = _SIZES[name]
        elif name == "per_layer_config" and value:
            changes[name] = {min(int(layer), 3): {} for layer in value}
        elif re.search(kept, name):
            continue
        elif type(value) is int and name in _SIZES:
            changes[name] = min(value, _SIZES[name])
        elif type(value) is int and name.endswith("token_id") and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - value % 50
        elif isinstance(value, list) and 4 < len(value) == layers and not re.search(kept, "num_layers"):
            others = [kind for kind in value if kind not in value[:3]]  # so that each kind of layer is there
            changes[name] = value[:3] + (others or value[3:])[:1]
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if re.search(kept, "head_dim") and "hidden_size" in changes and "num_attention_heads" in changes:
        width = fields["hidden_size"] // fields["num_attention_heads"]
        changes["hidden_size"] = width * changes["num_attention_heads"]
    return changes


def tiny_config(model_type: str, kept: str = KEPT[0], **changes: Any) -> Any:
    cls = transformers.CONFIG_MAPPING[model_type]
    return cls(**_shrunk(cls().to_dict(), kept) | _PARTICULAR.get(model_type, {}) | changes)


def tiny_model(config: Any, auto: str, implementation: str) -> Any:
    """With the same weights for every implementation, large enough for a wrong mask to show."""
    build = getattr(transformers, auto).from_config
    with torch.device("meta"):
        if build(copy.deepcopy(config), attn_implementation="eager").num_parameters() > _MOST_PARAMETERS:
            raise MemoryError("the model is not tiny")
    torch.manual_seed(0)
    model = build(copy.deepcopy(config), attn_implementation=implementation).float().eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim > 1 else 0.02)
    return model


def _tokens() -> torch.Tensor:
    return torch.randint(5, 200, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def _real(left: int = 0, right: int = 0) -> torch.Tensor:
    real = torch.ones(2, LENGTH, dtype=torch.long)
    real[0, :left] = real[0, LENGTH - right :] = 0
    return real


def _whole(model: Any, real: torch.Tensor | None = None, **inputs: Any) -> torch.Tensor:
    """The results at the real tokens. What a model gives for padding is of no account."""
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens().flip(1)
    torch.manual_seed(0)
    forward = getattr(model, "get_text_features", model)  # CLIP and its kin would want a picture too
    out = forward(input_ids=_tokens(), **inputs, **({} if real is None else {"attention_mask": real}))[0]
    has_token_axis = out.shape[:2] == (2, LENGTH)
    return out[real.bool()] if real is not None and has_token_axis else out


def _packed(model: Any) -> torch.Tensor:
    positions = torch.cat([torch.arange(5), torch.arange(LENGTH - 5)]).expand(2, -1)
    return _whole(model, position_ids=positions, use_cache=False)


def _in_steps(model: Any, real: torch.Tensor) -> torch.Tensor:
    """A prompt, three more tokens at once, and then one at a time, through the cache."""
    tokens, cache, logits = _tokens(), None, []
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for start, stop in (0, 7), (7, 10), (10, 11), (11, 12):
        inputs = {"input_ids": tokens[:, start:stop], "attention_mask": real[:, :stop]}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": tokens, "attention_mask": real, "decoder_input_ids": inputs["input_ids"]}
        out = model(**inputs, **{name: cache}, use_cache=True)
        cache = out[name]
        logits.append(out[0])
    return torch.cat(logits, 1)[real.bool()]


def _generated(model: Any, real: torch.Tensor, **options: Any) -> torch.Tensor:
    options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    out = model.generate(
        input_ids=_tokens(), attention_mask=real, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(out.logits)


BATCHES: dict[str, Callable[[Any], torch.Tensor]] = {
    "no mask": _whole,
    "no padding": lambda model: _whole(model, _real()),
    "padded left": lambda model: _whole(model, _real(left=3)),
    "padded right": lambda model: _whole(model, _real(right=3)),
    "packed": _packed,
    "last logits": lambda model: _whole(model, logits_to_keep=3),
    "cache": lambda model: _in_steps(model, _real()),
    "cache, padded": lambda model: _in_steps(model, _real(left=3)),
    "generate": lambda model: _generated(model, _real(left=3)),
    "static cache": lambda model: _generated(model, _real(), cache_implementation="static"),
    "static cache, padded": lambda model: _generated(model, _real(left=3), cache_implementation="static"),
}


def difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest, relative to the largest expected value. It is NaN only where `found` alone has one."""
    finite = expected.isfinite()
    return float((found - expected)[finite].abs().max() / expected[finite].abs().max())
