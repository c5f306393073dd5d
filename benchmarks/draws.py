"""Problems as programs send them, drawn from a seed.

Results from different runs are compared seed by seed, so the order of the random numbers must not change.
"""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

_HEADS = (8, 8), (12, 12), (16, 16), (32, 32), (14, 2), (16, 2), (16, 4), (28, 4), (32, 8), (64, 8), (48, 1)

_LAYER_WIDTHS = 2048, 2560, 3072, 3584, 4096, 4864, 5120, 8192, 11008, 14336, 18944


class Blocked(NamedTuple):
    """A float16 Blocked-ELL matrix times a dense one."""

    size: int
    rows: int
    inner: int
    share: float  # of each block row's blocks that is kept
    cols: int

    def __str__(self) -> str:
        return f"block {self.size}, {self.rows}x{self.inner}, {self.share:.1%} kept, {self.cols} columns"


class Attention(NamedTuple):
    family: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    causal: bool
    has_backward: bool

    def __str__(self) -> str:
        sizes = f"B{self.batch} H{self.heads}/{self.kv_heads} L{self.queries}x{self.keys} D{self.dim}"
        return sizes + f"/{self.value_dim}" * (self.value_dim != self.dim) + " causal" * self.causal


class Packed(NamedTuple):
    """Causal documents, in bfloat16."""

    heads: int
    kv_heads: int
    dim: int
    lengths: list[int]

    def __str__(self) -> str:
        return f"H{self.heads}/{self.kv_heads} D{self.dim}, {len(self.lengths)} of up to {max(self.lengths)}"


def between(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    """Evenly spread on a logarithmic scale."""
    return max(step, round(math.exp(rng.uniform(math.log(low), math.log(high))) / step) * step)


def attention(seed: int, each: int) -> Iterator[Attention]:
    rng = random.Random(seed)
    for _ in range(each):
        heads, dims = rng.choice(_HEADS), rng.choice([(64, 64), (128, 128), (128, 128)])
        length = between(rng, 512, 16384)
        any_dims = rng.choice([dims, dims, (80, 80), (96, 96), (192, 128), (256, 256)])
        batch = between(rng, 1, 32768 // length)
        yield Attention("training", "bfloat16", batch, *heads, length, length, *any_dims, True, True)

        queries, width = between(rng, 49, 4096), rng.choice([32, 40, 64, 72, 80, 160])
        count, keys = rng.choice([8, 12, 16]), rng.choice([queries, queries, 77])
        batch = between(rng, 2, 65536 // queries)
        yield Attention("vision", "float16", batch, count, count, queries, keys, width, width, False, True)

        keys, batch, queries = between(rng, 2048, 65536), between(rng, 1, 4), between(rng, 2, 512)
        yield Attention("chunk", "bfloat16", batch, *heads, queries, keys, *dims, False, False)
        batch = between(rng, 1, 262144 // keys)
        yield Attention("decode", "bfloat16", batch, *heads, 1, keys, *dims, False, False)

        length, batch, causal = between(rng, 256, 4096), between(rng, 1, 8), rng.random() < 0.5
        yield Attention("float32", "float32", batch, count, count, length, length, *dims, causal, True)


def packed(seed: int, each: int) -> Iterator[Packed]:
    """Each has about 32,768 tokens."""
    rng = random.Random(seed)
    for _ in range(each):
        typical, lengths = between(rng, 128, 4096), list[int]()
        while sum(lengths) < 32768:
            lengths.append(min(16384, 1 + int(rng.lognormvariate(math.log(typical), 0.9))))
        yield Packed(*rng.choice(_HEADS), rng.choice([64, 128, 128]), lengths)


def prefill(seed: int, each: int, shortest: int = 512) -> Iterator[Attention]:
    """Each four have D 64 and 128, causal and not."""
    rng = random.Random(seed)
    for number in range(each):
        heads, length, dim = rng.choice(_HEADS), between(rng, shortest, 16384), 128 >> number % 2
        batch, causal = between(rng, 1, 32768 // length), number % 4 < 2
        yield Attention("prefill", "bfloat16", batch, *heads, length, length, dim, dim, causal, True)


def documents(seed: int, tokens: int) -> list[int]:
    """Lengths of 256 to 4096 that add up to `tokens`; the last is what is left."""
    rng, lengths = random.Random(seed), list[int]()
    while left := tokens - sum(lengths):
        lengths.append(min(left, between(rng, 256, 4096)))
    return lengths


def blocked(seed: int, each: int) -> Iterator[Blocked]:
    """`each` problems for each of four block sizes."""
    rng = random.Random(seed)
    for _ in range(each):
        for size in 16, 32, 64, 128:
            rows, inner = (rng.choice(_LAYER_WIDTHS) for _ in range(2))
            yield Blocked(size, rows, inner, between(rng, 15, 500) / 1000, between(rng, 16, 8192, 8))
