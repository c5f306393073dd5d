"""Each instruction's meaning in Python, held to the hardware: a kernel must give the same bits on both.

Without a GPU, the simulator's result is still held to NumPy's.
"""

import itertools

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2
from numba import cuda
from support import HAS_GPU, bfloat16, name_of, needs_hopper

import numba_kernels as nk
from numba_kernels import _dtypes, device, layout, ptx
from numba_kernels._runtime import Call, Tensor
from numba_kernels.device import ACCUMULATOR, load_a, register_array, static_range
from numba_kernels.device._arguments import divisor_of, tma_tensor_of
from numba_kernels.testing import round_to_tf32

pytestmark = needs_hopper


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def launch(request):
    """Runs a kernel on copies of the arrays, and gives those back. `wrap` makes the arguments from them."""

    def once(backend, kernel, arrays, wrap, blocks, threads, **options):
        with nk.using(backend, "sm_90"), Call(None) as call:
            here = [call.input(Tensor.of(array.copy(order="K"))) for array in arrays]
            call.launch(kernel, wrap(*here), blocks, threads, **options)
            return [call.to_host(tensor) for tensor in here]

    def run(kernel, *arrays, wrap=lambda *tensors: tensors, blocks=1, threads=32, exact=True, **options):
        if not exact:  # PTX bounds the error and leaves the bits open, so the test holds each to that bound
            return once(request.param, kernel, arrays, wrap, blocks, threads, **options)
        meant = once("sim", kernel, arrays, wrap, blocks, threads, **options)
        if request.param == "cuda":
            assert HAS_GPU
            for found, expected in zip(
                once("cuda", kernel, arrays, wrap, blocks, threads, **options), meant, strict=True
            ):
                np.testing.assert_array_equal(found.astype(float), expected.astype(float))
        return meant

    return run


def test_lanes_and_numbers(launch):
    @cuda.jit
    def kernel(x, out, halves):
        lane, pair = cuda.threadIdx.x, register_array(2, halves.dtype)
        votes = ptx.ballot(x[lane] > 0)
        out[lane] = ptx.shuffle(x[lane], 5)
        out[32 + lane] = ptx.shuffle_xor(np.float64(x[lane]), 3)
        out[64 + lane] = ptx.lowest_set_bit(votes >> lane)
        out[96 + lane] = ptx.round_tf32(x[lane])
        out[128 + lane] = ptx.exp2(np.float32(lane - 16))
        out[160 + lane] = ptx.elect_sync()
        ptx.pack(pair, x[lane], -x[lane])
        ptx.store_vector_if(lane < 30, halves + 2 * lane, pair)

    x = np.random.default_rng(0).standard_normal(32).astype(np.float32)
    x[31] = 1 + 2**-11
    _, out, halves = launch(kernel, x, np.zeros((6, 32), np.float32), np.zeros((32, 2), bfloat16))
    lanes = np.arange(32)
    next_positive = [np.argmax(x[lane:] > 0) for lane in lanes]
    powers = np.exp2(lanes - 16, dtype=np.float32)
    np.testing.assert_array_equal(
        out, [[x[5]] * 32, x[lanes ^ 3], next_positive, round_to_tf32(x), powers, lanes == 0]
    )
    np.testing.assert_array_equal(halves, (np.c_[x, -x] * (lanes < 30)[:, None]).astype(bfloat16))


@pytest.mark.parametrize("value", [1, 3, 7, 128, 641, 2**30 + 1, 2**31 - 1])
def test_divisor(launch, value):
    @cuda.jit
    def kernel(n, divisor):
        n[cuda.threadIdx.x], n[32 + cuda.threadIdx.x] = divisor.divmod(n[cuda.threadIdx.x])

    n = np.r_[0, value - 1, value, 2**31 - 1, np.random.default_rng(0).integers(2**31, size=60)].astype(
        np.int32
    )
    (found,) = launch(kernel, n, wrap=lambda tensor: (tensor, divisor_of(value)))
    np.testing.assert_array_equal(found.reshape(2, 32), np.divmod(n[:32], value))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("turn", [False, True])
