"""Save real q, k and v from a CPU run of GPT-2, for the attention tests. Needs torch and transformers.

python tests/save_gpt2_activations.py gpt2.npz
NUMBA_KERNELS_TEST_GPT2=gpt2.npz pytest -k gpt2
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

LAYERS, TOKENS = (0, 4, 11), 300  # layer 4 has the largest scores

if __name__ == "__main__":
    model = AutoModel.from_pretrained("openai-community/gpt2").eval()
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    text = (Path(__file__).parents[1] / "README.md").read_text()
    seen = []
    for layer in LAYERS:
        model.h[layer].attn.c_attn.register_forward_hook(
            lambda module, args, out: seen.append(out[0].numpy())
        )
    with torch.no_grad():
        model(**tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS))
    q, k, v = np.stack(seen).reshape(len(LAYERS), -1, 3, 12, 64).transpose(2, 0, 3, 1, 4)
    np.savez(sys.argv[1], q=q, k=k, v=v)  # (layer, head, token, dim)
