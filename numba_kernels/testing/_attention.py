"""Attention and its gradients with the scores stored, and the bounds that results are held to."""

from typing import Any

import numpy as np

from .._attention.kernels.scores import position_hash, spread_seed
from .._attention.request import seed_rows
from ._bounds import assert_within, roundoff, wide


def _at(source: Any, args: Any, indices: Any) -> Any:
    return source(*indices, *args) if callable(source) else source


def attention_reference(
    q: Any, k: Any, v: Any, dout: Any = None, dlse: Any = 0, *, dtype: Any = np.float64, causal: Any = False,
    scale: Any = None, window: Any = None, softcap: Any = None, alibi_slopes: Any = None, mask: Any = None,
    bias: Any = None, mask_args: Any = (), bias_args: Any = (), q_lengths: Any = None, kv_lengths: Any = None,
    dropout: float = 0, seed: Any = None,
) -> dict[str, np.ndarray]:  # fmt: skip
    """Attention with the scores stored, as a dict: "out" and "lse", and with `dout` also "dq", "dk" and "dv".

    The options are `nk.attention`'s; a function as `mask` or `bias` must work on arrays of indices. Every
    step is rounded to `dtype`. The results have four axes, whatever the inputs have ("lse" has three).
    """
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in (q, k, v))

    def rounded(x: Any) -> Any:
        return x.astype(dtype).astype(np.float64)

    def product(rule: str, x: Any, y: Any) -> Any:
        return rounded(np.einsum(rule, x, y, optimize=True))

    has_gradient = dout is not None
    group, shape = q.shape[1] // k.shape[1], (*q.shape[:3], k.shape[2])
    indices = _, _, i, j = np.indices(shape, sparse=True)
    queries, keys = (
        np.reshape(full if given is None else given, (-1, 1, 1, 1))
        for given, full in ((q_lengths, shape[2]), (kv_lengths, shape[3]))
    )
    q, dout = (np.where(i < queries, wide(x), 0) for x in (q, q[..., :1] if dout is None else dout))
    k, v = (np.where(j.mT < keys, wide(x), 0).repeat(group, axis=1) for x in (k, v))
    scale, ahead = (
        q.shape[3] ** -0.5 if scale is None else scale,
        j - i - (0 if causal == "top_left" else keys - queries),
    )

    slopes: Any = 1
    kept: Any = 1
    scores = rounded(product("...id,...jd->...ij", q, k) * scale)
    if softcap:
        scores, slopes = rounded(softcap * np.tanh(scores / softcap)), 1 - np.tanh(scores / softcap) ** 2
    if alibi_slopes is not None:
        scores = rounded(scores - wide(alibi_slopes)[..., None, None] * abs(ahead))
    if bias is not None:
        scores = rounded(scores + wide(_at(bias, bias_args, indices)))
    left, right = (np.inf if side is None else side for side in window or (None, None))
    visible = (i < queries) & (j < keys) & (-left <= ahead) & (ahead <= (0 if causal else right))
    scores = np.where(visible if mask is None else visible & _at(mask, mask_args, indices), scores, -np.inf)
    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isfinite(highest), highest, 0))
    total = weights.sum(-1, keepdims=True)
    weights = rounded(weights / np.maximum(total, 1))
    if dropout:
        bits = position_hash(spread_seed(seed_rows(seed)), *(x.astype(np.uint32) for x in indices))
        kept = (bits >= dropout * 2**32) / (1 - dropout)
    with np.errstate(divide="ignore"):
        results = {
            "out": product("...ij,...jd->...id", rounded(weights * kept), v),
            "lse": (highest + np.log(total))[..., 0],
        }
    if has_gradient:
        dp = rounded(product("...id,...jd->...ij", dout, v) * kept)
        ds = rounded(weights * (dp - (weights * dp).sum(-1, keepdims=True) + np.expand_dims(dlse, -1)))
        scaled = rounded(ds * slopes * scale)
        results["dq"], results["ds"] = product("...ij,...jd->...id", scaled, k), ds
        for name, x, y in (("dk", scaled, q), ("dv", rounded(weights * kept), dout)):
            by_head = product("...ij,...id->...jd", x, y)
            results[name] = rounded(
                by_head.reshape(shape[0], shape[1] // group, group, *by_head.shape[2:]).sum(2)
            )
    return results


def assert_attention(
    found: Any, q: Any, k: Any, v: Any, dout: Any = None, dlse: Any = 0, **options: Any
) -> None:
    """Each result is within twice the error of the plain computation in the inputs' type.

    `found` is the output, or a dict with any of "out", "lse", "dq", "dk", "dv" and "dbias". The other
    arguments are those of `attention_reference`.
    """
    found = found if isinstance(found, dict) else {"out": found}
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in (q, k, v))
    exact, plain = (
        attention_reference(q, k, v, dout, dlse, dtype=dtype, **options) for dtype in (np.float64, q.dtype)
    )

    def largest(x: Any) -> Any:
        return abs(wide(x)[np.isfinite(wide(x))]).max(initial=0)

    # The plain form above sums exactly; a real one in float32 or float64 rounds after every term.
    unit = roundoff(q.dtype if q.dtype.itemsize > 2 else np.float32)
    summing = unit * (
        np.sqrt(q.shape[3]) * (1 + largest(exact["lse"])) + np.sqrt(max(q.shape[2], k.shape[2]))
    )
    sizes = {"out": largest(v), "lse": 2}
    if dout is not None:
        sizes |= {"dv": largest(dout), "dbias": largest(dout) * largest(v)}
        # delta is formed from the rounded output, which the plain form does without.
        through_delta = roundoff(q.dtype) * np.sqrt(v.shape[3]) * largest(dout) * largest(exact["out"]) / 2
        factor = abs(options.get("scale") or q.shape[3] ** -0.5)
        deltas = {
            "dq": through_delta * factor * largest(k),
            "dk": through_delta * factor * largest(q),
            "dbias": through_delta,
        }
        sizes |= {"dq": sizes["dbias"] * largest(k), "dk": sizes["dbias"] * largest(q)}
    if "dbias" in found:
        axes = tuple(axis for axis in range(4) if (1, 1, 1, 1, *found["dbias"].shape)[axis - 4] == 1)
        exact["dbias"], plain["dbias"] = (results["ds"].sum(axes) for results in (exact, plain))
    for name, result in found.items():
        expected, floor = exact[name].reshape(result.shape), summing * sizes[name]
        if name != "lse":
            floor += roundoff(result.dtype) * largest(expected) + (
                deltas.get(name, 0) if dout is not None else 0
            )
            floor = max(floor, largest(plain[name] - exact[name]))
        try:
            assert_within(result, expected, 2 * floor)
        except AssertionError as error:
            raise AssertionError(
                f"{name}: {error}; allowed {2 * floor}, found {largest(result - expected)}"
            ) from None
