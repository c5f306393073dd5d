"""Prepared calls do what their Python would have done, at lengths and scalars that it has never seen."""

import ctypes
import enum
import gc
import operator
import struct
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_kernels as nk
from numba_kernels._attention.api import attention_by_tokens
from numba_kernels._runtime import ARCHITECTURES, call, driver, symbols
from numba_kernels._runtime.libraries import CUPY
from numba_kernels._runtime.prepared import _Ending, programs
from numba_kernels._runtime.programs import Program, Slots
from numba_kernels._runtime.rehearsal import FIRST_INPUT, Script
from numba_kernels._runtime.tensor_maps import Description
from numba_kernels.testing import assert_attention


def rehearsals():
    return sum(len(program.endings) for program, _ in programs.values())


def all_were_prepared():
    return all(ending for program, _ in programs.values() for ending in program.endings.values())


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, symbols.minimum, symbols.maximum),
    lambda x, y: x // (abs(y) + 1),
    lambda x, y: x % (abs(y) + 1),
    lambda x, y: x * 6 // 2 + y // 8 - x % 4,
    lambda x, y: x if x < y else y + 1,
    lambda x, y: y if x == 3 or x >= y + 2 else x,
    lambda x, y: symbols.if_less(x / 7, y * 0.3, y, x),
    lambda x, y: round(symbols.square_root(abs(x)) * 2.5) - y,
    lambda x, y: (1 << x.bit_length() % 20) + (y >> 1 & 5 | 8),
    lambda x, y: symbols.cheapest([x, y, 2]),
    lambda x, y: (
        symbols.as_int32(x % 1000).item() + round(symbols.as_scalar(np.dtype("f4"), y / 3).item() * 9)
    ),
]
steps = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=8)


@settings(max_examples=100)
@given(steps, st.lists(st.tuples(*[st.integers(-9, 9) | st.integers(-(2**40), 2**40)] * 3), min_size=8))
def test_a_program_computes_what_python_does(steps, calls):
    def compute(*values):
        for operation, first, second in steps:
            values = (*values, operation(values[first % len(values)], values[second % len(values)]))
        return values

    program, slots, found = Program(), Slots(), []
    for numbers in calls:
        slots.array[FIRST_INPUT : FIRST_INPUT + 3] = numbers
        if (at := program.start(slots.address)) not in program.endings and program.can_grow(at):
            script = Script()
            try:
                script.add((lambda *values: found.append(values), compute(*map(script.tape.input, numbers))))
            except symbols.Unpreparable:
                continue
            program.grow(at, script, 3, lambda routine: routine)
            at = program.start(slots.address)
        if at in program.endings:
            program.endings[at].steps[0].run(None, slots)
            assert found.pop() == compute(*numbers)
        else:  # only an overflow is refused
            assert max(map(abs, compute(*numbers))) >= 2**58


def test_a_symbol_cannot_hide_in_a_cache_or_outlive_its_rehearsal():
    tape = symbols.Tape()
    length = tape.input(5)
    with pytest.raises(AssertionError, match="hashed"):
        hash(length)
    assert np.int32(length + 1) == 6 and len(tape.guards) == 1
    tape.close()
    with pytest.raises(AssertionError, match="outlived"):
        length * 3


SCRATCH = 2**44


