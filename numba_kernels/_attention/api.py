"""The calls of attention. Each hands its arguments on whole, as `locals()`."""

import inspect
from typing import Any

from .._runtime import prepared
from . import calls


@prepared
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    q_lengths: Any = None,
    kv_lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, without ever storing the scores.

    The options apply in this order: `scale`, `softcap`, ALiBi and `bias`, the masks, the softmax, `dropout`.
    Below, `shift` is a sequence's keys minus its queries. A query that sees no key gives 0.

    Parameters
    ----------
    q, k, v : arrays of float16, bfloat16, float32 or float64
        Shapes (batch, heads, Lq, D), (batch, kv_heads, Lk, D) and (batch, kv_heads, Lk, Dv); leading axes
        may be left out. Query head `h` reads head `h // (heads // kv_heads)`. D and Dv are at most 256.
    causal : False, True or "top_left"
        True lets query i see the keys `j <= i + shift`. "top_left" sets `shift` to 0, as PyTorch does.
    scale : float, optional
        `D ** -0.5` by default.
    window : (left, right), optional
        Keeps `i + shift - left <= j <= i + shift + right`; None for no bound.
    softcap : float, optional
        A score becomes `softcap * tanh(score / softcap)`.
    alibi_slopes : array, (heads,) or (batch, heads), optional
        Adds `-slope * abs(i + shift - j)`.
    sinks : array, (heads,), optional
        A logit, neither scaled nor capped, that joins the softmax of each of a head's queries and has no
        value. -inf stands for none.
    mask, bias : array or function, optional
        An array broadcasts to (batch, heads, Lq, Lk); in a mask, True keeps. A function takes
        `(batch, head, i, j, *args)` and is compiled into the kernel. `mask` may come from `plan_mask`.
    mask_args, bias_args : tuples of arrays and numbers
        Their values may change from call to call with no new compile.
    q_lengths, kv_lengths : integer arrays, (batch,), optional
        How much of each batch entry is in use. Later queries give 0.
    dropout, seed : float; int, or an int64 array of one element
        The share of weights to drop. Which ones depends only on the seed and the position. The kernel reads
        an array itself, so each replay of a CUDA graph can have a new seed.
    return_lse : bool
        Also return the natural log of each row's sum, (batch, heads, Lq): float32, or float64 for float64
        input. A query that sees no key gives its sink, or else -inf. One past `q_lengths` gives -inf.
    precision : "ieee" or "tf32"
        "tf32" rounds the factors of float32 products to 10 bits of mantissa, for the tensor cores.
    out : array, optional
        Written in place and returned.
    stream : optional
        By default, the current stream of the arrays' library.
    """
    return calls.forward("dense", locals())


@prepared
def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    deterministic: bool | None = None,
    return_dbias: bool = False,
    return_dsinks: bool = False,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    q_lengths: Any = None,
    kv_lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """dq, dk and dv, given the gradient `dout` and what `attention` returned. Give it the same options.

    Parameters
    ----------
    dlse : array, optional
        The gradient of `lse`.
    return_dbias : bool
        Also return the gradient of `bias`, which must be an array.
    return_dsinks : bool
        Also return the gradient of `sinks`, last.
    deterministic : None, True or False
        By default, all the gradients but that of a broadcast bias have the same bits in every run. True adds
        that one. False lets sums come in any order, which can be faster.
    """
    return calls.backward("dense", locals())


@prepared
def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    q_offsets: Any,
    kv_offsets: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`attention` for sequences packed one after the other: q, k and v are (tokens, heads, dim).

    Sequence n has the tokens from `offsets[n]` up to `offsets[n + 1]`; tokens of no sequence give 0. `lse` is
    (heads, tokens). A mask or a bias must be a function, and gets positions within the sequence.
    """
    return calls.forward("varlen", locals())


@prepared
def attention_varlen_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    q_offsets: Any,
    kv_offsets: Any,
    *,
    dlse: Any = None,
    deterministic: bool | None = None,
    return_dsinks: bool = False,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    dropout: float = 0.0,
    seed: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """`attention_backward` for packed sequences."""
    return calls.backward("varlen", locals())


@prepared
def attention_paged(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    kv_lengths: Any,
    *,
    q_offsets: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    mask: Any = None,
    bias: Any = None,
    mask_args: tuple[Any, ...] = (),
    bias_args: tuple[Any, ...] = (),
    q_lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_lse: bool = False,
    precision: str = "ieee",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`attention` over a paged cache: the pages are (pages, page_size, kv_heads, dim), of any page size.

    Key j of batch entry n is in page `page_table[n, j // page_size]`. `kv_lengths` counts the new tokens too.
    Entries of the table past a sequence's length are never read.

    With `q_offsets` in place of `q_lengths`, the queries are packed as for `attention_varlen`: q and the
    result are (tokens, heads, dim), `lse` is (heads, tokens), and a mask or a bias must be a function.
    """
    return calls.forward("paged", {**locals(), "k": k_pages, "v": v_pages})


DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("q_offsets", "kv_offsets", "page_table", "out")),
    **(inspect.getfullargspec(inspect.unwrap(attention_backward)).kwonlydefaults or {}),
}


@prepared
def forward_in_order(
    form: str, order: str, q: Any, k: Any, v: Any, causal: Any, scale: Any, return_lse: bool, **options: Any
) -> Any:
    """Any of the forward calls, for a wrapper. The result has its axes in `order`, as in "0213"."""
    return calls.forward(form, DEFAULTS | options | locals(), order)


@prepared
def backward_in_order(form: str, orders: tuple[str, ...], **arguments: Any) -> Any:
    """Likewise, with an order each for dq, dk and dv."""
    return calls.backward(form, DEFAULTS | arguments, orders)


def attention_by_tokens(q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, **options: Any) -> Any:
    """`attention` on four axes, whose result is (batch, Lq, heads, Dv), as a model's next layer wants it."""
    return forward_in_order("dense", "0213", q, k, v, causal, scale, False, mask=mask, **options)
