"""The client's side of attention: the checks, the chunks, and which pairs of them get a task."""

from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from .. import _dtypes
from .._attention.request import Request
from .._compiler import ceil_div
from . import blocks, positions
from .attention_tasks import Rules, attention_block, merge_parts, sink_part
from .graph import Graph
from .operands import Operand, dense, is_chunked, refuse_lazy, stand_in
from .spans import Spans, between, choose, even, slices

_LENGTH, _ROWS = 4096, 2**17  # by default, the most tokens in a chunk; and times its heads and batch entries


def _check(arguments: dict[str, Any]) -> Request:
    """The one-process checks."""
    for name in ("alibi_slopes", "sinks", "q_lengths", "kv_lengths"):
        refuse_lazy(name, arguments[name], "an array in memory")
    for name in ("mask_args", "bias_args"):
        for n, arg in enumerate(arguments[name] if isinstance(arguments[name], tuple | list) else ()):
            refuse_lazy(f"{name}[{n}]", arg, "a number or an array in memory, since each task needs it whole")
    options = {name: stand_in(value) for name, value in arguments.items()}
    return Request("dense", {**options, "dropout": 0, "seed": None})


class ChunkedAttention:
    """A call's checked operands, and the tasks for any chunk of its queries."""

    def __init__(self, graph: Graph, arguments: dict[str, Any]) -> None:
        self.graph = graph
        for name in "qkv":
            if arguments[name] is None:
                raise TypeError(f"{name} is None; expected an array")
        self.q, self.k, self.v = (dense(graph, name, arguments[name]) for name in "qkv")
        self.arrays: dict[str, Operand] = {}  # the mask and the bias, unless they are functions
        for name in ("mask", "bias"):
            if is_chunked(arguments[name]):
                self.arrays[name] = dense(graph, name, arguments[name])
            else:
                refuse_lazy(name, arguments[name], "a function, an array in memory, or a dask array")
        self.request = _check(arguments)
        batch, heads, queries, keys = self.request.shape
        self.dtype = _dtypes.widened(self.request.dtype)
        self.group = heads // (1, *self.k.shape)[-3] if heads else 1
        self.lengths = [
            self._host(name).tolist() if name in self.request.given else [length] * batch
            for name, length in (("q_lengths", queries), ("kv_lengths", keys))
        ]
        self.slopes = None
        if "alibi_slopes" in self.request.given:
            self.slopes = np.broadcast_to(self._host("alibi_slopes").astype(self.dtype), (batch, heads))
        self.sinks = self._host("sinks").astype(self.dtype) if "sinks" in self.request.given else None
        self.args: dict[str, list[Any]] = {}  # of those that are functions
        (mask, mask_count), (bias, bias_count) = self._take("mask"), self._take("bias")
        if self.slopes is not None:
            plain: Any = positions.read_bias if bias_count else positions.no_bias
            bias = positions.with_alibi(bias or plain, bias_count, self.dtype)
        options = {name: arguments[name] for name in ("softcap", "precision")}
        self.rules = Rules(self.dtype, {**options, "scale": self.request.scale}, mask, bias, mask_count)

    def _host(self, name: str) -> np.ndarray:
        return blocks.on_host(name, self.request.given[name]).numpy()

    def _take(self, name: str) -> tuple[Any, int]:
        """The mask or the bias as a function for chunks, if it is one; and the extras that it needs."""
        if (function := getattr(self.request, name)) is None:
            return None, 0
        if function.is_array:
            if name not in self.arrays:
                self.arrays[name] = dense(self.graph, name, self._host(name), broadcasts=True)
            return None, 1
        self.args[name] = [
            self.graph.data(self._host(arg).copy()) if isinstance(arg, str) else arg for arg in function.args
        ]
        return positions.at_corner(function), 4 + len(function.args)

    def _wishes(self, axis: int, size: int) -> list[Spans]:
        """Along an axis of the scores, counted from the last."""
        length = self.request.shape[axis]
        found = [(array, axis) for array in self.arrays.values()]
        found += [(self.q, axis)] if axis != -1 else []
        found += [(x, min(axis, -2)) for x in (self.k, self.v)] if axis != -2 else []
        wishes = [[range(length)]]
        for operand, own in found:
            step = self.group if axis == -3 and operand in (self.k, self.v) else 1
            if len(operand.shape) >= -own and operand.shape[own] * step == length:
                wish = operand.wish(own, ceil_div(size, step))
                wishes.append([range(span.start * step, span.stop * step) for span in wish])
        return wishes

    def grid(self, chunks: int | None) -> list[Spans]:
        """The spans of batch entries, heads, queries and keys."""
        shape, group = self.request.shape, self.group
        queries, keys = (choose(shape[axis], chunks, *self._wishes(axis, _LENGTH)) for axis in (-2, -1))
        members = max(_ROWS // max(*map(len, queries + keys), 1), 1)
        heads = choose(shape[1], None, even(shape[1], members), *self._wishes(-3, members))
        # A task's heads lie within one group, or are whole groups.
        inner = [(ceil_div(span.start, group) * group, span.stop // group * group) for span in heads]
        cuts = [cut for span, pair in zip(heads, inner, strict=True) for cut in pair if cut in span]
        heads = between([*(span.start for span in heads), *cuts], shape[1])
        members = max(members // max(*map(len, heads), 1), 1)
        batch = choose(shape[0], None, even(shape[0], members), *self._wishes(-4, members))
        # Its batch entries have the same lengths, and so the same band.
        lengths = list(zip(*self.lengths, strict=True))
        cuts = [n for n in range(1, shape[0]) if lengths[n] != lengths[n - 1]]
        return [between([*(span.start for span in batch), *cuts], shape[0]), heads, queries, keys]

    def merged(self, keys: Spans, batch: range, heads: range, rows: range) -> TaskRef | None:
        """A chunk of queries over all the keys. None if it sees neither a key nor a sink."""
        if not (batch and heads):
            return None
        parts = [self._part(batch, heads, rows, cols) for cols in keys]
        if self.sinks is not None and (used := self.lengths[0][batch.start] - rows.start) > 0:
            shape = len(batch), len(heads), len(rows), self.v.shape[-1]
            parts.append(self.graph.task(sink_part, self.sinks[heads.start : heads.stop].copy(), shape, used))
        return self.graph.tree(merge_parts, [part for part in parts if part is not None])

    def _part(self, batch: range, heads: range, rows: range, cols: range) -> TaskRef | None:
        request, spans = self.request, (batch, heads, rows, cols)
        queries, keys = (lengths[batch.start] for lengths in self.lengths)
        shift = rows.start - cols.start + (0 if request.top_left else keys - queries)
        used = min(rows.stop, queries) - rows.start, min(cols.stop, keys) - cols.start
        if (band := positions.band_of(*used, shift, request.left, request.right)) is None:
            return None
        key_heads = range(heads.start // self.group, ceil_div(heads.stop, self.group))
        inputs = [
            x.block(*(batch, of_heads, tokens, range(x.shape[-1]))[-len(x.shape) :])
            for x, of_heads, tokens in (
                (self.q, heads, rows),
                (self.k, key_heads, cols),
                (self.v, key_heads, cols),
            )
        ]
        extras: list[Any] = []
        for name in ("mask", "bias"):
            if name in self.args:
                extras += [*(span.start for span in spans), *self.args[name]]
            elif array := self.arrays.get(name):
                own = zip(array.shape, spans[4 - len(array.shape) :], strict=True)
                extras.append(array.block(*(range(1) if length == 1 else span for length, span in own)))
        slopes = None if self.slopes is None else self.slopes[slices((batch, heads))].copy()
        return self.graph.task(attention_block, self.rules, band, slopes, *inputs, *extras)
