"""Problems as programs send them, drawn from a seed.

Results from different runs are compared seed by seed, so the order of the random numbers must not change.
"""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

WIDTHS = 384, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 4864, 5120, 8192, 11008, 14336, 18944
_HEADS = (8, 8), (12, 12), (16, 16), (32, 32), (14, 2), (16, 2), (16, 4), (28, 4), (32, 8), (64, 8), (48, 1)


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


class Matmul(NamedTuple):
    family: str
    dtype: str
    a: tuple[int, ...]
    b: tuple[int, ...]
    order: str  # "T" for a factor that is stored by columns

    def __str__(self) -> str:
        return f"{self.dtype} {'x'.join(map(str, self.a))} @ {'x'.join(map(str, self.b))} {self.order}"


class Experts(NamedTuple):
    """In bfloat16."""

    k: int
    n: int
    counts: list[int]  # of each expert's rows

    def __str__(self) -> str:
        return f"{len(self.counts)} of {self.k}x{self.n}, {sum(self.counts)} rows"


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


def matmul(seed: int, each: int) -> Iterator[Matmul]:
    rng = random.Random(seed)
    for _ in range(each):
        k, n, order = rng.choice(WIDTHS), rng.choice(WIDTHS), rng.choice(["NN", "NT", "TN", "TT"])
        half, wide = rng.choice(["bfloat16", "float16"]), rng.choice(["float32", "float64"])
        batch = between(rng, 1, 256)
        yield Matmul("layer", half, (batch, between(rng, 1, 16384 // batch), k), (k, n), "NT")
        tokens = between(rng, 512, 32768)
        yield Matmul("weight gradient", half, (n, tokens), (tokens, k), "TN")

        m, n, k = (between(rng, 128, 8192, 8) for _ in range(3))
        yield Matmul("any 16-bit", half, (m, k), (k, n), order)
        m, n, k = (between(rng, 128, 4096) for _ in range(3))
        yield Matmul("any wide", rng.choice([wide, wide, "complex64", "complex128"]), (m, k), (k, n), order)

        m, k = between(rng, 1000, 16384), between(rng, 1000, 16384)
        a, b = rng.choice([((m, k), (k,)), ((k,), (k, m)), ((m * 1000,), (m * 1000,))])
        yield Matmul("vector", rng.choice([half, wide]), a, b, "NN")
        rows, k, n = between(rng, 10**5, 2 * 10**6), between(rng, 3, 128), between(rng, 3, 128)
        yield Matmul("tall", wide, *rng.choice([((rows, k), (k, n), "NN"), ((n, rows), (rows, k), "TN")]))
        batch, m, n = between(rng, 1000, 50000), between(rng, 2, 64), between(rng, 1, 64)
        yield Matmul("many small", rng.choice([half, wide]), (batch, m, m), (batch, m, n), "NN")


def experts(seed: int, each: int) -> Iterator[Experts]:
    rng = random.Random(seed)
    models = (8, 4096, 14336), (32, 2880, 5760), (64, 2048, 2816), (128, 2048, 1536), (128, 768, 2048)
    for _ in range(each):
        count, k, n = rng.choice(models)
        shares = [rng.gammavariate(2, 1) for _ in range(count)]
        chosen = rng.choices(range(count), shares, k=between(rng, 256, 65536))
        yield Experts(k, n, [chosen.count(expert) for expert in range(count)])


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
