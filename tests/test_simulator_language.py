"""Numba's kernel language on the simulator. With a GPU, the same expected values are held to that."""

import collections
import math
from fractions import Fraction

import numba
import numpy as np
import pytest
from numba import cuda
from numba.core.errors import NumbaError
from numba.cuda import fp16, libdevice
from numba.cuda import random as rng
from numba.cuda.libdevice import float2int_rd
from numba.extending import overload, register_jitable
from support import require_compiler

import numba_kernels as nk
from numba_kernels._compiler import libdevice_signature
from numba_kernels._simulator.language.halves import half_function
from numba_kernels._simulator.language.libdevice import libdevice_function
from numba_kernels._simulator.language.rounding import rounded

ALL = 0xFFFFFFFF


def test_atomics(run_kernel):
    @cuda.jit
    def kernel(counts, reals, lock):
        t = cuda.threadIdx.x
        cuda.atomic.inc(counts, 0, 3)
        cuda.atomic.dec(counts, 1, 3)
        cuda.atomic.nanmax(reals, (0, 0), t if t % 2 else math.nan)
        cuda.atomic.nanmin(reals, (0, 1), t if t % 2 else math.nan)
        cuda.atomic.max(reals, (0, -1), t)
        cuda.atomic.add(lock, 1, cuda.atomic.compare_and_swap(lock, 0, 9) == 0)

    counts, reals, lock = np.zeros(2, np.uint32), np.full((1, 3), np.nan), np.zeros(2, np.int32)
    run_kernel(kernel)[1, 7](counts, reals, lock)
    assert counts.tolist() == [3, 1] and lock.tolist() == [9, 1]
    np.testing.assert_array_equal(reals, [[5, 1, np.nan]])


def test_votes_matches_and_masks(run_kernel):
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        out[0, t] = cuda.match_any_sync(ALL, t % 2)
        out[1, t], out[2, t] = cuda.match_all_sync(ALL, 1.5)
        out[3, t] = cuda.eq_sync(ALL, t > 40) + 2 * cuda.eq_sync(ALL, t > 4)
        out[4, t] = cuda.lanemask_lt()
        if t < 3:
            out[5, t] = cuda.activemask()
        cuda.syncwarp()
        out[6, t] = cuda.syncthreads_count(t % 4)

    run_kernel(kernel)[1, 32](out := np.zeros((7, 32), np.uint32))
    assert out[:, 2].tolist() == [0x55555555, ALL, 1, 1, 3, 7, 24]
    assert out[:, 3].tolist() == [0xAAAAAAAA, ALL, 1, 1, 7, 0, 24]


def test_a_lane_must_be_in_its_own_mask():
    with pytest.raises(nk.SimulationError, match=r"lane 4 calls bar\.warp\.sync, but is not in its mask"):
        nk.simulate(cuda.jit(lambda: cuda.syncwarp(0xF)))[1, 8]()


def test_bits_halves_libdevice_and_vectors(run_kernel):
    @cuda.jit
    def kernel(x, out):
        out[0], out[1], out[2] = (
            cuda.clz(np.int32(x[0])),
            cuda.clz(np.int64(x[0])),
            cuda.brev(np.uint32(x[0])),
        )
        out[3], out[4] = cuda.fma(x[1], x[1], -x[1] * x[1]), cuda.cbrt(x[0] + 2)
        out[5] = cuda.fp16.hfma(np.float16(x[0]), np.float16(0.5), np.float16(2048))
        out[6], out[7] = (
            fp16.hmax(np.float16(math.nan), np.float16(x[0])),
            float2int_rd(np.float32(-x[0] / 4)),
        )
        out[8], out[9] = libdevice.frexp(x[0])
        out[10] = cuda.libdevice.fadd_ru(np.float32(x[0]), np.float32(1e-30))
        pair = cuda.int8x2(np.int8(x[0]), np.int8(-1))
        out[12] = np.int32(-x[0]).bit_count()
        out[11] = cuda.char3(pair, pair.x).z * pair.y

    run_kernel(kernel)[1, 1](np.array([6, 1 + 2.0**-30]), out := np.zeros(13))
    assert out.tolist() == [29, 61, 0x60000000, 2.0**-60, 2, 2052, 6, -2, 0.75, 3, 6 + 2.0**-21, -6, 30]


