"""One call's arguments, checked."""

import math
import numbers
from typing import Any

import numpy as np

from .. import _dtypes, _runtime
from .._runtime import Shape, Tensor, as_float, as_index, as_uint32, check_values, maximum, minimum, view
from . import sequences
from .functions import function_of
from .mask_plan import MaskPlan

TYPES = (*_dtypes.HALVES, _dtypes.float32, _dtypes.float64)
MAX_DIM, MAX_LENGTH = 256, 2**29  # sums of a few lengths must fit in an int32


class Request:
    """`given` has the arrays as the caller shaped them, q first. The other attributes are the options.

    `form` is "dense", "varlen" or "paged", and `arguments` are those of its public call, by name.
    `shape` is (sequences, heads, most queries, most keys). With `packs_queries`, q is (tokens, heads, dim),
    and any one sequence may have all the tokens.
    """

    def __init__(self, form: str, arguments: dict[str, Any]) -> None:
        self.form, self.given = form, dict[str, Tensor]()
        self.packs_queries = form == "varlen" or arguments.get("q_offsets") is not None
        self.take_floats(required=True, **{name: arguments[name] for name in "qkv"})
        q, k, v = (self.given[name].dtype for name in "qkv")
        self.dtype, self.shape = _dtypes.promote(q, _dtypes.promote(k, v)), self._check_shapes()
        if form == "varlen":
            self._take_offsets(q_offsets=arguments["q_offsets"], kv_offsets=arguments["kv_offsets"])
        elif form == "paged":
            if self.packs_queries and arguments["q_lengths"] is not None:
                raise ValueError("q_offsets and q_lengths are both given; expected at most one of them")
            if self.packs_queries:
                self._take_offsets(q_offsets=arguments["q_offsets"])
            self._take_pages(arguments["page_table"], arguments["kv_lengths"], arguments["q_lengths"])
        else:
            self._take_lengths(q_lengths=arguments["q_lengths"], kv_lengths=arguments["kv_lengths"])
        self._take_band(arguments["causal"], arguments["window"])
        self._take_scaling(arguments["precision"], arguments["scale"], arguments["softcap"])
        self._take_slopes(arguments["alibi_slopes"])
        self.take_floats(self.shape[1:2], sinks=arguments["sinks"])

        mask, mask_args = arguments["mask"], arguments["mask_args"]
        if isinstance(mask, MaskPlan):
            mask, mask_args = mask._use(self.shape, mask_args, self.given if form == "dense" else {})
        scores = None if self.packs_queries else self.shape, _dtypes.widened(self.dtype), self.given
        self.mask = function_of("mask", mask, mask_args, *scores)
        self.bias = function_of("bias", arguments["bias"], arguments["bias_args"], *scores)
        self._take_dropout(arguments["dropout"], arguments["seed"])

    @property
    def out_shape(self) -> Shape:
        return (*self.given["q"].shape[:-1], self.given["v"].shape[-1])

    @property
    def lse_shape(self) -> Shape:
        return self.out_shape[1::-1] if self.packs_queries else self.out_shape[:-1]

    @property
    def threshold(self) -> Any:
        """Dropout takes the weights whose hash is below it."""
        return as_uint32(minimum(round(self.dropout * 2**32), 2**32 - 1))

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def four_axes(self, name: str, tensor: Tensor) -> Tensor:
        """One of attention's own arrays as (batch, heads, length, dim); any other as it is."""
        if name in ("lse", "dlse"):
            tensor = tensor.with_axis(tensor.ndim)
        elif name not in ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "dbias"):
            return tensor
        elif self.form == "paged" and name in ("k", "v"):
            return tensor.permuted(0, 2, 1, 3)
        elif self.packs_queries and name != "dbias":
            tensor = tensor.permuted(1, 0, 2)
        return tensor.broadcast_to((1,) * (4 - tensor.ndim) + tensor.shape)

    def take_floats(self, shape: Shape | None = None, required: bool = False, **arrays: Any) -> None:
        for name, array in arrays.items():
            if array is None and required:
                raise TypeError(f"{name} is None; expected an array")
            if array is None:
                continue
            self.given[name] = tensor = view(name, array)
            if tensor.dtype not in TYPES:
                raise TypeError(f"{name} is {tensor.dtype}; expected float16, bfloat16, float32 or float64")
            if shape is not None and tensor.shape != shape:
                raise ValueError(f"{name} has shape {tensor.shape}; expected {shape}")

    def _take_integers(self, name: str, array: Any, shape: Shape) -> Tensor:
        """-1 in `shape` stands for any length."""
        self.given[name] = tensor = view(name, array)
        if tensor.dtype.kind not in "iu" and tensor.size:
            raise TypeError(f"{name} is {tensor.dtype}; expected integers")
        if tensor.ndim != len(shape) or any(
            n not in (-1, m) for n, m in zip(shape, tensor.shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {tensor.shape}; expected {str(shape).replace('-1', 'n')}")
        return tensor

    def _check_shapes(self) -> Shape:
        """Gives (batch, heads, queries, keys), where for a paged cache keys means the slots of a page."""
        shapes = [self.given[name].shape for name in "qkv"]

        def refuse(expected: str) -> ValueError:
            return ValueError("q has shape {}, k {} and v {}; expected {}".format(*shapes, expected))

        axes = tuple(map(len, shapes))
        if self.form == "dense" and not 2 <= axes[0] == axes[1] == axes[2] <= 4:
            raise refuse("each to be (batch, heads, length, dim), with the same leading axes left out")
        if self.form == "varlen" and axes != (3, 3, 3):
            raise refuse("each to be (tokens, heads, dim)")
        q_fits = axes[0] == 3 if self.packs_queries else 2 <= axes[0] <= 4
        if self.form == "paged" and not (q_fits and axes[1:] == (4, 4) and shapes[1][1]):
            queries = "(tokens, heads, dim)" if self.packs_queries else "(batch, heads, length, dim)"
            raise refuse(f"q to be {queries}, and the others (pages, page_size, heads, dim)")
        q, k, v = (self.four_axes(name, self.given[name]).shape for name in "qkv")
        if k[:-1] != v[:-1]:
            raise refuse("k and v to differ only in the last axis")
        if q[3] != k[3]:
            raise refuse("q and k to have the same last axis")
        if self.form != "paged" and q[0] != k[0]:
            raise refuse("the same batch size")
        if q[1] % k[1] if k[1] else q[1]:
            raise refuse("q's heads to be a multiple of k's")
        if maximum(q[3], v[3]) > MAX_DIM:
            raise refuse(f"last axes of at most {MAX_DIM}")
        if maximum(*q, *k) > MAX_LENGTH or math.prod(q[:3]) >= 2**31 - 2**16:
            raise refuse(f"at most {MAX_LENGTH:,} along each axis, and fewer than 2 ** 31 queries in all")
        return (*q[:3], k[2])

    def _take_lengths(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            if (
                array is not None
                and (lengths := self._take_integers(name, array, self.shape[:1])).device is None
            ):
                most = self.shape[2 if name == "q_lengths" else 3]
                check_values(_runtime.check_lengths_on_host, name, lengths, most)

    def _take_offsets(self, **arrays: Any) -> None:
        count = -1
        for (name, array), tokens in zip(arrays.items(), self.shape[2:], strict=False):
            offsets = self._take_integers(name, array, (count,))
            if not (count := offsets.size):
                raise ValueError(f"{name} is empty; expected one more offset than there are sequences")
            if offsets.device is None:
                check_values(_runtime.check_offsets_on_host, name, offsets, tokens)
        self.shape = (count - 1, *self.shape[1:])

    def _take_pages(self, page_table: Any, kv_lengths: Any, q_lengths: Any) -> None:
        if kv_lengths is None:
            raise TypeError("kv_lengths is None; expected each sequence's number of keys")
        table, page_size = self._take_integers("page_table", page_table, (self.shape[0], -1)), self.shape[3]
        self.shape = (*self.shape[:3], minimum(page_size * table.shape[1], MAX_LENGTH))
        self._take_lengths(q_lengths=q_lengths, kv_lengths=kv_lengths)
        if table.device is None and (lengths := self.given["kv_lengths"]).device is None:
            check_values(sequences.check_table_on_host, table, lengths, self.given["k"].shape[0], page_size)

    def _take_band(self, causal: Any, window: Any) -> None:
        if not (isinstance(causal, bool | np.bool_) or (isinstance(causal, str) and causal == "top_left")):
            raise ValueError(f"causal is {causal!r}; expected False, True or 'top_left'")
        try:
            sides = (None, None) if window is None else window
            left, right = (None if side is None else as_index(side) for side in sides)
        except (TypeError, ValueError):
            raise TypeError(
                f"window is {window!r}; expected (left, right), each an integer or None"
            ) from None
        if any(side is not None and side < 0 for side in (left, right)):
            raise ValueError(f"window is {window!r}; expected sides of 0 or more, or None for no bound")
        self.left, right = (
            None if side is None or side >= 2 * MAX_LENGTH else side for side in (left, right)
        )
        self.top_left, self.right = isinstance(causal, str), 0 if causal else right

    def _take_scaling(self, precision: Any, scale: Any, softcap: Any) -> None:
        if precision not in ("ieee", "tf32"):
            raise ValueError(f"precision is {precision!r}; expected 'ieee' or 'tf32'")
        self.tf32 = precision == "tf32" and self.dtype == _dtypes.float32
        self.scale = max(self.given["q"].shape[-1], 1) ** -0.5 if scale is None else _real("scale", scale)
        self.softcap = None if softcap is None else _real("softcap", softcap)
        if self.softcap is not None and self.softcap <= 0:
            raise ValueError(f"softcap is {self.softcap}; expected a positive number, or None")

    def _take_slopes(self, slopes: Any) -> None:
        self.take_floats(alibi_slopes=slopes)
        allowed = self.shape[1:2], self.shape[:2]
        if slopes is not None and (found := self.given["alibi_slopes"].shape) != allowed[len(found) > 1]:
            raise ValueError(f"alibi_slopes has shape {found}; expected {allowed[0]} or {allowed[1]}")

    def _take_dropout(self, dropout: Any, seed: Any) -> None:
        """`seed` stays 0 if it is among the arrays."""
        self.dropout, self.seed = _real("dropout", dropout), 0
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout is {dropout}; expected 0 to 1")
        if not self.dropout:
            return
        if isinstance(seed, numbers.Integral) and as_index(seed) >= 0:
            self.seed = as_index(seed)
            return
        if hasattr(seed, "shape") and not isinstance(seed, np.generic):
            self.given["seed"] = tensor = view("seed", seed)
            if tensor.dtype == _dtypes.int64 and tensor.size == 1:
                return
            seed = f"{tensor.dtype} of shape {tensor.shape}"
        expected = "an integer of 0 or more, or an int64 array of one element"
        raise ValueError(f"seed is {seed}; with dropout, expected {expected}")


def _real(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a real number")
    if not abs(as_float(value)) < math.inf:
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return as_float(value)


def seed_words(seed: Any) -> tuple[Any, Any]:
    """An integer of any length, folded into two uint32."""
    while seed >= 2**64:
        seed = seed >> 64 ^ seed % 2**64
    return as_uint32(seed & 2**32 - 1), as_uint32(seed >> 32 & 2**32 - 1)


def seed_rows(seed: Any) -> np.ndarray:
    """For NumPy, which warns when a scalar wraps around: the words of an integer or an array, as two rows."""
    return np.array(seed_words(int(np.asarray(seed).item())))[:, None]
