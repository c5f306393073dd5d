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
    dropout: float = 0, seed: Any = None, sinks: Any = None,
) -> dict[str, np.ndarray]:  # fmt: skip
    """Attention with the scores stored, as a dict: "out" and "lse", and with `dout` also "dq", "dk" and "dv".

    The options are `nk.attention`'s; a function as `mask` or `bias` must work on arrays of indices. Every
    step is rounded to `dtype`. The results have four axes, whatever the inputs have ("lse" has three).
    With `dout` and `sinks` there is "dsinks" too, of shape (heads,).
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
    sink = -np.inf if sinks is None else np.where(i < queries, wide(sinks)[:, None, None], -np.inf)
    highest = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    weights, sunk = (np.exp(x - np.where(np.isfinite(highest), highest, 0)) for x in (scores, sink))
    total = weights.sum(-1, keepdims=True) + sunk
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
        delta = (weights * dp).sum(-1, keepdims=True) - np.where(i < queries, np.expand_dims(dlse, -1), 0)
        ds = rounded(weights * (dp - delta))
        if sinks is not None:
            results["dsinks"] = -(sunk / np.maximum(total, 1) * delta).sum((0, 2, 3))
        scaled = rounded(ds * slopes * scale)
        results["dq"], results["ds"] = product("...ij,...jd->...id", scaled, k), ds
        for name, x, y in (("dk", scaled, q), ("dv", rounded(weights * kept), dout)):
            by_head = product("...ij,...id->...jd", x, y)
            results[name] = rounded(
                by_head.reshape(shape[0], shape[1] // group, group, *by_head.shape[2:]).sum(2)
            )
    return results


def _dsinks_floor(
    lse: Any, sinks: Any, dout: Any, dlse: Any, out: Any, out_error: Any, summing: float, unit: float
) -> np.ndarray:
    """For each head. dsinks sums `weight of the sink * (dlse - dout . out)` over the queries."""
    used = lse != -np.inf
    below = np.where(used, np.where(used, lse, 0) - wide(sinks)[:, None], np.inf)
    weights, dout = np.exp(-below), np.where(used[..., None], wide(dout), 0)
    terms = weights * (abs(dout * out).sum(-1) + np.where(used, abs(dlse), 0))
    # Rounding lse cannot move it further than to the sink, however large that is.
    relative = summing + np.where(used, np.minimum(unit * abs(lse), below), 0)
    # The errors of out are independent, so their squares add.
    squares = (weights * out_error) ** 2 * (dout**2).sum(-1)
    return np.asarray((relative * terms).sum((0, 2)) + np.sqrt(squares.sum((0, 2))))


def assert_attention(
    found: Any, q: Any, k: Any, v: Any, dout: Any = None, dlse: Any = 0, **options: Any
) -> None:
    """Each result is within twice the error of the plain computation in the inputs' type.

    `found` is the output, or a dict with any of "out", "lse", "dq", "dk", "dv", "dbias" and "dsinks". The
    other arguments are those of `attention_reference`.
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
    # A sink is exact, so its size excuses no error in the scores.
    sinks = options.get("sinks")
    others = {name: value for name, value in options.items() if name != "sinks"}
    of_keys = exact if sinks is None else attention_reference(q, k, v, **others)
    summing = unit * (
        np.sqrt(q.shape[3]) * (1 + largest(of_keys["lse"])) + np.sqrt(max(q.shape[2], k.shape[2]))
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
        expected, floor = exact[name].reshape(result.shape), summing * sizes.get(name, 0)
        if name == "dsinks":
            out = exact["out"]
            errors = abs(plain["out"] - out) + roundoff(q.dtype) * abs(out)
            out_error = errors.max(-1, initial=0) + summing * sizes["out"]
            floor = _dsinks_floor(exact["lse"], sinks, dout, dlse, out, out_error, summing, unit)
            floor += (roundoff(result.dtype) + roundoff(q.dtype)) * abs(expected)
            floor += 2**-25 if result.dtype == np.float16 else 2**-126  # what underflows
        elif name == "lse" and sinks is not None:
            floor += 2 * unit * abs(np.where(np.isfinite(expected), expected, 0))
        elif name != "lse":
            floor += roundoff(result.dtype) * largest(expected) + (
                deltas.get(name, 0) if dout is not None else 0
            )
            floor = max(floor, largest(plain[name] - exact[name]))
        try:
            assert_within(result, expected, 2 * floor)
        except AssertionError as error:
            raise AssertionError(
                f"{name}: {error}; allowed {2 * np.max(floor)}, found {largest(result - expected)}"
            ) from None
