"""Attention on the CPU: the same online softmax, over tiles that NumPy's BLAS multiplies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes, _runtime
from .._compiler import around
from .._runtime import Tensor, in_parallel
from . import sequences
from .functions import Function, tile_loop
from .kernels.scores import position_hash, spread_seed
from .request import Request, seed_rows

_QUERIES, _KEYS = 128, 512  # a tile of scores that stays in the cache


@dataclass
class _Sequence:
    """Some key heads of one sequence, and their query heads. Scores are (key heads, group, queries, keys)."""

    request: Request
    arrays: dict[str, np.ndarray]
    functions: dict[str, Any]
    batch: int
    key_heads: slice
    queries: range  # where they lie in q
    keys: range

    def __post_init__(self) -> None:
        self.dtype = _dtypes.widened(self.request.dtype)
        self.entry = 0 if self.request.packs_queries else self.batch
        self.group = self.request.shape[1] // self.arrays["k"].shape[1]
        self.heads = slice(self.key_heads.start * self.group, self.key_heads.stop * self.group)
        self.shift = 0 if self.request.top_left else len(self.keys) - len(self.queries)

    def grouped(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array) // self.group, self.group, *array.shape[1:])

    def at_queries(self, name: str, rows: range) -> np.ndarray:
        """A view, (heads, queries, dim)."""
        return self.arrays[name][
            self.entry, self.heads, self.queries.start + rows.start : self.queries.start + rows.stop
        ]

    def _factor(self, name: str, array: np.ndarray) -> np.ndarray:
        rounds = self.request.tf32 and name in ("q", "k", "v", "dout")
        return _dtypes.round_to_tf32(array) if rounds else array.astype(self.dtype, copy=False)

    def of_queries(self, name: str, rows: range) -> np.ndarray:
        return self.grouped(self._factor(name, self.at_queries(name, rows)))

    def of_keys(self, name: str, cols: range) -> np.ndarray:
        if self.request.form == "paged":
            page, slot = np.divmod(np.array(cols), self.arrays[name].shape[2])
            found = self.arrays[name][
                self.arrays["page_table"][self.batch, page], self.key_heads, slot
            ].swapaxes(0, 1)
        else:
            found = self.arrays[name][
                self.entry, self.key_heads, self.keys.start + cols.start : self.keys.start + cols.stop
            ]
        return self._factor(name, found)[:, None]

    def sinks(self) -> np.ndarray:
        """Shaped to broadcast against the scores."""
        return self.grouped(self.arrays["sinks"][self.heads].astype(self.dtype))[..., None, None]

    def row_tiles(self) -> list[range]:
        return [
            range(len(self.queries))[first : first + _QUERIES]
            for first in range(0, len(self.queries), _QUERIES)
        ]

    def _evaluate(self, name: str, rows: range, cols: range) -> np.ndarray:
        source = self.functions[name]
        if isinstance(source, np.ndarray):
            return self.grouped(
                source[self.batch, self.heads, rows.start : rows.stop, cols.start : cols.stop]
            )
        function, loop, args = source
        out = np.empty((self.heads.stop - self.heads.start, len(rows), len(cols)), function.result)
        try:
            loop(out, self.batch, self.heads.start, rows.start, cols.start, args)
        except IndexError as error:
            raise function.blame(error) from None
        return self.grouped(out)

    def tiles(self, q: np.ndarray, rows: range) -> Iterator[tuple[range, np.ndarray, Any, Any]]:
        """For each tile that is not hidden: its keys, scores, softcap slopes and dropout factors."""
        request, number = self.request, self.dtype.type
        left, right = (math.inf if side is None else side for side in (request.left, request.right))
        start, stop = (
            max(rows.start + self.shift - left, 0),
            min(rows.stop + self.shift + right, len(self.keys)),
        )
        for first in range(int(start), int(stop), _KEYS):
            cols = range(first, min(first + _KEYS, int(stop)))
            keeps: Any = self._evaluate("mask", rows, cols) if request.mask else None
            if keeps is not None and not keeps.any():
                continue
            ahead = np.array(cols, np.int32) - np.array(rows, np.int32)[:, None] - self.shift
            scores, slopes = q @ self.of_keys("k", cols).mT, None
            scores *= number(request.scale)
            if request.softcap:
                capped = np.tanh(scores / number(request.softcap))
                scores, slopes = number(request.softcap) * capped, 1 - capped * capped
            if "alibi_slopes" in self.arrays:
                slope = np.broadcast_to(self.arrays["alibi_slopes"], request.shape[:2])[
                    self.batch, self.heads
                ]
                scores -= self.grouped(slope.astype(number))[..., None, None] * abs(ahead).astype(number)
            if request.bias:
                scores += self._evaluate("bias", rows, cols).astype(number, copy=False)
            if ahead[-1, 0] < -left or ahead[0, -1] > right:
                np.copyto(scores, -np.inf, where=(ahead < -left) | (ahead > right))
            if keeps is not None:
                np.copyto(scores, -np.inf, where=~keeps)
            yield cols, scores, slopes, self._dropout(rows, cols) if request.dropout else None

    def _dropout(self, rows: range, cols: range) -> np.ndarray:
        axes = (
            np.array(axis, np.uint32)
            for axis in ([self.batch], range(self.heads.start, self.heads.stop), rows, cols)
        )
        bits = position_hash(
            spread_seed(seed_rows(self.arrays.get("seed", self.request.seed))), *np.ix_(*axes)
        )[0]
        return self.grouped((bits >= self.request.threshold) * self.dtype.type(self.request.kept_scale))


def _extents(request: Request, arrays: dict[str, np.ndarray]) -> list[tuple[range, range]]:
    """Each sequence's queries and keys. What was on the GPU has not been checked yet."""
    sides = []
    for side, most in (("q", request.shape[2]), ("kv", request.shape[3])):
        if (offsets := arrays.get(f"{side}_offsets")) is not None:
            _runtime.check_offsets_on_host(f"{side}_offsets", offsets, most)
            sides.append(list(map(range, offsets[:-1], offsets[1:])))
        else:
            lengths = arrays.get(f"{side}_lengths", np.full(request.shape[0], most))
            _runtime.check_lengths_on_host(f"{side}_lengths", lengths, most)
            sides.append(list(map(range, lengths)))
    if request.form == "paged":
        sequences.check_table_on_host(arrays["page_table"], arrays["kv_lengths"], *arrays["k"].shape[::2])
    return list(zip(*sides, strict=True))