@pytest.mark.parametrize("scalar", [np.float16, np.float32, np.float64])
def test_each_rounding_gives_the_right_neighbour(scalar):
    facts, draw = np.finfo(scalar), np.random.default_rng(0)
    for exponent in draw.integers(facts.minexp - 3, facts.maxexp - 4, 60).tolist():
        x, y = scalar(math.ldexp(draw.uniform(-2, 2), exponent)), scalar(draw.uniform(1, 2))
        down, up, inward, nearest = (rounded("div", scalar, mode, x, y) for mode in ("rd", "ru", "rz", "rn"))
        assert Fraction(float(down)) <= Fraction(float(x)) / Fraction(float(y)) <= Fraction(float(up))
        assert up <= np.nextafter(down, scalar(np.inf)) and inward == min(down, up, key=abs)
        assert nearest == x / y and rounded("sqrt", scalar, "rn", abs(x)) == np.sqrt(abs(x))
    assert [rounded("mul", scalar, mode, facts.max, 2) for mode in ("rz", "ru")] == [facts.max, np.inf]
    assert [np.signbit(rounded("sub", scalar, mode, 1.0, 1.0)) for mode in ("rn", "rd")] == [False, True]


LIBDEVICE = [
    name for name, x in vars(libdevice).items() if getattr(x, "__module__", "") == libdevice.__name__
]


def libdevice_inputs(name):
    draw, (given, results) = np.random.default_rng(0), libdevice_signature(name)
    most = 5 if results[0].kind == "f" and len(given) > 1 and "hilo" not in name else 2**31
    ints, reals = (lambda: draw.integers(-most, most, 32)), (lambda: draw.uniform(-3, 3, 32))
    return [(ints() if dtype.kind == "i" else reals()).astype(dtype) for dtype in given], results


def test_all_of_libdevice_and_fp16_has_a_meaning():
    assert len(LIBDEVICE) > 300
    for name in LIBDEVICE:
        args, results = libdevice_inputs(name)
        with np.errstate(all="ignore"):
            found = libdevice_function(name)(*(arg[0] for arg in args))
        assert [x.dtype for x in (found if len(results) > 1 else [found])] == results, name
    lacking = {name for name in fp16.__all__ if not half_function(name)}
    assert lacking == {"typing_registry", "target_registry", "__half", "atomicAdd"}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_libdevice_beside_a_gpu(part):
    """The bounds are wide of the CUDA manual's: they are to show a wrong meaning."""
    for name in LIBDEVICE[part::8]:
        args, results = libdevice_inputs(name)
        call = f"libdevice.{name}({', '.join(f'x{n}[t]' for n in range(len(args)))})"
        targets = ", ".join(f"y{n}[t]" for n in range(len(results)))
        names = [f"x{n}" for n in range(len(args))] + [f"y{n}" for n in range(len(results))]
        scope = {"cuda": cuda, "libdevice": libdevice}
        exec(f"def kernel({', '.join(names)}):\n t = cuda.threadIdx.x\n {targets} = {call}", scope)
        kernel, (found, expected) = (
            cuda.jit(scope["kernel"]),
            ([np.zeros(32, r) for r in results] for _ in "ab"),
        )
        nk.simulate(kernel)[1, 32](*args, *found)
        kernel[1, 32](*args, *expected)
        for ours, theirs in zip(found, expected, strict=True):
            is_exact = ours.dtype.kind == "i" or name[-3:] in ("_rn", "_rz", "_rd", "_ru")
            bound = 0 if is_exact else 64 * np.finfo(ours.dtype).eps
            near_zero = 5e-12 if name in ("jn", "yn") else bound  # the manual's own bound for these
            np.testing.assert_allclose(ours, theirs, bound, near_zero, err_msg=name)


PARTICLE = np.dtype([("mass", np.float32), ("at", np.float64, 2)], align=True)
Pull = collections.namedtuple("Pull", "axis strengths")


def test_records_and_named_tuples(run_kernel):
    @cuda.jit
    def kernel(particles, pull):
        held, t = cuda.shared.array(2, PARTICLE), cuda.threadIdx.x
        held[t] = particles[t]
        cuda.syncthreads()
        mine = particles[t]
        mine.at[pull.axis] = held[1 - t].mass * pull.strengths[t]
        mine["mass"] += 1

    particles = np.array([(2, (1, 1)), (3, (1, 1))], PARTICLE)
    run_kernel(kernel)[1, 2](particles, Pull(1, (10.0, 100.0)))
    assert particles["at"].tolist() == [[1, 30], [1, 200]] and particles["mass"].tolist() == [3, 4]