def on_gpu(*shape, dtype=np.float16, address=2**40, strides=None):
    interface = {"shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface | {"strides": strides}, shape=shape)


class Gpu:
    """Stands for an H100 and its driver, and notes what each launch would have read."""

    ordinal, number, multiprocessors, problem, architecture = 0, 90, 132, None, ARCHITECTURES["sm_90"]
    shared_bytes, context_handle = architecture.shared_bytes, 77

    def __init__(self):
        self.functions, self.launches, self._c_types, self._maps = {}, [], {}, {}
        self.load = lambda binary: len(self.functions) + 1
        self.allocate, self.free = lambda *_: SCRATCH, lambda *_: None
        word = ctypes.c_uint64
        self.callbacks = {
            "cuTensorMapEncodeTiled": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 12)(self._encode),
            "cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(self._launch),
            "cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, word)(self._current_context),
        }
        self.contexts = [0]  # the thread's stack

    def __enter__(self):
        self.contexts.append(self.context_handle)
        return self

    def __exit__(self, *_):
        self.contexts.pop()

    def _current_context(self, place):
        ctypes.c_uint64.from_address(place).value = self.contexts[-1]
        return 0

    def launch_from_python(self, function, *arguments):
        *sizes, (values, c_types) = arguments
        self._c_types[function] = c_types
        values = [c_type(x).value or 0 if c_type else x for x, c_type in zip(values, c_types, strict=True)]
        self._note(function, sizes, values)

    def _note(self, function, sizes, values):
        """A prepared call lays out its scratch memory in another way."""
        values = [
            x._replace(address=min(x.address, SCRATCH)) if isinstance(x, Description) else x for x in values
        ]
        self.launches.append((function, *sizes, [min(x, SCRATCH) if type(x) is int else x for x in values]))

    def _encode(self, place, kind, rank, address, shape, strides, box, steps, *modes):
        lists = read("4Q", shape), read("3Q", strides), read("4I", box)
        is_sound = place % 64 == 0 and rank == 4 and read("4I", steps) == (1, 1, 1, 1)
        self._maps[place] = Description(kind, address, *lists, modes)
        return 0 if is_sound else 1

    def _launch(self, configuration, function, table, extra):
        blocks, *grid, threads, y, z, shared_bytes, stream, attributes, count = read("7I2QI", configuration)
        overlaps = count == 1 and read("I4xi", attributes) == (6, 1)
        if c_types := self._c_types.get(function):
            pairs = zip(c_types, read(f"{len(c_types)}Q", table), strict=True)
            values = [kind.from_address(at).value or 0 if kind else self._maps[at] for kind, at in pairs]
            self._note(function, (blocks, threads, shared_bytes, overlaps, stream), values)
        return 0 if (*grid, y, z, extra, self.contexts[-1]) == (1, 1, 1, 1, 0, self.context_handle) else 1


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


@pytest.fixture
def gpu(monkeypatch):
    made = Gpu()
    monkeypatch.setattr(
        driver, "address_of", lambda name: ctypes.cast(made.callbacks[name], ctypes.c_void_p).value
    )
    for name, result in {"device": made, "problem": None, "ordinal_of": 0, "is_capturing": False}.items():
        monkeypatch.setattr(driver, name, lambda *_, result=result: result)
    monkeypatch.setattr(driver, "launch", made.launch_from_python)
    monkeypatch.setattr(call, "encode", lambda description: description)
    for name in ("build", "keep_until_done"):
        monkeypatch.setattr(call, name, lambda *_: None)
    with nk.using("cuda"):
        yield made


def product(m, n, k, dtype=np.float16, **options):
    out = on_gpu(m, n, dtype=dtype, address=2**41)
    return nk.matmul, (on_gpu(m, k, dtype=dtype), on_gpu(k, n, dtype=dtype)), {"out": out, **options}


def attend(queries, keys, **options):
    k = on_gpu(2, 4, keys, 64, address=2**39)
    return (
        nk.attention,
        (on_gpu(2, 8, queries, 64), k, k),
        {"out": on_gpu(2, 8, queries, 64, address=2**41), **options},
    )


def near(batch, head, i, j, most):
    return abs(i - j) < most


@pytest.mark.parametrize(
    ("make", "most_rehearsals"),
    [
        (lambda n: product(n, 4096, 4096), 20),
        (lambda n: product(n, 1024, 8 * n, alpha=1 / (n + 1), stream=2 * n), 30),
        (lambda n: product(n, n + 7, 3 * n), 100),
        (lambda n: product(300, n, n, np.complex64, alpha=1j * n, beta=0.5 + n), 40),
        (lambda n: attend(n, n, causal=True, scale=np.float64(1 / n)), 8),
        (lambda n: attend(1, 4 * n, window=(n, 0), dropout=1 / (n + 1), seed=n << 31), 4),
        (lambda n: attend(n, 99, mask=near, mask_args=(n,), kv_lengths=on_gpu(2, dtype=np.int32)), 10),
    ],
)
def test_the_driver_is_given_the_same(gpu, make, most_rehearsals):
    """And few of the lengths need a rehearsal."""
    lengths = [*range(1, 20), *np.random.default_rng(0).integers(20, 4097, 250).tolist()]
    for function, args, options in map(make, lengths):
        function.__wrapped__(*args, **options)
        expected, gpu.launches = gpu.launches, []
        function(*args, **options)
        assert gpu.launches == expected != []
        gpu.launches = []
    assert all_were_prepared() and rehearsals() <= most_rehearsals


def test_the_drivers_error_is_raised(gpu):
    pytest.importorskip("cuda.bindings")
    gpu.callbacks["cuLaunchKernelEx"] = type(gpu.callbacks["cuLaunchKernelEx"])(lambda *_: 2)
    function, args, options = product(64, 64, 64)
    with pytest.raises(MemoryError):
        function(*args, **options)


