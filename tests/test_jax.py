"""`numba_kernels.jax` against plain JAX, under `jit`, `grad` and `vmap`."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import numba_kernels as nk
from numba_kernels import _gemm
from numba_kernels._runtime.settings import chosen

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402

import numba_kernels.jax as nkj  # noqa: E402


@pytest.fixture
def place(fast_backend):
    """Makes random float64 arrays on the backend's device."""
    try:
        device = jax.devices("gpu" if fast_backend == "cuda" else "cpu")[0]
    except RuntimeError:
        pytest.skip("this JAX has no GPU")
    rng = np.random.default_rng(0)
    with jax.enable_x64(), jax.default_device(device):
        yield lambda *shapes: [jnp.asarray(rng.standard_normal(shape)) for shape in shapes]


def assert_close(found, expected, tolerance=1e-10):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.asarray(x, complex), np.asarray(y, complex), tolerance, tolerance)


def with_gradients(function, *inputs):
    out, pullback = jax.vjp(function, *inputs)
    return out, pullback(jax.tree.map(jnp.sin, out))


def check(ours, theirs, inputs, mappings=()):
    """`mappings` say which inputs `vmap` maps."""
    ours, theirs = partial(with_gradients, ours), partial(with_gradients, theirs)
    assert_close(jax.jit(ours)(*inputs), jax.jit(theirs)(*inputs))
    for is_mapped in mappings:
        axes = [-1 if each else None for each in is_mapped]
        stacked = [
            jnp.stack([x, 2 * x, x + 1], -1) if each else x for x, each in zip(inputs, is_mapped, strict=True)
        ]
        assert_close(*(jax.jit(jax.vmap(each, axes))(*stacked) for each in (ours, theirs)))


