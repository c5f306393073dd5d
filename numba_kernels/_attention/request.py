"""One call's arguments, checked, with every array seen as (batch, heads, length, dim)."""

import math
import numbers
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _dtypes
from .._runtime import Shape, Tensor, view
from . import sequences
from .functions import Function, function_of
from .mask_plan import MaskPlan

TYPES = (*_dtypes.HALVES, _dtypes.float32, _dtypes.float64)
MAX_DIM, MAX_LENGTH = 256, 2**29  # sums of a few lengths must fit in an int32


@dataclass(frozen=True)
class Settings:
    """All that is not an array. `shape` is (sequences, heads, most queries, most keys)."""

    form: str  # "dense", "varlen" or "paged"
    dtype: np.dtype
    shape: Shape
    scale: float
    top_left: bool
    left: int | None
    right: int | None
    softcap: float | None
    dropout: float
    seed: int  # unless it is among the arrays
    mask: Function | None
    bias: Function | None
    tf32: bool

    @property
    def threshold(self) -> np.uint32:
        return np.uint32(min(round(self.dropout * 2**32), 2**32 - 1))

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


@dataclass
class Request:
    """`given` has the arrays as the caller shaped them, q first."""

    form: str
    given: dict[str, Tensor] = field(default_factory=dict)

    def take_floats(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            if array is not None:
                self.given[name] = tensor = view(name, array)
                if tensor.dtype not in TYPES:
                    raise TypeError(
                        f"{name} is {tensor.dtype}; expected float16, bfloat16, float32 or float64"
                    )

    def take_like(self, shape: Shape, **arrays: Any) -> None:
        self.take_floats(**arrays)
        for name in arrays.keys() & self.given.keys():
            if self.given[name].shape != shape:
                raise ValueError(f"{name} has shape {self.given[name].shape}; expected {shape}")

    def take_integers(self, name: str, array: Any, shape: Shape) -> np.ndarray | None:
        """Gives the values, if they are on the host. -1 in `shape` stands for any length."""
        tensor = view(name, array)
        if tensor.dtype.kind not in "iu" and tensor.size:
            raise TypeError(f"{name} is {tensor.dtype}; expected integers")
        if tensor.ndim != len(shape) or any(
            n not in (-1, m) for n, m in zip(shape, tensor.shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {tensor.shape}; expected {str(shape).replace('-1', 'n')}")
        self.given[name] = tensor
        return tensor.numpy() if tensor.device is None else None

    def four_axes(self, name: str, tensor: Tensor) -> Tensor:
        if name in ("lse", "dlse"):
            tensor = tensor.with_axis(tensor.ndim)
        elif name not in ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "dbias"):
            return tensor
        elif self.form == "varlen" and name != "dbias":
            tensor = tensor.permuted(1, 0, 2)
        elif self.form == "paged" and name in ("k", "v"):
            return tensor.permuted(0, 2, 1, 3)
        return tensor.broadcast_to((1,) * (4 - tensor.ndim) + tensor.shape)

    @property
    def out_shape(self) -> Shape:
        return (*self.given["q"].shape[:-1], self.given["v"].shape[-1])

    @property
    def lse_shape(self) -> Shape:
        return self.out_shape[1::-1] if self.form == "varlen" else self.out_shape[:-1]

    def check_shapes(self) -> Shape:
        """Gives (batch, heads, queries, keys), where for a paged cache keys means the slots of a page."""
        shapes = [self.given[name].shape for name in "qkv"]

        def refuse(expected: str) -> ValueError:
            return ValueError("q has shape {}, k {} and v {}; expected {}".format(*shapes, expected))

        axes = tuple(map(len, shapes))
        if self.form == "dense" and not 2 <= axes[0] == axes[1] == axes[2] <= 4:
            raise refuse("each to be (batch, heads, length, dim), with the same leading axes left out")
        if self.form == "varlen" and axes != (3, 3, 3):
            raise refuse("each to be (tokens, heads, dim)")
        if self.form == "paged" and not (2 <= axes[0] <= 4 == axes[1] == axes[2] and shapes[1][1]):
            raise refuse("q to be (batch, heads, length, dim), and the others (pages, page_size, heads, dim)")
        q, k, v = (self.four_axes(name, self.given[name]).shape for name in "qkv")
        if k[:-1] != v[:-1]:
            raise refuse("k and v to differ only in the last axis")
        if q[3] != k[3]:
            raise refuse("q and k to have the same last axis")
        if q[0] != k[0] and self.form != "paged":
            raise refuse("the same batch size")
        if q[1] % k[1] if k[1] else q[1]:
            raise refuse("q's heads to be a multiple of k's")
        if max(q[3], v[3]) > MAX_DIM:
            raise refuse(f"last axes of at most {MAX_DIM}")
        if max(*q, *k) > MAX_LENGTH or math.prod(q[:3]) >= 2**31 - 2**16:
            raise refuse(f"at most {MAX_LENGTH:,} along each axis, and fewer than 2 ** 31 queries in all")
        return (*q[:3], k[2])

    def take_lengths(self, shape: Shape, **arrays: Any) -> None:
        for name, array in arrays.items():
            if array is not None and (values := self.take_integers(name, array, shape[:1])) is not None:
                sequences.check_lengths_on_host(name, values, shape[2 if name == "q_lengths" else 3])

    def take_offsets(self, shape: Shape, q_offsets: Any, kv_offsets: Any) -> Shape:
        count = -1
        for name, array, tokens in (("q_offsets", q_offsets, shape[2]), ("kv_offsets", kv_offsets, shape[3])):
            values = self.take_integers(name, array, (count,))
            if not (count := self.given[name].size):
                raise ValueError(f"{name} is empty; expected one more offset than there are sequences")
            if values is not None:
                sequences.check_offsets_on_host(name, values, tokens)
        return (count - 1, *shape[1:])

    def take_pages(self, shape: Shape, page_table: Any, kv_lengths: Any, q_lengths: Any) -> Shape:
        if kv_lengths is None:
            raise TypeError("kv_lengths is None; expected each sequence's number of keys")
        table = self.take_integers("page_table", page_table, (shape[0], -1))
        paged = (*shape[:3], min(shape[3] * self.given["page_table"].shape[1], MAX_LENGTH))
        self.take_lengths(paged, q_lengths=q_lengths, kv_lengths=kv_lengths)
        if table is not None and self.given["kv_lengths"].device is None:
            sequences.check_table_on_host(
                table, self.given["kv_lengths"].numpy(), self.given["k"].shape[0], shape[3]
            )
        return paged

    def settings(self, shape: Shape, options: dict[str, Any]) -> Settings:
        """`options` are the keywords that every form of attention has."""
        q, k, v = (self.given[name].dtype for name in "qkv")
        dtype, causal = _dtypes.promote(q, _dtypes.promote(k, v)), options["causal"]
        if not (isinstance(causal, bool | np.bool_) or (isinstance(causal, str) and causal == "top_left")):
            raise ValueError(f"causal is {causal!r}; expected False, True or 'top_left'")
        if options["precision"] not in ("ieee", "tf32"):
            raise ValueError(f"precision is {options['precision']!r}; expected 'ieee' or 'tf32'")
        left, right = _window(options["window"])
        right = 0 if causal else right
        scale = (
            max(self.given["q"].shape[-1], 1) ** -0.5
            if options["scale"] is None
            else _real("scale", options["scale"])
        )
        softcap = None if options["softcap"] is None else _real("softcap", options["softcap"])
        if softcap is not None and softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number, or None")
        self._take_slopes(shape, options["alibi_slopes"])

        mask, mask_args = options["mask"], options["mask_args"]
        if isinstance(mask, MaskPlan):
            mask, mask_args = mask._use(shape, mask_args, self.given if self.form == "dense" else {})
        functions = [
            function_of(
                name,
                value,
                args,
                shape if self.form != "varlen" else None,
                _dtypes.widened(dtype),
                self.given,
            )
            for name, value, args in (
                ("mask", mask, mask_args),
                ("bias", options["bias"], options["bias_args"]),
            )
        ]
        dropout, seed = self._take_dropout(options["dropout"], options["seed"])
        tf32 = options["precision"] == "tf32" and dtype == _dtypes.float32
        band = isinstance(causal, str), left, right
        return Settings(
            self.form, dtype, shape, scale, *band, softcap, dropout, seed, functions[0], functions[1], tf32
        )

    def _take_dropout(self, dropout: Any, seed: Any) -> tuple[float, int]:
        if not 0 <= (share := _real("dropout", dropout)) <= 1:
            raise ValueError(f"dropout is {dropout}; expected 0 to 1")
        if not share:
            return share, 0
        if isinstance(seed, numbers.Integral) and int(seed) >= 0:
            return share, int(seed)
        if hasattr(seed, "shape") and not isinstance(seed, np.generic):
            self.given["seed"] = tensor = view("seed", seed)
            if tensor.dtype == _dtypes.int64 and tensor.size == 1:
                return share, 0
            seed = f"{tensor.dtype} of shape {tensor.shape}"
        expected = "an integer of 0 or more, or an int64 array of one element"
        raise ValueError(f"seed is {seed}; with dropout, expected {expected}")

    def _take_slopes(self, shape: Shape, slopes: Any) -> None:
        self.take_floats(alibi_slopes=slopes)
        if slopes is not None and (found := self.given["alibi_slopes"].shape) not in (shape[1:2], shape[:2]):
            raise ValueError(f"alibi_slopes has shape {found}; expected {shape[1:2]} or {shape[:2]}")


def _real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(value)


def _window(window: Any) -> tuple[int | None, int | None]:
    try:
        left, right = (
            None if side is None else operator.index(side)
            for side in ((None, None) if window is None else window)
        )
    except (TypeError, ValueError):
        raise TypeError(f"window is {window!r}; expected (left, right), each an integer or None") from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window!r}; expected sides of 0 or more, or None for no bound")
    left, right = (None if side is None or side >= 2 * MAX_LENGTH else side for side in (left, right))
    return left, right


def seed_words(seed: Any) -> np.ndarray:
    """On the host: an integer, or an array of one, folded into two rows of one uint32."""
    number, folded = int(np.asarray(seed).item()), 0
    for shift in range(0, max(number.bit_length(), 1), 64):
        folded ^= (number >> shift) % 2**64
    return np.array([[folded % 2**32], [folded >> 32]], np.uint32)