@pytest.fixture
def cupy(gpu, monkeypatch):
    """Stands for CuPy, whose arrays take the direct way to a launch, as PyTorch's do."""

    class Array:
        def __init__(self, shape, dtype):
            self.shape, self.dtype, self.device = shape, np.dtype(dtype), SimpleNamespace(id=0)
            self.strides = np.empty(shape, dtype).strides
            self.data = SimpleNamespace(ptr=SCRATCH if self.dtype == np.uint8 else 2**40, device_id=0)

    made = SimpleNamespace(ndarray=Array, empty=Array, stream=SimpleNamespace(ptr=0))
    made.cuda = SimpleNamespace(get_current_stream=lambda _: made.stream, Device=nullcontext)
    monkeypatch.setitem(sys.modules, "cupy", made)
    monkeypatch.setitem(vars(CUPY), "current_device", lambda: 0)
    monkeypatch.setattr(driver, "current_ordinal", lambda: 0)
    return made


@pytest.mark.parametrize("context", [0, 5, Gpu.context_handle])
def test_the_direct_way_follows_the_librarys_stream_in_any_context(gpu, cupy, monkeypatch, context):
    monkeypatch.delattr(_Ending, "run")
    gpu.contexts, counts = [context], set()
    for rows, k, cupy.stream.ptr in (8, 64, 0), (9, 64, 11), (8, 2**14, 12), (9, 2**14, 0):
        a, b = cupy.ndarray((rows, k), np.float16), cupy.ndarray((k, 64), np.float16)
        nk.matmul.__wrapped__(a, b)
        expected, gpu.launches = gpu.launches, []
        result = nk.matmul(a, b)
        assert (result.shape, result.dtype) == ((rows, 64), np.float16)
        assert gpu.launches == expected and {launch[5] for launch in expected} == {cupy.stream.ptr}
        counts.add(len(expected))
        gpu.launches = []
    assert gpu.contexts == [context] and counts == {1, 2}  # a split k needs scratch memory


def test_a_graph_takes_no_scratch_memory_from_cupy(gpu, cupy, monkeypatch):
    """Its allocator would hand that memory out again between the graph's replays."""
    a, b = cupy.ndarray((8, 2**14), np.float16), cupy.ndarray((2**14, 64), np.float16)
    cupy.stream.ptr, from_our_pool = 11, []
    gpu.allocate = lambda nbytes, stream: from_our_pool.append(stream) or SCRATCH
    nk.matmul(a, b)
    assert from_our_pool == []
    monkeypatch.setattr(driver, "is_capturing", bool)
    nk.matmul(a, b)
    assert from_our_pool == [11]


@pytest.fixture
def integers():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float16: rng.integers(-2, 3, shape).astype(dtype)


def test_new_lengths_and_scalars_need_no_python(kernel_backend, integers):
    def check(n):
        a, b, out = integers(n, 16), integers(16, 4 * n, dtype=np.float32), integers(n, 4 * n, dtype=complex)
        expected = (n + 1j) * (a @ b) + n * out
        np.testing.assert_array_equal(nk.matmul(a, b, alpha=n + 1j, beta=np.int64(n), out=out), expected)
        dense = np.kron(np.roll(np.eye(3), n, 1), integers(4, 4) + 3).astype(np.float32)
        blocked, x = nk.BlockedEll.from_dense(dense, 4), integers(12, 4 * n, dtype=np.float32)
        np.testing.assert_array_equal(nk.spmm(blocked, x, alpha=n), n * dense @ x)
        np.testing.assert_array_equal(nk.sddmm(blocked, x, x).to_scipy().toarray(), x @ x.T * (dense != 0))
        q, k = integers(2, n, 16), integers(1, 2 * n, 16)
        options = {
            "scale": 1 / n,
            "window": (n, 1),
            "dropout": n / 20,
            "seed": 2**40 + n,
            "kv_lengths": [n + 3],
        }
        assert_attention({"out": nk.attention(q, k, k, **options)}, q, k, k, **options)

    check(5)
    first = rehearsals()
    for n in (6, 7):
        check(n)
    assert all_were_prepared() and rehearsals() == first


