"""Whole jobs on the wall clock: `generate` on a random Llama of 16 layers. It needs transformers."""

import time
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import numba_kernels.torch as nkt

from .timing import Case, Suite, require_close

_NEW_TOKENS, _ROUNDS = 16, 15


def new_llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}
    config = LlamaConfig(vocab_size=32_000, num_attention_heads=16, num_key_value_heads=4, **sizes)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


_llama = cache(new_llama)


def _generating(batch: int) -> Case:
    model, tokens = _llama(), torch.randint(32_000, (batch, 300), device="cuda")
    padding = torch.arange(batch, device="cuda")[:, None] * 11
    keeps = (torch.arange(300, device="cuda") >= padding).long()
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}

    def generate(attention: str, with_cudnn: bool = False) -> tuple[Any, float]:
        """Every round has the same lengths, so that cuDNN has made its plans in all but the first."""
        model.set_attn_implementation(attention)
        torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
        torch.cuda.synchronize()
        start = time.perf_counter()
        out = model.generate(
            tokens, attention_mask=keeps, **lengths, output_logits=True, return_dict_in_generate=True
        )
        torch.cuda.synchronize()
        torch.backends.cuda.enable_cudnn_sdp(True)
        return out, time.perf_counter() - start

    def check(out: Any) -> None:
        """Random logits lie too close together for the tokens to agree, so each run is held to its own."""
        model.set_attn_implementation("eager")
        whole = torch.nn.functional.pad(keeps, (0, _NEW_TOKENS - 1), value=1)
        positions = (whole.cumsum(1) - 1).clamp(min=0)
        with torch.no_grad():
            expected = model(out.sequences[:, :-1], whole, positions, logits_to_keep=_NEW_TOKENS).logits
        require_close(torch.stack(out.logits, 1), expected.float(), 0.25)

    peers: dict[str, Any] = {
        "SDPA": partial(generate, "sdpa"),
        "SDPA with cuDNN": partial(generate, "sdpa", True),
    }
    return Case(partial(generate, nkt.register_with_transformers()), peers, check, own_rounds=_ROUNDS)


def models(data: Path | None) -> Suite:
    if not find_spec("transformers"):
        print("models    left out, since transformers is not installed")
        return
    yield "generate, batch 1", partial(_generating, 1)
    yield "generate, a padded batch of 16", partial(_generating, 16)
