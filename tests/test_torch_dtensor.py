"""DTensors, on two CPU processes that meet over loopback."""

import os
from datetime import timedelta

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch import distributed  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402


def by_head(batch, head, i, j):
    return j <= i + head


def cases():
    """A function, its inputs' shapes and sharded axes, and the result's placement."""
    q, k, lengths, offsets = (4, 4, 3, 8), (4, 2, 5, 8), torch.tensor([5, 1, 3, 2]), torch.tensor([0, 2, 7])
    layer = nkt.BlockSparseLinear(8, 6, 2, 0.5, bias=False).double().requires_grad_(False)
    return {
        "batch": (lambda *x: nkt.attention(*x, kv_lengths=lengths), [(q, 0), (k, 0), (k, 0)], Shard(0)),
        "heads": (lambda *x: nkt.attention(*x, causal=True), [(q, 1), (k, 1), (k, 1)], Shard(1)),
        "uneven batch": (lambda x: nkt.attention(x, x, x), [((3, 2, 4, 8), 0)], Shard(0)),
        "one key head": (lambda x, y: nkt.attention(x, y, y), [(q, 1), ((4, 1, 5, 8), None)], Shard(1)),
        "uneven groups": (
            lambda x, y: nkt.attention(x, y, y),
            [((1, 6, 3, 8), 1), ((1, 3, 5, 8), 1)],
            Replicate(),
        ),
        "length": (lambda x: nkt.attention(x, x, x, causal=True), [((2, 2, 4, 8), 2)], Replicate()),
        "function": (lambda x: nkt.attention(x, x, x, mask=by_head), [(q, 1)], Replicate()),
        "bias and sinks": (
            lambda x, bias, sinks: nkt.attention(x, x, x, bias=bias, sinks=sinks),
            [(q, 0), ((4, 3, 3), None), ((4,), None)],
            Shard(0),
        ),
        "lse": (
            lambda x, sinks: nkt.attention(x, x, x, sinks=sinks, return_lse=True)[1],
            [(q, 1), ((4,), 0)],
            Shard(1),
        ),
        "by tokens": (
            lambda x: nkt.attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).flatten(2),
            [((2, 3, 4, 8), 2)],
            Shard(2),
        ),
        "drop-in": (
            lambda *x: nkt.scaled_dot_product_attention(*x, enable_gqa=True),
            [(q, 1), (k, 1), (k, 1)],
            Shard(1),
        ),
        "compiled": (
            torch.compile(nkt.attention, fullgraph=True, backend="aot_eager"),
            [(q, 0), (k, 0), (k, 0)],
            Shard(0),
        ),
        "packed": (lambda x: nkt.attention_varlen(x, x, x, offsets, offsets), [((7, 2, 8), 1)], Shard(1)),
        "rows": (nkt.matmul, [((4, 3, 5), 0), ((5, 2), None)], Shard(0)),
        "columns": (
            lambda a, b, c: nkt.matmul(a, b, bias=c),
            [((3, 5), None), ((5, 4), 1), ((4,), 0)],
            Shard(1),
        ),
        "depth": (nkt.matmul, [((3, 4), 1), ((4, 5), 0)], Partial()),
        "depth and epilogue": (
            lambda *x: nkt.matmul(*x, epilogue="gelu"),
            [((3, 4), 1), ((4, 5), 0)],
            Replicate(),
        ),
        "layer": (layer, [((4, 3, 8), 0)], Shard(0)),
        "experts": (
            lambda *x: nkt.grouped_matmul(*x, offsets),
            [((7, 4), 0), ((2, 4, 3), None)],
            Replicate(),
        ),
    }


def check(mesh, function, operands, placement):
    plain = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in operands]
    sharded = [
        distribute_tensor(x, mesh, [Replicate() if axis is None else Shard(axis)])
        for x, (_, axis) in zip(plain, operands, strict=True)
    ]
    expected = function(*plain)
    found = function(*sharded)
    assert found.placements == (placement,)
    assert_close(found.full_tensor(), expected)
    for each in expected, found.full_tensor():
        each.sin().sum().backward()
    assert_close([x.grad.full_tensor() for x in sharded], [x.grad for x in plain])


def work(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=120), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    with nk.using("cpu"):
        for name, case in cases().items():
            try:
                check(mesh, *case)
            except Exception as error:
                raise AssertionError(name) from error
        x = distribute_tensor(
            torch.randn(1, 2, 6, 8).expand(2, -1, -1, -1), mesh, [Shard(0)]
        ).requires_grad_()
        with CommDebugMode() as traffic:
            out = nkt.attention(x, x, x, dropout=0.5)
            out.backward(out.detach())
        assert traffic.get_total_counts() == 0
        assert not torch.equal(*out.full_tensor())  # the shards drop different weights
    distributed.barrier()
    os._exit(0)  # every check has passed, and gloo's threads can abort an interpreter that is shutting down


@pytest.mark.slow
def test_shards_give_the_whole_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
