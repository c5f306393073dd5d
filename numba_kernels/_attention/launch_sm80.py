"""The launches of the kernels that every GPU runs."""

from typing import Any

from .._compiler import ceil_div
from .._runtime import Tensor
from ..device._arguments import matrix_of
from . import config_sm80
from .kernels.backward_sm80 import BackwardOperands, attention_backward_mma, attention_backward_scalar
from .kernels.forward_scalar import attention_scalar
from .kernels.forward_sm80 import attention_mma
from .launch import Launcher


def forward(launcher: Launcher) -> None:
    call, dtype, dim, value_dim = launcher.call, launcher.request.dtype, launcher.dim, launcher.value_dim
    stores_lse = "lse" in launcher.tensors
    lse = launcher.matrix("lse" if stores_lse else "out")
    tiling: Any = config_sm80.scalar_tiling(launcher.dtype, value_dim, launcher.request.tf32, backward=False)
    if launcher.tensor_cores:
        tiles = (
            (1 if launcher.features.varlen else launcher.sequences)
            * launcher.heads
            * (launcher.queries // 128)
        )
        tiling = config_sm80.mma_tiling(
            dtype, tiles, dim, value_dim, launcher.is_plain and not launcher.features.paged, call.arch
        )
    params, count = launcher.params(
        tiling.queries, max(ceil_div(value_dim, tiling.value_dim), 1), stores_lse=stores_lse
    )
    args = (
        tiling,
        params,
        launcher.matrix("q"),
        launcher.keys_matrix("k"),
        launcher.keys_matrix("v"),
        launcher.output("out"),
        lse,
    )
    call.launch(
        attention_mma if launcher.tensor_cores else attention_scalar,
        args,
        count,
        tiling.threads,
        tiling.shared_bytes,
    )


def group_splits(launcher: Launcher) -> int:
    return launcher.group_splits(64, 4 * launcher.call.multiprocessors)


def backward(launcher: Launcher, stats: Tensor, dbias: Tensor | None, ordered: bool) -> None:
    """With `ordered`, the gradients must have the same bits in every run."""
    _backward_pass(launcher, False, stats, dbias)
    _backward_pass(launcher, True, stats, None)


def _backward_pass(launcher: Launcher, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tiling: Any = config_sm80.scalar_tiling(
        launcher.dtype, launcher.widest(by_keys), launcher.request.tf32, backward=True
    )
    if launcher.tensor_cores:
        tiling = config_sm80.backward_tiling(launcher.request.dtype, launcher.widest(), launcher.call.arch)
    num_splits = ceil_div(launcher.widest(by_keys), tiling.value_dim)
    params, count = launcher.params(
        tiling.queries, num_splits, by_keys=by_keys, stores_dbias=dbias is not None
    )
    inputs: Any = (*map(launcher.matrix, ("q", "dout", "k", "v")), matrix_of(stats))
    args = tiling, params, BackwardOperands(*inputs, *launcher.gradients(by_keys, dbias))
    kernel = attention_backward_mma if launcher.tensor_cores else attention_backward_scalar
    launcher.call.launch(kernel, args, count, tiling.threads, tiling.shared_bytes)