def test_a_records_fields_race_apart():
    @cuda.jit
    def kernel(particles, axes):
        particles[0].at[axes[cuda.threadIdx.x]] = cuda.threadIdx.x

    nk.simulate(kernel)[1, 2](np.zeros(1, PARTICLE), np.array([0, 1]))
    with pytest.raises(nk.SimulationError, match=r"race on global memory at particles\[0\]"):
        nk.simulate(kernel)[1, 2](np.zeros(1, PARTICLE), np.array([1, 1]))


@cuda.jit
def rotate(x, is_synchronised):
    i, grid = cuda.grid(1), cuda.cg.this_grid()
    if i >= len(x):
        return
    value = x[(i + 1) % len(x)]
    if is_synchronised:
        grid.sync()
    x[i] = value


def test_a_grid_wide_sync_and_forall(run_kernel):
    run_kernel(rotate).forall(70, 32)(x := np.arange(70), True)
    assert x.tolist() == [*range(1, 70), 0]
    run_kernel(rotate).forall(0)(x, True)
    assert x[0] == 1


def test_a_grid_without_its_sync_or_too_large_for_one():
    with pytest.raises(nk.SimulationError, match="race on global memory"):
        nk.simulate(rotate)[2, 1](np.arange(2), False)
    with pytest.raises(nk.SimulationError, match="needs all to run at once"):
        nk.simulate(rotate)[1000, 1024](np.arange(2), True)


def test_views_iteration_and_cache_hints(run_kernel):
    @cuda.jit
    def kernel(x, out):
        for i, value in enumerate(x.T[1][::-1]):
            out[i] = value
        out[3:5] = 7
        cuda.stcs(out, 5, cuda.ldca(x, (1, 0)) + x.flat[5] + x[0].view(np.int32).size)

    run_kernel(kernel)[1, 1](np.arange(6).reshape(3, 2), out := np.zeros(6, int))
    assert out.tolist() == [5, 3, 1, 7, 7, 11]


@pytest.mark.slow
def test_numbas_random_numbers(run_kernel):
    @cuda.jit
    def kernel(states, out):
        out[cuda.grid(1)] = rng.xoroshiro128p_uniform_float64(states, cuda.grid(1))

    states = np.empty(4, rng.xoroshiro128p_dtype)
    rng.init_xoroshiro128p_states_cpu(states, 1, 0)
    on_the_host = states.copy()
    run_kernel(kernel)[2, 2](states, out := np.zeros(4))
    assert out.tolist() == [rng.xoroshiro128p_uniform_float64(on_the_host, i) for i in range(4)]
    assert (states == on_the_host).all()


def allocates(x):
    x[0] = np.zeros(3)[0]


def has_a_variable_size(x):
    cuda.shared.array(len(x), np.float32)[0] = 1


def returns(x):
    return x[0]


@pytest.mark.parametrize(
    ("function", "message"), [(allocates, "zeros"), (has_a_variable_size, "shared.array"), (returns, "void")]
)
def test_what_numba_refuses_is_refused(function, message):
    require_compiler()
    with pytest.raises((NumbaError, cuda.core.errors.NumbaError, TypeError), match=message):
        nk.simulate(cuda.jit(function))[1, 1](np.ones(1))


def test_what_cannot_be_simulated_is_refused_by_name():
    def replaced(x):
        return x

    overload(replaced)(lambda x: lambda x: x + 1)
    doubled, outside = register_jitable(lambda x: 2 * x), cuda.declare_device("outside", "float64(float64)")

    def calling(helper):
        @cuda.jit
        def kernel(x):
            x[0] = helper(x[0])

        nk.simulate(kernel)[1, 1](x := np.ones(1))
        return x[0]

    assert calling(doubled) == calling(numba.njit(lambda x: 2 * x)) == 2
    with pytest.raises(NotImplementedError, match=r"no @overload.* replaced"):
        calling(replaced)
    with pytest.raises(NotImplementedError, match="no outside"):
        calling(outside)
