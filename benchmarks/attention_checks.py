"""Checks of attention that stay quick for huge problems. Arrays are (batch, heads, length, dim)."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCORES, _MOST_PARTS = 2**27, 8
Hides = Callable[[Tensor, Tensor], Tensor]


class Part(NamedTuple):
    """A piece of the problem that depends on no other."""

    batch: int
    kv_head: int
    tokens: slice = slice(None)


def later_keys(i: Tensor, j: Tensor) -> Tensor:
    return j > i


def some_parts(q: Tensor, k: Tensor) -> list[Part]:
    """The last one, and as many others as are cheap."""
    batch, kv_heads, keys, _ = k.shape
    last, scores = batch * kv_heads - 1, q.shape[1] // kv_heads * q.shape[2] * keys
    others = random.Random(0).sample(range(last), min(last, _MOST_PARTS - 1, _SCORES // scores))
    return [Part(*divmod(number, kv_heads)) for number in (last, *others)]


def plain(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, hidden: Tensor | None = None
) -> Tensor:
    """In the inputs' type, with the scores stored."""
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores if bias is None else scores + bias
    return (scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)).softmax(-1) @ v


def require_within_twice(name: str, result: Tensor, in_plain: Tensor, exact: Tensor) -> None:
    error, allowed = (result - exact).abs().max(), 2 * (in_plain - exact).abs().max()
    if not error <= allowed:
        raise AssertionError(f"{name}'s largest error is {error:.3g}; twice plain PyTorch's is {allowed:.3g}")


def require_alike(result: Tensor, ours: Tensor) -> None:
    """Loose, but over every row: it finds a tile that either side has left out."""
    apart, size = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (result - ours, ours))
    if count := int((~(apart <= (size + size.square().mean().sqrt()) / 4)).sum()):
        raise AssertionError(f"{count} of {apart.numel()} rows differ from ours")


class Checks:
    """Holds our results to float64 in `parts`, and then each peer's to ours everywhere.

    `names` says what the results are, among "out", "dq", "dk" and "dv". `as_four_axes` views each of them.
    """

    def __init__(
        self,
        names: Sequence[str],
        inputs: Sequence[Tensor],
        dout: Tensor | None,
        hides: Hides | None,
        parts: list[Part] | None = None,
        as_four_axes: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self._names, self._hides, self._as_four_axes = names, hides, as_four_axes
        self._arrays = {name: as_four_axes(x) for name, x in zip("qkv", inputs, strict=True)}
        self._arrays |= {} if dout is None else {"dout": as_four_axes(dout)}
        q, k = self._arrays["q"], self._arrays["k"]
        self._group, self._parts = q.shape[1] // k.shape[1], parts or some_parts(q, k)

    def ours(self, results: Any) -> None:
        self._ours = self._named(results)
        plains, exacts = (
            [self._reference(part, dtype) for part in self._parts]
            for dtype in (self._arrays["q"].dtype, torch.float64)
        )
        for name, result in self._ours.items():
            found = [self._cut(name, result, part) for part in self._parts]
            pieces = found, [each[name] for each in plains], [each[name] for each in exacts]
            require_within_twice(name, *(torch.cat([x.flatten() for x in each]) for each in pieces))

    def peer(self, results: Any) -> None:
        for name, result in self._named(results).items():
            require_alike(result, self._ours[name])

    def _named(self, results: Any) -> dict[str, Tensor]:
        results = [results] if isinstance(results, Tensor) else results
        return {name: self._as_four_axes(x.detach()) for name, x in zip(self._names, results, strict=True)}

    def _cut(self, name: str, array: Tensor, part: Part) -> Tensor:
        heads = 1 if name in ("k", "v", "dk", "dv") else self._group
        return array[part.batch, part.kv_head * heads : (part.kv_head + 1) * heads, part.tokens]

    def _reference(self, part: Part, dtype: torch.dtype) -> dict[str, Tensor]:
        q, k, v, *dout = (self._cut(name, x, part).detach().to(dtype) for name, x in self._arrays.items())
        i, j = (torch.arange(x.shape[1], device=x.device) for x in (q, k))
        hidden = self._hides(i[:, None], j) if self._hides else None
        found, step = [], max(1, _SCORES // (len(i) * len(j)))
        for first in range(0, len(q), step):
            leaves = [x.detach().requires_grad_(bool(dout)) for x in (q[first : first + step], k, v)]
            out = plain(leaves[0], leaves[1], leaves[2], hidden=hidden)
            gradients = torch.autograd.grad(out, leaves, dout[0][first : first + step]) if dout else ()
            found.append((out.detach(), *gradients))
        whole = dict(zip(("out", "dq", "dk", "dv"), map(torch.cat, zip(*found, strict=True)), strict=False))
        return {name: x.sum(0, keepdim=True) if name in ("dk", "dv") else x for name, x in whole.items()}