def test_cp_async_ldmatrix_and_stmatrix(launch, transpose, turn):
    copy = ptx.cp_async_through_l1 if turn else ptx.cp_async

    @cuda.jit
    def kernel(x):
        shared = ptx.shared_pointer(cuda.shared.array(0, np.uint8, alignment=16), x.dtype)
        lane, values = cuda.threadIdx.x, register_array(8, x.dtype)
        copy(shared + 8 * lane, x + 8 * lane, 16 if lane else 6)
        ptx.cp_async_commit()
        ptx.cp_async_wait(0)
        cuda.syncwarp()
        ptx.ldmatrix(values, shared + 8 * lane, transpose)
        ptx.stmatrix(shared + 256 + 8 * (31 - lane), values, turn)
        cuda.syncwarp()
        ptx.load_vector(values, shared + 256 + 8 * lane)
        ptx.store_vector(x + 8 * lane, values)

    x = np.arange(1, 257, dtype=np.float16).reshape(4, 8, 8)
    (found,) = launch(kernel, x, shared_bytes=1024)
    x[0, 0, 3:] = 0
    np.testing.assert_array_equal(found[::-1, ::-1], x.mT if transpose != turn else x)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [("m16n8k8", np.float64), ("m8n8k4", np.float64), ("m16n8k32", np.int8), ("m16n8k32", float8_e4m3fn)],
    ids=name_of,
)
def test_mma_sync(launch, shape, dtype):
    @cuda.jit
    def kernel(a, b, c):
        a_part, b_part = register_array(a_layout.size, a.dtype), register_array(b_layout.size, b.dtype)
        acc = register_array(c_layout.size, c.dtype)
        for i in static_range(len(a_part)):
            a_part[i] = a[cuda.threadIdx.x * len(a_part) + i]
        for i in static_range(len(b_part)):
            b_part[i] = b[cuda.threadIdx.x * len(b_part) + i]
        ptx.mma_sync(acc, a_part, b_part)
        for i in static_range(len(acc)):
            c[cuda.threadIdx.x * len(acc) + i] = acc[i]

    @cuda.jit
    def packed_kernel(a, b, c):  # float8 cannot be set one element at a time
        a_part, b_part, acc = (
            register_array(16, a.dtype),
            register_array(8, b.dtype),
            register_array(4, c.dtype),
        )
        ptx.load_vector(a_part, a + 16 * cuda.threadIdx.x)
        ptx.load_vector(b_part, b + 8 * cuda.threadIdx.x)
        ptx.mma_sync(acc, a_part, b_part)
        ptx.store_vector(c + 4 * cuda.threadIdx.x, acc)

    def by_lane(matrix, fragment):
        return np.array([[matrix[place] for place in fragment.coords(lane)] for lane in range(32)])

    a_layout, b_layout, c_layout = (layout.mma_fragment(shape, operand, dtype) for operand in "abc")
    a, b = (np.random.default_rng(0).integers(-4, 5, (f.rows, f.cols)) for f in (a_layout, b_layout))
    arrays = by_lane(a, a_layout).astype(dtype), by_lane(b, b_layout).astype(dtype)
    c = np.zeros((32, c_layout.size), _dtypes.accumulator(np.dtype(dtype)))
    *_, c = launch(kernel if dtype == np.float64 else packed_kernel, *arrays, c)
    np.testing.assert_array_equal(c, by_lane(a @ b, c_layout))


@pytest.mark.parametrize(("cols", "cluster"), [(16, 1), (32, 1), (128, 1), (64, 2)])
def test_tensor_copies_and_mbarriers(launch, cols, cluster):
    """A box over the edge, loaded, read raw and through its layout, and stored over another edge."""
    memory, tile_layout = device.SharedPlan(), layout.Swizzled(16, cols, np.float16)
    tiles, ring = memory.tiles(tile_layout), memory.ring(1, 1, cluster)

    @cuda.jit
    def kernel(source, target, raw):
        ring.start()
        if cuda.threadIdx.x == 0:
            source.member(0, 1).load(tiles.at(0), 3, 8, ring.acquire(0, source.boxes.nbytes))
        ring.wait(0)
        for i in range(cuda.threadIdx.x, tile_layout.size, 32):
            raw[cuda.blockIdx.x * tile_layout.size + i] = tiles.at(0).data[i]
        if cuda.threadIdx.x == 0 and cuda.blockIdx.x == 0:
            target.store(tiles.at(0), 2, 0)
            ptx.tma_store_wait(0)
        cuda.syncwarp()
        ring.release(0)
        if cuda.threadIdx.x == 0:
            ring.drain(1)

    def wrap(source, target, raw):
        return tma_tensor_of(source, tile_layout, cluster), tma_tensor_of(target, tile_layout), raw

    source = np.random.default_rng(0).standard_normal((2, 14, cols)).astype(np.float16)
    arrays = source, np.ones((12, cols), np.float16), np.zeros((cluster, 16 * cols), np.float16)
    _, target, raw = launch(
        kernel, *arrays, wrap=wrap, blocks=cluster, shared_bytes=memory.nbytes, cluster=cluster
    )
    box = np.pad(source[1, 3:, 8:], ((0, 5), (0, 8)))
    np.testing.assert_array_equal(raw[:, tile_layout.offset(*np.indices(box.shape))], [box] * cluster)
    np.testing.assert_array_equal(target, np.r_[np.ones((2, cols)), box[:10]])