def _source(function: Function, tensors: dict[str, Tensor], request: Request) -> Any:
    values = function.values(tensors, request.shape)
    if function.is_array:
        return values[0].numpy()
    args = tuple(
        v if isinstance(v, np.generic) else v.numpy().astype(_dtypes.widened(v.dtype), copy=False)
        for v in values
    )
    return function.compiled, around(tile_loop, function.compiled, 0, 0, 0, 0, *args), args


def _sequences(request: Request, tensors: dict[str, Tensor]) -> list[_Sequence]:
    arrays, (_, key_heads, _, dim) = (
        {name: tensor.numpy() for name, tensor in tensors.items()},
        tensors["k"].shape,
    )
    chosen = {"mask": request.mask, "bias": request.bias}
    functions = {name: _source(function, tensors, request) for name, function in chosen.items() if function}
    per_head = (min(request.shape[2], _QUERIES) * request.shape[1] // max(key_heads, 1) + dim // 4) * min(
        request.shape[3], _KEYS
    )
    together = max(_QUERIES * _KEYS // max(per_head, 1), 1)  # short heads share a tile
    return [
        _Sequence(request, arrays, functions, batch, slice(first, min(first + together, key_heads)), *extent)
        for batch, extent in enumerate(_extents(request, arrays))
        for first in range(0, key_heads if request.shape[1] else 0, together)
    ]


def _clear(tensors: dict[str, Tensor], **values: float) -> None:
    for name in values.keys() & tensors.keys():
        tensors[name].numpy()[...] = values[name]


def _run(name: str, items: list[Any], work: Any, serial: bool = False) -> None:
    def some(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            for item in items[start:stop]:
                work(*item)

    in_parallel(name, len(items), some, grain=len(items) + 1 if serial else 1)


def forward(request: Request, tensors: dict[str, Tensor]) -> None:
    items = [(sequence, rows) for sequence in _sequences(request, tensors) for rows in sequence.row_tiles()]
    _clear(tensors, out=0, lse=-np.inf)
    _run("attention_cpu", items, _attend)


def _attend(sequence: _Sequence, rows: range) -> None:
    q, out = sequence.of_queries("q", rows), sequence.at_queries("out", rows)
    highest = np.full((*q.shape[:3], 1), -np.inf, q.dtype)
    total, acc = np.zeros_like(highest), np.zeros((*q.shape[:3], out.shape[2]), q.dtype)
    if "sinks" in sequence.arrays:
        highest[...], total[...] = sequence.sinks(), 1
    for cols, scores, _, kept in sequence.tiles(q, rows):
        previous, highest = highest, np.maximum(highest, scores.max(-1, keepdims=True))
        reference = np.where(highest == -np.inf, 0, highest)
        fade, weights = np.exp(previous - reference), np.exp(scores - reference, out=scores)
        total = total * fade + weights.sum(-1, keepdims=True)
        acc = acc * fade + (weights if kept is None else weights * kept) @ sequence.of_keys("v", cols)
    out[...] = np.where(total == 0, 0, acc / total).reshape(out.shape)
    if "lse" in sequence.arrays:
        sequence.at_queries("lse", rows)[...] = (highest + np.log(total)).reshape(len(out), -1, 1)


def backward(request: Request, tensors: dict[str, Tensor]) -> None:
    items, dbias = _sequences(request, tensors), tensors.get("dbias")
    sums = dbias and np.zeros(dbias.shape, _dtypes.widened(request.dtype))
    _clear(tensors, dq=0, dk=0, dv=0)
    dsinks = np.zeros(request.shape[:2]) if "dsinks" in tensors else None
    work = [(item, sums, dsinks) for item in items]
    _run("attention_backward_cpu", work, _differentiate, serial=dbias is not None)
    if dbias:
        dbias.numpy()[...] = sums
    if dsinks is not None:
        tensors["dsinks"].numpy()[...] = dsinks.sum(0)


def _differentiate(sequence: _Sequence, dbias: np.ndarray | None, dsinks: np.ndarray | None) -> None:
    keys, scale = sequence.keys, sequence.dtype.type(sequence.request.scale)
    targets = [
        sequence.arrays[name][sequence.entry, sequence.key_heads, keys.start : keys.stop]
        for name in ("dk", "dv")
    ]
    dk, dv = (np.zeros(target.shape, sequence.dtype) for target in targets)
    for rows in sequence.row_tiles():
        q, dout, out, lse = (sequence.of_queries(name, rows) for name in ("q", "dout", "out", "lse"))
        delta = (dout * out).sum(-1, keepdims=True)
        delta -= sequence.of_queries("dlse", rows) if "dlse" in sequence.arrays else 0
        lse, delta, dq = (
            np.where(lse == -np.inf, np.inf, lse),
            np.where(lse == -np.inf, 0, delta),
            np.zeros_like(q),
        )
        if dsinks is not None:
            shares = np.exp(np.minimum(sequence.sinks() - lse, 0)) * delta
            dsinks[sequence.batch, sequence.heads] -= shares.sum((2, 3), np.float64).ravel()
        for cols, scores, slopes, kept in sequence.tiles(q, rows):
            weights, dp = np.exp(np.minimum(scores - lse, 0)), dout @ sequence.of_keys("v", cols).mT
            ds = weights * ((dp if kept is None else dp * kept) - delta)
            if dbias is not None:
                places: Any = (range(sequence.batch, sequence.batch + 1), sequence.heads, rows, cols)
                axes = tuple(axis for axis in range(4) if dbias.shape[axis] == 1)
                where = tuple(
                    slice(None) if axis in axes else slice(p.start, p.stop) for axis, p in enumerate(places)
                )
                dbias[where] += ds.reshape(1, -1, *ds.shape[2:]).sum(axes, keepdims=True)
            ds = ds if slopes is None else ds * slopes
            dq += ds @ sequence.of_keys("k", cols)
            dk[:, cols.start : cols.stop] += (ds.mT @ q).sum(1)
            dv[:, cols.start : cols.stop] += ((weights if kept is None else weights * kept).mT @ dout).sum(1)
        target = sequence.at_queries("dq", rows)
        target[...] = (dq * scale).reshape(target.shape)
    targets[0][...], targets[1][...] = dk * scale, dv
