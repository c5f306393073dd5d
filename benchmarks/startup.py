"""The import, and each operation's first call in a new process, with an empty cache and a filled one."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numba_kernels as nk

from .timing import Case, Suite, require

_PROGRAM = """
import json, time
import numpy as np, scipy.sparse as sp
import numba_kernels as nk
x, qkv = np.ones((2048, 512), np.float16), np.ones((8, 16, 256, 128), np.float16)
full = sp.csr_array(np.ones((128, 128), np.float32))
{setup}
start = time.perf_counter()
value = {call}
print(json.dumps([float(value), time.perf_counter() - start]))
"""
_CALLS = {  # each gives 1
    "matmul": "nk.matmul(x, x.T)[0, 0] / 512",
    "attention": "nk.attention(qkv, qkv, qkv)[0, 0, 0, 0]",
    "spmm": "nk.spmm(nk.BlockedEll(x[:64, :64], [[0]], (64, 2048), 64), x)[0, 0] / 64",
    "masked_spgemm": "nk.masked_spgemm(full, full, full).data[0] / 128",
}
_WEIGHT = """
import torch
rows, weight = torch.ones(2, 4096, 4096, dtype=torch.float16, device="cuda")
torch.cuda.synchronize()
"""
_EVERY_ROW_COUNT = "sum(nk.matmul(rows[:m], weight.T)[-1, -1].item() for m in range(1, 4097)) / 4096**2"


def _run(call: str, folder: str, setup: str = "") -> Any:
    environment = {**os.environ, "NUMBA_KERNELS_CACHE_DIR": folder}
    program = _PROGRAM.format(setup=setup, call=call)
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))


def _check(value: float) -> None:
    if value != 1:
        raise AssertionError(f"the result is {value}; expected 1")


def _import(module: str) -> tuple[bool, float]:
    program = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    return done.returncode == 0, float(done.stdout or 0)


def startup(data: Path | None) -> Suite:
    peers: dict[str, Any] = {"import numba.cuda": partial(_import, "numba.cuda")}
    yield "import", partial(Case, partial(_import, "numba_kernels"), peers, require, own_rounds=7)
    for name, call in _CALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            case = partial(Case, partial(_run, call, folder), {}, _check, own_rounds=1)
            yield f"{name}, first process", case
            yield f"{name}, second process", partial(_second, case, call, folder)
    if nk.info()["backend"] == "cuda":
        with tempfile.TemporaryDirectory() as folder:
            name = "matmul, every row count from 1 to 4096 against one float16 weight of 4096 x 4096"
            yield (
                name,
                partial(Case, partial(_run, _EVERY_ROW_COUNT, folder, _WEIGHT), {}, _check, own_rounds=1),
            )


def _second(case: Any, call: str, folder: str) -> Case:
    if not os.listdir(folder):  # the row before was left out
        _run(call, folder)
    return case()