@pytest.mark.parametrize(
    ("a_type", "b_type", "order", "k_bytes", "cols", "from_registers"),
    [
        *((np.float16, np.float16, a + b, 128, 128, False) for a, b in itertools.product("CF", repeat=2)),
        (bfloat16, bfloat16, "CF", 32, 8, False),
        (bfloat16, bfloat16, "CC", 64, 48, False),
        (bfloat16, bfloat16, "FC", 64, 96, False),
        (bfloat16, bfloat16, "CC", 256, 64, True),
        (np.float32, np.float32, "CF", 256, 24, False),
        (np.int8, np.int8, "CF", 64, 32, False),
        (float8_e4m3fn, float8_e5m2, "CF", 128, 16, False),
    ],
    ids=name_of,
)
def test_wgmma(launch, a_type, b_type, order, k_bytes, cols, from_registers):
    depth, memory = k_bytes // np.dtype(a_type).itemsize, device.SharedPlan()
    a_tiles = memory.tiles(layout.Swizzled(64, depth, a_type, by_columns=order[0] == "F"))
    b_tiles = memory.tiles(layout.Swizzled(depth, cols, b_type, by_columns=order[1] == "F"))
    ring = memory.ring(1, 4)

    @cuda.jit
    def kernel(a, b, c):
        ring.start()
        if cuda.threadIdx.x == 0:
            full = ring.acquire(0, a.boxes.nbytes + b.boxes.nbytes)
            a.load(a_tiles.at(0), 0, 0, full)
            b.load(b_tiles.at(0), 0, 0, full)
        ring.wait(0)
        acc, top = register_array((cols // 8, 4), c.dtype), cuda.threadIdx.x // 32 * 16
        acc.fill(7)
        if from_registers:
            fragments = register_array((depth // 16, 1, 8), bfloat16)
            for i in static_range(depth // 16):
                load_a(fragments[i], a_tiles.at(0), top, 16 * i)
            device.wgmma_async_from_registers(acc, fragments.reshape(-1, 8), b_tiles.at(0), False)
        else:
            device.wgmma_async(acc, a_tiles.at(0), 0, b_tiles.at(0), False)
        device.wgmma_async(acc, a_tiles.at(0), 0, b_tiles.at(0), True)
        device.wgmma_wait_for(acc)
        for j in static_range(len(acc)):
            for element in static_range(4):
                row, col = ACCUMULATOR.coord(cuda.threadIdx.x % 32, element)
                c[(top + row) * cols + 8 * j + col] = acc[j, element]

    def wrap(a, b, c):
        return tma_tensor_of(a, a_tiles.layout), tma_tensor_of(b, b_tiles.layout), c

    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (64, depth)), rng.integers(-4, 5, (depth, cols))
    arrays = a.astype(a_type, order=order[0]), b.astype(b_type, order=order[1])
    c = np.zeros((64, cols), _dtypes.accumulator(np.dtype(a_type)))
    *_, c = launch(kernel, *arrays, c, wrap=wrap, threads=128, shared_bytes=memory.nbytes)
    np.testing.assert_array_equal(c, 2 * a @ b)


def test_atomics_and_counting_bits(launch):
    @cuda.jit
    def kernel(x):
        lane, shared = (
            cuda.threadIdx.x,
            ptx.shared_pointer(cuda.shared.array(0, np.uint8, alignment=16), x.dtype),
        )
        shared[lane] = 4
        cuda.syncwarp()
        ptx.atomic_add(shared, lane)
        x[lane] = ptx.fetch_add(x + 32 + lane, -3) + ptx.count_bits(-lane)
        if lane:
            x[64 + lane] = ptx.fetch_or(shared + lane, lane)
        cuda.syncwarp()
        x[96 + lane] = shared[lane]

    (found,) = launch(kernel, np.full((4, 32), 7, np.int32), shared_bytes=128)
    assert found[0].tolist() == [7 + (-lane % 2**32).bit_count() for lane in range(32)]
    assert found[1:].tolist() == [[4] * 32, [7] + [4] * 31, [500] + [lane | 4 for lane in range(1, 32)]]


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_minima_and_loads(launch, dtype):
    @cuda.jit
    def kernel(x):
        lane = cuda.threadIdx.x
        x[64 + lane] = ptx.fetch_min(x + lane, ptx.load_streaming(x + 32 + lane))
        x[96 + lane] = ptx.load_relaxed(x + lane)

    x = np.random.default_rng(0).integers(-9, 9, (4, 32)).astype(dtype)
    x[0, :2] = np.inf if dtype == np.float64 else 2**31 - 1
    least = np.minimum(x[0], x[1])
    np.testing.assert_array_equal(launch(kernel, x)[0], [least, x[1], x[0], least])


@pytest.mark.parametrize(("dtype", "step"), [(np.int32, 1), (np.int64, 2**40)])
def test_swaps_and_matches(launch, dtype, step):
    @cuda.jit
    def kernel(x):
        lane = cuda.threadIdx.x
        x[32 + lane] = ptx.compare_and_swap(x + lane, x[64], -1)
        x[96 + lane] = ptx.match_any(lane % 4)

    x = np.tile(np.arange(32, dtype=dtype) % 2 * step, (4, 1))
    (found,) = launch(kernel, x)
    assert found[:2].tolist() == [[-1, step] * 16, [0, step] * 16]
    assert (found[3].astype(np.uint32) == 0x11111111 << np.arange(32) % 4).all()


def test_reciprocal(launch):
    @cuda.jit
    def kernel(x):
        x[cuda.threadIdx.x] = ptx.reciprocal(x[cuda.threadIdx.x])

    x = np.r_[np.geomspace(1e-30, 1e30, 27) * np.resize([1, -1], 27), 0, -1e-39, np.inf, 3e38, np.nan]
    (found,) = launch(kernel, x := x.astype(np.float32), exact=False)
    np.testing.assert_array_max_ulp(found[:27], 1 / x[:27], 1)
    np.testing.assert_array_equal(found[27:], [np.inf, -np.inf, 0, 0, np.nan])


def test_clamp_magnitude(launch):
    @cuda.jit
    def kernel(x):
        x[cuda.threadIdx.x] = ptx.clamp_magnitude(x[cuda.threadIdx.x], 2.5)

    x = np.r_[np.linspace(-4, 4, 29), -np.inf, np.inf, np.nan].astype(np.float32)
    (found,) = launch(kernel, x)
    np.testing.assert_array_equal(found, [*x[:31].clip(-2.5, 2.5), 2.5])


@pytest.mark.parametrize("size", [2, 4])
def test_atomic_add_vector(launch, size):
    @cuda.jit
    def kernel(x):
        values = register_array(size, x.dtype)
        for i in static_range(size):
            values[i] = cuda.threadIdx.x + 100 * i
        ptx.atomic_add_vector(x + cuda.threadIdx.x % 2 * size, values)

    (found,) = launch(kernel, np.ones((2, size), np.float32), blocks=3)
    np.testing.assert_array_equal(found, 1 + 3 * (np.c_[[240, 256]] + 1600 * np.arange(size)))


@pytest.mark.parametrize("above", [False, True])
def test_blocks_take_turns(launch, above):
    """A block's step does not commute with the others', so only one order gives the result."""

    @cuda.jit
    def kernel(x, counters):
        if cuda.threadIdx.x == 0:
            ticket = ptx.fetch_add(counters, 1)
            if above:
                x[1 + ticket] = ptx.wait_until_above(counters + 1, ticket - 1)
            else:
                ptx.wait_until_equal(counters + 1, ticket)
            x[0] = (3 * x[0] + ticket) % 1009
            ptx.store_release(counters + 1, ticket + 1)

    x, counters = launch(kernel, np.zeros(41, np.int32), np.zeros(2, np.int32), blocks=40)
    assert x[0] == sum(ticket * 3 ** (39 - ticket) for ticket in range(40)) % 1009
    assert x[1:].tolist() == [ticket * above for ticket in range(40)] and counters.tolist() == [40, 40]


@pytest.mark.parametrize("wait", [ptx.wait_until_equal, ptx.wait_until_above])
def test_the_simulator_reports_a_turn_that_never_comes(wait):
    @cuda.jit
    def kernel(counter):
        wait(counter, 1)

    with nk.using("sim"), Call(None) as call, pytest.raises(nk.SimulationError, match="deadlock"):
        call.launch(kernel, (call.zeros(1, np.dtype(np.int32)),), 1, 1)


@cuda.jit
def bulk_sums(out, x):
    shared = ptx.shared_pointer(cuda.shared.array(32, np.float32, alignment=16), np.float32, 0)
    shared[cuda.threadIdx.x] = x[cuda.threadIdx.x]
    ptx.fence_proxy_async()
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        ptx.cp_async_bulk_store(out + 4, shared, 128)
        ptx.tma_store_commit()
        ptx.tma_store_wait_written(0)
        ptx.cp_async_bulk_add(out + 8, shared + 16, 64)
        ptx.tma_store_commit()
        ptx.tma_store_wait_written(0)


def test_bulk_stores_and_additions(launch):
    x, expected = np.arange(1, 33, dtype=np.float32), np.full(40, -1, np.float32)
    out, _ = launch(bulk_sums, expected, x)
    expected[4:36] = x
    expected[8:24] += x[16:]
    np.testing.assert_array_equal(out, expected)
