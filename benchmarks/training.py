"""A training step of a random Llama on packed documents, on the wall clock. It needs transformers."""

import itertools
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

import numba_kernels.torch as nkt

from .models import new_llama
from .timing import Case

_ROUNDS = 5


def _packed_flash(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """What transformers asks of the flash-attn package, on PyTorch's copy of FlashAttention-2."""
    inputs = (x.transpose(1, 2).squeeze(0) for x in (q, k, v))
    sizes = (given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    out = torch.ops.aten._flash_attention_forward(*inputs, *sizes, 0.0, True, False, scale=given["scaling"])[
        0
    ]
    return out[None], None


def step(documents: list[int]) -> Case:
    from transformers import AttentionInterface

    AttentionInterface.register("packed_fa2", _packed_flash)
    model = new_llama().train()
    # The weights stay as they are, so that every step has the same gradients.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, sum(documents)), device="cuda")
    offsets = torch.tensor([0, *itertools.accumulate(documents)], dtype=torch.int32, device="cuda")
    batch = {
        "position_ids": torch.cat([torch.arange(length, device="cuda") for length in documents])[None],
        **dict.fromkeys(("input_ids", "labels"), tokens),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
        **dict.fromkeys(("max_length_q", "max_length_k"), max(documents)),
    }
    first, ours = model.model.layers[0].self_attn, list[Tensor]()

    def run(attention: str) -> tuple[Any, float]:
        model.set_attn_implementation(attention)
        torch.cuda.synchronize()
        start = time.perf_counter()
        optimizer.zero_grad()
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        return [layer.weight.grad.float() for layer in (first.q_proj, first.k_proj, first.v_proj)], seconds

    def check_peer(gradients: list[Tensor]) -> None:
        """Those of the first layer have been through every layer's attention in both directions."""
        for found, expected in zip(ours, gradients, strict=True):
            if not (error := (found - expected).norm() / expected.norm()) < 0.15:
                raise AssertionError(f"a gradient differs from ours by {error:.2f} of its norm")

    name, peers = nkt.register_with_transformers(), {"FA2": partial(run, "packed_fa2")}
    return Case(partial(run, name), dict(peers), ours.extend, check_peer=check_peer, own_rounds=_ROUNDS)
