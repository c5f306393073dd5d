"""The operations as PyTorch operators: with autograd, autocast, `torch.compile` and CUDA graphs."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "numba_kernels.torch needs PyTorch: pip install torch", name=error.name
    ) from error

from ._torch.attention import attention, attention_paged, attention_varlen
from ._torch.drop_in import scaled_dot_product_attention
from ._torch.grouped import grouped_matmul
from ._torch.hugging_face import register_with_transformers
from ._torch.linear import BlockSparseLinear
from ._torch.matmul import matmul
from ._torch.spmm import sddmm, spmm

__all__ = [
    "BlockSparseLinear",
    "attention",
    "attention_paged",
    "attention_varlen",
    "grouped_matmul",
    "matmul",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "sddmm",
    "spmm",
]