def reference(q, k, v, keep=True, bias=0, sinks=-jnp.inf, scale=None):
    if q.ndim > 2:
        k, v = (x.repeat(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = jnp.where(keep, (scale or q.shape[-1] ** -0.5) * q @ k.mT + bias, -jnp.inf)
    lse = jnp.logaddexp(jax.nn.logsumexp(scores, -1), sinks)
    return jnp.exp(scores - lse[..., None]) @ v, lse


@pytest.mark.parametrize("leading", [(), (2,), (2, 2)])
def test_attention(place, leading):
    keep = np.tri(3, 5, 2, bool)
    inputs = place((*leading, 3, 4), (*leading, 5, 4), (*leading, 5, 6))
    ours = partial(nkj.attention, causal=True, scale=0.3, return_lse=True)
    check(ours, partial(reference, keep=keep, scale=0.3), inputs, [(1, 1, 1), (0, 1, 0)])


def test_attention_with_bias_and_sinks(place):
    check(
        lambda q, k, bias, sinks: nkj.attention(q, k, k, bias=bias, sinks=sinks),
        lambda q, k, bias, sinks: reference(q, k, k, bias=bias, sinks=sinks[:, None])[0],
        place((2, 4, 3, 4), (2, 2, 5, 4), (4, 1, 5), (4,)),
        [(1, 0, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)],
    )


def near(batch, head, i, j, reach):
    return abs(i - j) <= reach[batch]


@pytest.mark.parametrize("option", ["mask", "function", "plan", "kv_lengths", "alibi_slopes", "window"])
def test_attention_options(place, option):
    reach, (i, j) = jnp.array([1, 3]), np.indices((5, 5))
    is_near, slopes = abs(i - j) <= reach[:, None, None, None], jnp.array([[0.5, 1], [2, 3]])
    ours, theirs = {
        "mask": ({"mask": is_near}, {"keep": is_near}),
        "function": ({"mask": near, "mask_args": (reach,)}, {"keep": is_near}),
        "plan": ({"mask": nk.plan_mask(near, (2, 1, 5, 5), (reach,))}, {"keep": is_near}),
        "kv_lengths": ({"kv_lengths": reach}, {"keep": j < reach[:, None, None, None]}),
        "alibi_slopes": ({"alibi_slopes": slopes}, {"bias": -slopes[..., None, None] * abs(i - j)}),
        "window": ({"window": [1, None]}, {"keep": j >= i - 1}),
    }[option]
    check(
        lambda q, k: nkj.attention(q, k, k, **ours),
        lambda q, k: reference(q, k, k, **theirs)[0],
        place((2, 2, 5, 4), (2, 2, 5, 4)),
        [(1, 0)],
    )


def test_dropout_has_the_plain_calls_pattern(place):
    (x,) = place((2, 6, 4))
    attend = jax.jit(
        lambda q, seed: with_gradients(lambda y: nkj.attention(y, x, x, dropout=0.5, seed=seed), q)
    )
    for seed in np.int32(7), np.int64(2**40 + 7):
        out, lse = nk.attention(x, x, x, dropout=0.5, seed=int(seed), return_lse=True)
        dq = nk.attention_backward(jnp.sin(out), x, x, x, out, lse, dropout=0.5, seed=int(seed))[0]
        assert_close(attend(x, seed), (out, dq))
        assert_close(nkj.attention(x, x, x, dropout=0.5, seed=int(seed)), out)
    keys = jax.random.split(jax.random.key(0))
    both = jax.vmap(attend, (None, 0))(x, keys)[0]
    assert_close(both[1], attend(x, keys[1])[0])
    assert not np.allclose(*both)


@pytest.mark.parametrize(
    "shapes",
    [((2, 4), (5, 4, 3), (3,)), ((5, 2, 4), (4, 3), (2, 1)), ((4,), (5, 4, 3), (5, 1)), ((4,), (4,), ())],
)
def test_matmul(place, shapes):
    check(
        lambda a, b, bias: nkj.matmul(a, b, alpha=2, bias=bias, epilogue="silu"),
        lambda a, b, bias: jax.nn.silu(2 * a @ b + bias),
        place(*shapes),
        np.eye(3),
    )


def blocked(values):
    return nk.BlockedEll(values, [[2, 0], [-1, 1]], (4, 5), 2)


def dense(values):
    top = jnp.concat([values[:2, 2:], jnp.zeros((2, 2)), values[:2, :1]], axis=1)
    return jnp.concat([top, jnp.pad(values[2:, 2:], ((0, 0), (2, 1)))])


@pytest.mark.parametrize(("shape", "trans_b"), [((5, 3), "N"), ((5,), "N"), ((3, 5), "C")])
def test_spmm(place, shape, trans_b):
    values, more, b, imaginary = place((4, 4), (4, 4), shape, shape)
    check(
        lambda x, y: nkj.spmm(blocked(x), y, alpha=2j, conj_a=True, trans_b=trans_b),
        lambda x, y: 2j * dense(x).conj() @ (y if trans_b == "N" else y.conj().T),
        (values + 1j * more, b + 1j * imaginary),
        np.eye(2),
    )


def test_a_blocked_matrix_is_a_pytree(place):
    values, b = place((4, 4), (5, 3))
    gradient = jax.jit(jax.grad(lambda a: nkj.spmm(a, b).sum()))(blocked(values))
    assert isinstance(gradient, nk.BlockedEll)
    assert_close(gradient.values, jax.grad(lambda x: (dense(x) @ b).sum())(values))


def test_second_derivatives_of_the_products(place):
    def twice(function, x):
        return jax.jit(jax.jacrev(jax.grad(lambda y: jnp.sin(function(y)).sum())))(x)

    (x,) = place((4, 4))
    assert_close(twice(lambda y: nkj.matmul(y, y * y), x), twice(lambda y: y @ (y * y), x))
    b = partial(jnp.pad, pad_width=((0, 1), (0, 0)))
    assert_close(twice(lambda y: nkj.spmm(blocked(y), b(y)), x), twice(lambda y: dense(y) @ b(y), x))


def test_scan_remat_and_empty_arrays(place):
    x, weights = place((3, 4), (2, 4, 4))

    def model(attend, multiply, x, weights):
        step = jax.checkpoint(lambda y, w: (attend(multiply(y, w), y, y), None))
        return jax.lax.scan(step, x, weights)[0]

    check(
        partial(model, nkj.attention, nkj.matmul),
        partial(model, lambda *y: reference(*y)[0], jnp.matmul),
        (x, weights),
    )
    assert_close(nkj.matmul(x[:, :0], weights[0, :0]), jnp.zeros((3, 4)))
    assert jax.vmap(lambda y: nkj.attention(y, y, y))(weights[:0]).shape == (0, 4, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernels_run_on_xlas_buffers(kernel_backend, dtype):
    """With no 64-bit types, as JAX starts."""
    q, k = jax.random.normal(jax.random.key(0), (2, 1, 2, 24 if kernel_backend == "sim" else 1000, 64), dtype)
    found = jax.jit(partial(with_gradients, lambda x, y: nkj.attention(x, y, y, causal=True)))(q, k)
    out, lse = nk.attention(q, k, k, causal=True, return_lse=True)
    dq, dk, dv = nk.attention_backward(jnp.sin(out), q, k, k, out, lse, causal=True)
    assert_close(found, (out, dq, dk + dv), 0)


def test_scaled_products_and_an_epilogue_in_python(place):
    a, b, scales = place((3, 16), (16, 8), (3, 1))
    a, b, scales = a.astype(jnp.float8_e4m3fn), b.astype(jnp.float8_e4m3fn), scales.astype(jnp.float32)
    options = {"scale_b": 2.0, "epilogue": lambda x: x * x}
    found = jax.jit(jax.vmap(lambda each: nkj.matmul(a, b, scale_a=each, **options)))(scales[None])
    assert_close(found[0], nk.matmul(a, b, scale_a=scales, **options), 0)


def test_the_backend_reaches_xlas_threads(monkeypatch):
    runs, x = [], jnp.ones((300, 300))
    monkeypatch.setattr(_gemm, "matmul", lambda *args, **named: runs.append(chosen()[:2]))
    with nk.using("sim", "sm_75"):
        program = jax.jit(lambda y: nkj.matmul(y @ y, y)).lower(x).compile()
    program(x).block_until_ready()
    assert runs == [("sim", "sm_75")]


def test_calls_outside_jit_compile_once(place, caplog):
    (x,) = place((4, 4))
    nkj.matmul(x, x), nkj.attention(x, x, x)
    with jax.log_compiles():
        nkj.matmul(x, x), nkj.attention(x, x, x)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nkj.matmul(x, x[:3]), ValueError, "b to have 4 rows"),
        (lambda x: nkj.matmul(x, x, out=x), ValueError, "cannot be written"),
        (lambda x: nkj.matmul(x, x, alpha=x[0, 0]), TypeError, "alpha is traced"),
        (lambda x: nkj.matmul(x, x, out_dtype=np.float64), TypeError, "jax_enable_x64"),
        (lambda x: nkj.matmul(x, x, epilogue=lambda y: y * y), ValueError, "slope is not known"),
        (lambda x: nkj.spmm(x, x), TypeError, "expected a BlockedEll"),
        (lambda x: nkj.spmm(blocked(x), x), ValueError, "to have 5 rows"),
        (lambda x: nkj.attention(x, x, x[:3]), ValueError, "q has shape"),
        (lambda x: nkj.attention(x, x, x, stream=1), ValueError, "XLA chooses"),
        (lambda x: nkj.attention(x, x, x, dropout=0.5), ValueError, "seed is None"),
        (lambda x: nkj.attention(x, x, x, alibi_slopes=x[0, :1]), ValueError, "alibi_slopes has no gradient"),
        (
            lambda x: nkj.attention(x, x, x, mask=near, mask_args=(x[0],)),
            ValueError,
            "mask_args has no gradient",
        ),
        (jax.grad(lambda x: nkj.attention(x, x, x).sum()), NotImplementedError, "no second derivative"),
    ],
)
def test_refusals_come_while_jax_traces(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.grad(lambda x: call(x).sum()), jnp.ones((4, 4)))


def test_shard_map():
    script = """
import jax, numpy as np, numba_kernels.jax as nkj
jax.config.update("jax_num_cpu_devices", 2)
mesh, by_batch = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")), jax.P("batch")
x = np.random.default_rng(0).standard_normal((2, 2, 5, 4), np.float32)
attend = lambda y: nkj.attention(y, y, y)
sharded = jax.shard_map(attend, mesh=mesh, in_specs=by_batch, out_specs=by_batch, check_vma=False)
with jax.set_mesh(mesh):
    found = jax.jit(jax.grad(lambda y: sharded(y).sum()))(jax.device_put(x, by_batch))
np.testing.assert_allclose(found, jax.grad(lambda y: attend(y).sum())(x), atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
