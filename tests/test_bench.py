"""The drawn rows of bench.py, shrunk and on the CPU: they run, and a wrong result is never timed."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import scipy.sparse as sp

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402
from torch.utils._pytree import tree_map, tree_map_only  # noqa: E402

from benchmarks import (  # noqa: E402
    blocked,
    device_graphs,
    drawn,
    drawn_attention,
    draws,
    jitted,
    layers,
    report,
    running,
    spmm,
    timing,
    training,
)

aten = torch.ops.aten


def by_documents(q, k, v, offsets):
    cuts = itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
    parts = ([x[cut].transpose(0, 1) for x in (q, k, v)] for cut in cuts)
    return torch.cat([sdpa(*part, is_causal=True, enable_gqa=True) for part in parts], 1).transpose(0, 1)


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """FlashAttention's packed calls have their arguments checked by PyTorch, and are then done by SDPA."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = (
            tree_map(lambda x: "cpu" if isinstance(x, str) and x == "cuda" else x, each)
            for each in (args, kwargs or {})
        )
        if function not in (aten._flash_attention_forward, aten._flash_attention_backward):
            return function(*args, **kwargs)
        shaped = function(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs)
        if function is aten._flash_attention_forward:
            return by_documents(*args[:4]), *shaped[1:]
        leaves = [x.detach().requires_grad_() for x in args[1:4]]
        return torch.autograd.grad(by_documents(*leaves, args[6]), leaves, args[0])


def flex_by_sdpa(q, k, v, block_mask):
    """FlexAttention has no backward pass on the CPU."""
    i = torch.arange(q.shape[2])
    return sdpa(q, k, v, block_mask.mask_mod(0, 0, i[:, None], i))


def tiny_llama():
    from tools.tiny_models import tiny_config, tiny_model

    return tiny_model(tiny_config("llama"), "AutoModelForCausalLM", "eager")


def shrunk(x):
    if isinstance(x, draws.Attention):
        sizes = {"queries": min(x.queries, 40), "keys": min(x.keys, 40), "batch": min(x.batch, 2)}
        return x._replace(heads=4, kv_heads=4 if x.heads == x.kv_heads else 2, **sizes)
    if isinstance(x, draws.Packed):
        return x._replace(heads=4, kv_heads=2, lengths=[9, 1, 30])
    if isinstance(x, tuple):  # a bias's shape
        return tuple(map(min, x, (2, 4, 40, 40)))
    return [9, 1, 30] if isinstance(x, list) and isinstance(x[0], int) else x


@pytest.fixture
def case_of(monkeypatch):
    def first_in(group):
        row = next(make for name, make in drawn.drawn(0, 1) if name.startswith(f"{group}: "))
        make, *facts = row.args
        if group == "masks":
            monkeypatch.setattr("torch.nn.attention.flex_attention.flex_attention", flex_by_sdpa)
            monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        return row.func(partial(make.func, *map(shrunk, make.args), **make.keywords), *facts)

    monkeypatch.setitem(drawn_attention._BACKENDS, "cuDNN", torch.nn.attention.SDPBackend.MATH)
    monkeypatch.setattr(training, "new_llama", tiny_llama)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    torch.manual_seed(0)
    with nk.using("cpu"), OnTheCpu():
        yield first_in


GROUPS = list(dict.fromkeys(name.split(":")[0] for name, _ in drawn.drawn(0, 1)))


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("masks", "llama"))) for name in GROUPS]
)
def test_a_row_is_timed_only_if_it_is_right(case_of, group):
    case = case_of(group)
    row = timing.measure("drawn", group, case, False, 0)
    assert row.group == group and row.ratio > 0

    def wrong():
        return tree_map_only(torch.Tensor, lambda x: 1.25 * x, case.ours())

    with pytest.raises(timing.WrongResult):
        case = case_of(group)
        timing.measure("drawn", group, replace(case, ours=wrong), False, 0)


@pytest.mark.parametrize(
    ("ratios", "failures", "verdict"),
    [
        ([1.0, 4.0], [], "mean 2.00x, lowest 1.00x, 2 rows; at least 1.5 / 0.8: met"),
        ([0.5, 8.0], [], "MISSED"),
        ([1.0, 1.0], [], "MISSED"),
        ([1.0, 4.0], ["WRONG drawn, thin: B1: dq"], "INCOMPLETE, since 1 more failed"),
        ([1.0, 4.0], ["WRONG drawn, masks: B1: dq"], "met"),
    ],
)
def test_a_group_meets_its_floors_only_with_all_of_its_rows(ratios, failures, verdict):
    rows = [timing.Row("drawn", "", "thin", "", "", 0, 1, {"peer": ratio}, (1.5, 0.8)) for ratio in ratios]
    assert report.means(rows, failures)[0].endswith(verdict)


def test_a_wrong_row_has_the_same_inputs_in_every_run():
    def make():
        inputs = torch.randn(4)
        return timing.Case(lambda: inputs, {}, lambda x: timing.require_close(x, torch.ones(4), 0))

    jobs = [running.Job("suite", name, make) for name in ("one", "other", "one")]
    first, other, again = (x.split()[-1] for x in running.in_this_process(jobs.__iter__, False, 0))
    assert first == again != other


@pytest.mark.slow
def test_rows_in_several_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = "--only", r"^float32 (\d+)x\1x\1$", "--compile-jobs", "2", "--seconds", "0", "--out", tmp_path
    subprocess.run([sys.executable, Path(__file__).parents[1] / "bench.py", *options], check=True)
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["float32 256x256x256", "float32 1024x1024x1024"]
    assert all(row["ratio"] > 0 for row in rows)


@pytest.mark.parametrize(
    "make",
    [
        lambda: spmm.random_blocks("float16", 16, 0.5, 24, shape=(32, 64), with_bsr=False),
        lambda: spmm.sampled("float16", 16, 0.5, 8, True),
        lambda: blocked.layer(16, 8, True, (64, 32)),
        lambda: blocked.layer(16, 8, False, (64, 32)),
    ],
    ids=["draw", "sddmm", "training", "inference"],
)
def test_a_blocked_row_is_timed_only_if_it_is_right(case_of, monkeypatch, make):
    monkeypatch.setattr(spmm, "_SIDE", 64)
    monkeypatch.setattr(spmm, "_in_both_orders", lambda *args: {})  # cuSPARSE
    monkeypatch.setattr(blocked, "_ROUNDS", 1)
    monkeypatch.setattr(blocked, "_CALLS", {True: 1, False: 1})
    case = make()
    assert timing.measure("blocked", "", case, False, 0).ratio > 0
    wrong = replace(case, ours=lambda: tree_map_only(torch.Tensor, lambda x: 1.25 * x, case.ours()))
    with pytest.raises(timing.WrongResult):
        timing.measure("blocked", "", wrong, False, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.experts(24, 16, 16, 4, 2),
        lambda: layers.convolution(
            lambda: device_graphs.of_scipy(sp.random_array((30, 30), density=0.2, rng=0)), 8
        ),
        lambda: pytest.importorskip("jax") and jitted.attention((1, 2, 16, 8), True, "xla"),
    ],
    ids=["experts", "convolution", "jitted"],
)
def test_a_whole_layer_is_timed_only_if_it_is_right(case_of, make):
    case = replace(make(), own_rounds=2)
    assert timing.measure("layers", "", case, False, 0).ratio > 0
    results, seconds = case.ours()
    with pytest.raises(timing.WrongResult):
        timing.measure(
            "layers", "", replace(case, ours=lambda: ([1.5 * x for x in results], seconds)), False, 0
        )