def test_the_checks_still_hold_for_a_prepared_kind(kernel_backend, integers):
    a, q = integers(8, 8), integers(1, 1, 4, 16)
    nk.matmul(a, a, out=integers(8, 8))
    nk.attention(q, q, q, softcap=1.0, kv_lengths=[4])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"a has shape \(8, 8\) and b \(7, 8\)"):
            nk.matmul(a, a[:7], out=integers(8, 8))
        with pytest.raises(ValueError, match="softcap is nan"):
            nk.attention(q, q, q, softcap=np.nan, kv_lengths=[4])
        with pytest.raises(ValueError, match="kv_lengths holds 5; expected 0 to 4"):
            nk.attention(q, q, q, softcap=1.0, kv_lengths=[5])
    np.testing.assert_array_equal(nk.matmul(twice := a.copy(), a, out=twice), a @ a)


def test_arguments_that_only_look_like_arrays_or_numbers(kernel_backend, integers):
    a, q = integers(4, 4, dtype=np.float32), integers(1, 1, 4, 16)
    blocked, two = nk.BlockedEll.from_dense(1j * a, 2), enum.IntEnum("Number", "ONE TWO").TWO
    for _ in range(2):
        np.testing.assert_array_equal(nk.matmul(a, a, bias=True), a @ a + 1)
        np.testing.assert_array_equal(nk.matmul(a, a, alpha=two, bias=(1, 2, 3, 4)), 2 * a @ a + (1, 2, 3, 4))
        np.testing.assert_array_equal(nk.spmm(blocked, a, conj_a=np.array(False)), 1j * a @ a)
        out = nk.attention(q, q, q, window=[1, 0], mask=(True, True, False, True), return_lse=np.array(0))
        assert_attention({"out": out}, q, q, q, window=(1, 0), mask=np.array([True, True, False, True]))


def test_a_rehearsal_keeps_no_array(kernel_backend, integers):
    nk.matmul(
        integers(8, 8), integers(8, 8)
    )  # Numba's compiler leaves cycles, which hold its callers' frames
    programs.clear()
    gc.disable()
    try:
        a = integers(8, 8)
        watcher = weakref.ref(a)
        nk.matmul(a, a)
        del a
        assert watcher() is None
    finally:
        gc.enable()


def test_a_function_is_looked_at_in_every_call(kernel_backend, integers):
    a, settings = integers(8, 8), SimpleNamespace()

    def epilogue(x):
        return x + settings.offset

    for settings.offset in (1, 2, 1):
        np.testing.assert_array_equal(nk.matmul(a, a, epilogue=epilogue), a @ a + settings.offset)
    assert all_were_prepared() and rehearsals() == 2


def test_planned_masks_share_one_rehearsal(kernel_backend, integers):
    for n in (130, 140):
        q, k = integers(1, 1, 20, 16), integers(1, 1, n, 16)
        out = nk.attention(q, k, k, mask=nk.plan_mask(near, (20, n), (n // 10,)))
        assert_attention({"out": out}, q, k, k, mask=near, mask_args=(n // 10,))
    assert all_were_prepared() and rehearsals() == 1


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_attention_with_its_result_by_tokens(backend, integers, queries):
    q, k = integers(2, 4, queries, 16), integers(2, 2, 24, 16)
    out = attention_by_tokens(q, k, k, None, True, 0.25)
    assert out.flags.c_contiguous
    assert_attention({"out": out.swapaxes(1, 2)}, q, k, k, causal=True)


def test_an_array_with_no_axes_is_a_number(backend, integers):
    q = integers(1, 1, 8, 16)
    out = nk.attention(q, q, q, mask=near, mask_args=(np.array(3),))
    assert_attention({"out": out}, q, q, q, mask=near, mask_args=(3,))


def test_past_the_limit_on_branches_python_runs(gpu, monkeypatch):
    monkeypatch.setattr("numba_kernels._runtime.programs.MOST_BRANCHES", 3)
    for function, args, options in (product(n, 4096, 4096) for n in range(1, 4000, 99)):
        function.__wrapped__(*args, **options)
        expected, gpu.launches = gpu.launches, []
        function(*args, **options)
        assert gpu.launches == expected
        gpu.launches = []
    assert rehearsals() == 3


def test_a_full_program_that_keeps_missing_starts_afresh(gpu, monkeypatch):
    monkeypatch.setattr("numba_kernels._runtime.programs.MOST_BRANCHES", 1)
    monkeypatch.setattr("numba_kernels._runtime.programs.MOST_MISSES", 3)
    seen = []
    for function, args, options in (product(n, 4096, 4096) for n in [1, *[4000] * 9]):
        function(*args, **options)
        seen += [program for program, _ in programs.values() if program not in seen]
    assert len(seen) == 2 and not seen[1].is_outgrown and gpu.launches[1] == gpu.launches[-1]
