"""Other libraries' arrays, and streams."""

import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numba import cuda
from support import capturing

import numba_kernels as nk
from numba_kernels._graph.kernels.orientation import CHECKSUMS
from numba_kernels._runtime import driver
from numba_kernels.testing import assert_same_sparse, random_sparse

A = np.arange(24, dtype=np.float32).reshape(4, 6)
gpu = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(
    params=[
        "torch cpu",
        "jax",
        *(pytest.param(name, marks=gpu) for name in ("torch cuda", "cupy", "numba", "jax cuda")),
    ]
)
def convert(request):
    """Functions from NumPy to a library's array, and back."""
    name, _, place = request.param.partition(" ")
    module = pytest.importorskip(name)
    if name == "jax":
        return lambda x: module.device_put(x, module.devices(place or "cpu")[0]), np.asarray
    return {
        "torch": (lambda x: module.tensor(x, device=place), lambda x: x.cpu().numpy()),
        "cupy": (lambda x: module.asarray(x), lambda x: x.get()),
        "numba": (cuda.to_device, lambda x: x.copy_to_host()),
    }[name]


def test_results_are_of_the_first_arguments_library(backend, convert):
    there, back = convert
    a, blocked = there(A), nk.BlockedEll.from_dense(A.T, 2)
    results = [nk.matmul(a, A.T), nk.spmm(blocked, a), nk.attention(a, a[:1], a[:1])]
    for result, expected in zip(results, [A @ A.T, A.T @ A, np.tile(A[0], (4, 1))], strict=True):
        assert type(result) is type(a)
        assert getattr(result, "device", None) == getattr(a, "device", None)
        np.testing.assert_array_equal(back(result), expected)


class Producer:
    """An array of some other library, known only by DLPack."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OlderProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("array", [Producer(np.broadcast_to(A, A.shape)), OlderProducer(A)])
def test_read_only_and_older_dlpack_producers(backend, array):
    np.testing.assert_array_equal(nk.matmul(array, A.T), A @ A.T)
    with pytest.raises(ValueError, match="out is read-only"):
        nk.matmul(A, A.T, out=Producer(np.broadcast_to(np.zeros((4, 4)), (4, 4))))


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
def test_a_jax_tracer_is_told_what_to_use(transform):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"a .* is traced by jax.jit.*numba_kernels.jax"):
        getattr(jax, transform)(lambda x: nk.matmul(x, A.T).sum())(A)


def test_jax_does_not_round_a_result_in_silence(backend):
    jax = pytest.importorskip("jax")
    a = jax.numpy.asarray(A)
    for call in (
        lambda: nk.matmul(a, a.T, out_dtype=np.float64),
        lambda: nk.matmul(a, A.T.astype(float)),
        lambda: nk.attention(a, A.astype(float), a),
        lambda: nk.spmm(nk.BlockedEll.from_dense(A.T, 2), a, out_dtype=np.float64),
    ):
        with nk.trace() as trace, pytest.raises(TypeError, match=r"result is float64.*jax_enable_x64"):
            call()
        assert not [launch for launch in trace.launches if launch.kernel.startswith(("gemm", "att", "spmm"))]
        with jax.enable_x64():
            assert call().dtype == np.float64


def test_a_jax_result_stays_on_its_device():
    pytest.importorskip("jax")
    program = """
import jax, numpy as np, numba_kernels as nk
jax.config.update("jax_num_cpu_devices", 2)
x = jax.device_put(np.ones((4, 4), np.float32), second := jax.devices("cpu")[1])
blocks = nk.BlockedEll.from_dense(x, 2)
results = nk.matmul(x, x), *nk.attention(x, x, x, return_lse=True), blocks.values, blocks.T.values, blocks @ x
assert all(result.device == second for result in results)
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"NUMBA_KERNELS_BACKEND": "cpu"}
    )


def test_blocks_stay_in_their_library(backend, convert):
    there, back = convert
    a = nk.BlockedEll.from_dense(there(A), 4).astype(np.float16)
    assert type(a.values) is type(there(A))
    np.testing.assert_array_equal(back(a @ there(A.T.astype(np.float16))), (A @ A.T).astype(np.float16))


def test_out_is_written_in_place_or_refused(backend, convert):
    there, back = convert
    out = there(np.ones((4, 4), np.float32))
    if "jax" in type(out).__module__:
        with pytest.raises(ValueError, match="immutable"):
            nk.matmul(A, A.T, out=out)
    else:
        assert nk.matmul(A, A.T, beta=2, out=out) is out
        np.testing.assert_array_equal(back(out), A @ A.T + 2)


def test_an_unknown_library_through_dlpack(backend):
    class Foreign:
        __dlpack__, __dlpack_device__ = A.T.__dlpack__, A.T.__dlpack_device__

    np.testing.assert_array_equal(nk.matmul(Foreign(), A), A.T @ A)


def test_torch_bfloat16(backend, torch):
    eye = torch.eye(16, dtype=torch.bfloat16, device="cuda" if backend == "cuda" else "cpu")
    result = nk.matmul(1.5 * eye, eye)
    assert result.dtype == torch.bfloat16 and torch.equal(result, 1.5 * eye)


def test_a_gradient_is_never_lost_silently(torch):
    a = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(ValueError, match=r"numba_kernels\.torch"):
        nk.matmul(a, a)
    with torch.no_grad():
        assert nk.matmul(a, a).sum() == 8


def test_a_lazy_conjugate_is_resolved(backend, torch):
    a = torch.tensor([[1 + 2j]], device="cuda" if backend == "cuda" else "cpu")
    assert nk.matmul(a.conj(), a).item() == 5


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_torch_sparse(backend, torch, layout):
    matrix = random_sparse(np.random.default_rng(0), (9, 9), 0.5)
    matrix.eliminate_zeros()
    tensor = torch.tensor(matrix.toarray(), device="cuda" if backend == "cuda" else "cpu")
    tensor = tensor.to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    result = nk.masked_spgemm(tensor, tensor, matrix)
    assert (result.layout, result.device) == (torch.sparse_csr, tensor.device)
    assert_same_sparse(nk.Csr(result).to_scipy(), nk.masked_spgemm(matrix, matrix, matrix))
    clustering = nk.clustering(tensor.half().requires_grad_())
    assert (clustering.device, clustering.tolist()) == (tensor.device, nk.clustering(matrix).tolist())


@gpu
def test_cupy_sparse_stays_on_the_device(cupy, monkeypatch):
    matrix = random_sparse(np.random.default_rng(0), (90, 90), 0.5)
    device = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(matrix)
    sizes, download = [], driver.download
    with monkeypatch.context() as patch:
        patch.setattr(driver, "download", lambda *args: (sizes.append(args[2]), download(*args)))
        result = nk.masked_spgemm(device, device.T, device.tocoo(), empty="drop")
        count, triangles, truss = (
            nk.triangle_count(device),
            nk.triangles(device.tocoo()),
            nk.k_truss(device.T, 40),
        )
    assert max(sizes) <= 8 * (CHECKSUMS + 1) < matrix.indptr.nbytes  # only counts and checksums
    assert type(result) is type(truss) is type(device)
    np.testing.assert_array_equal(triangles.get(), nk.triangles(matrix))
    assert_same_sparse(sp.csr_array(truss.get()), nk.k_truss(matrix, 40).astype(float))
    assert_same_sparse(sp.csr_array(result.get()), nk.masked_spgemm(matrix, matrix.T, matrix, empty="drop"))
    assert count == nk.triangle_count(matrix)


@gpu
@pytest.mark.parametrize("shape", [(64, 64), (33, 35), (8, 9001)], ids=["aligned", "copied", "split"])
def test_a_repeated_call_follows_its_new_arrays(torch, shape):
    """The first call has one array twice, at the same address; later ones have two, at other addresses."""
    arrays = [torch.randint(-1, 2, shape, device="cuda").half() for _ in range(3)]
    for a, b in zip(arrays, [arrays[0], arrays[2], arrays[0]], strict=True):
        assert torch.equal(nk.matmul(a, b.T, out_dtype="float32"), a.float() @ b.float().T)
        assert torch.equal(nk.BlockedEll.from_dense(a[:, :32], 16) @ b[:, :32].T, a[:, :32] @ b[:, :32].T)
        assert torch.equal(nk.attention(a[:, :32], a[:1, :32], b[:1, :32]), b[:1, :32].expand(len(a), 32))


@gpu
def test_strided_device_views(cupy):
    a, out = cupy.asarray(np.arange(400).reshape(20, 20) % 5, np.float16), cupy.zeros((12, 12), np.float16)
    nk.matmul(a[1:7, ::-1], a[:, 3:15:2], out=out[::2, ::-2])
    expected = np.zeros((12, 12))
    expected[::2, ::-2] = a.get()[1:7, ::-1] @ a.get()[:, 3:15:2]
    np.testing.assert_array_equal(out.get(), expected)


@gpu
@pytest.mark.large
@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_is_ordered_on_a_side_stream_and_does_not_block(torch, explicit):
    a, side = torch.zeros(64, 64, device="cuda"), torch.cuda.Stream()
    nk.matmul(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        a.fill_(0)
        torch.empty_like(a)  # the first allocation on a stream may block
        torch.cuda._sleep(1_000_000_000)
        a.fill_(1)
        result = None if explicit else nk.matmul(a, a)
    result = nk.matmul(a, a, stream=side) if explicit else result
    assert not side.query()
    side.synchronize()
    assert (result == 64).all()


@gpu
def test_cupy_and_numba_side_streams(cupy):
    slow = cupy.ElementwiseKernel(
        "", "float32 x", "long long t = clock64(); while (clock64() - t < 99999999); x = 1", "slow"
    )
    a, side = cupy.zeros((8, 8), np.float32), cupy.cuda.Stream(non_blocking=True)
    nk.matmul(a, a)
    cupy.cuda.Device().synchronize()
    with side:
        slow(a)
        from_numba = nk.matmul(cuda.as_cuda_array(a, sync=False), a)
        assert (nk.matmul(a, a) == 8).all()
    assert (from_numba.copy_to_host() == 8).all()


@gpu
def test_calls_can_be_captured_in_a_graph(torch):
    a = torch.ones(33, 33, dtype=torch.float16, device="cuda")  # odd rows need scratch memory
    blocked = nk.BlockedEll.from_dense(a, 16)
    held = nk.Csr.from_scipy(sp.csr_array(np.ones((70, 70)))).to_device()

    def calls():
        dense = (
            nk.matmul(a, a),
            nk.attention(a, a, a),
            blocked @ a,
            blocked.T @ a,
            nk.sddmm(blocked, a, a).values,
        )
        return *dense, nk.masked_spgemm(held, held, held, stream=torch.cuda.current_stream())

    calls()
    with capturing() as graph:
        *results, masked = calls()
    a.fill_(2)
    graph.replay()
    assert [result.unique().tolist() for result in results] == [[132], [2], [66], [66], [0, 132]]
    assert (masked.to_scipy().data == 70).all()


@gpu
@pytest.mark.large
def test_out_of_memory_gives_the_size_and_the_next_call_works(torch):
    one = torch.ones(1, 1, device="cuda")
    with pytest.raises(MemoryError, match="4,398,046,511,104 bytes"):
        nk.matmul(one.expand(2**20, 1), one.expand(1, 2**20))
    assert nk.matmul(one, one).item() == 1


def test_arrays_on_different_gpus(monkeypatch):
    def on_gpu(address):
        interface = {"shape": (2, 2), "typestr": "<f4", "data": (address, False), "version": 3}
        return SimpleNamespace(__cuda_array_interface__=interface)

    monkeypatch.setattr(driver, "ordinal_of", lambda address: address // 1024)
    with pytest.raises(ValueError, match="a is on GPU 0 and b on GPU 1; expected all the arrays on one"):
        nk.matmul(on_gpu(512), on_gpu(1024))
    with pytest.raises(ValueError, match="q is on GPU 1 and v on GPU 0"):
        nk.attention(on_gpu(1024), on_gpu(1024), on_gpu(512))


@gpu
@pytest.mark.large
@pytest.mark.parametrize("name", ["torch", "cupy", "numba", "jax"])
def test_device_calls_neither_wait_nor_visit_the_host(torch, monkeypatch, name):
    """The input comes late, from another library's side stream. Results are dropped while the GPU is busy."""
    module, side = pytest.importorskip(name), torch.cuda.Stream()
    ones, late = np.ones((33, 33), np.float16), torch.zeros(33, 33, dtype=torch.float16, device="cuda")
    there, back, own_stream = {
        "torch": lambda: (lambda x: module.tensor(x).cuda(), lambda x: x.cpu(), torch.cuda.stream(side)),
        "cupy": lambda: (module.asarray, lambda x: x.get(), module.cuda.Stream(non_blocking=True)),
        "numba": lambda: (
            lambda x: cuda.to_device(x, cuda.stream()),
            lambda x: x.copy_to_host(),
            nullcontext(),
        ),
        "jax": lambda: (module.numpy.asarray, np.asarray, nullcontext()),
    }[name]()
    eye, blocked = there(np.eye(33, dtype=np.float16)), nk.BlockedEll.from_dense(there(ones), 16)
    torch.cuda.synchronize()

    def calls():
        for _ in range(2 if name == "jax" else 15):  # with JAX, only about 30 calls can be queued
            x = nk.matmul(eye, late)
            if name != "numba":
                x = abs(x)  # the library's own kernel, on its own stream
            results = nk.matmul(x, x), nk.attention(x, x, x), blocked @ x, nk.sddmm(blocked, x, x).values
        return results

    with torch.cuda.stream(side), own_stream:
        late.fill_(1)
        calls()
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        late.fill_(2)
        with monkeypatch.context() as patch:
            for function in ("upload", "download", "synchronize"):
                patch.delattr(driver, function)
            results = calls()
        assert not side.query()
        assert [np.unique(back(result)).tolist() for result in results] == [[132], [2], [66], [0, 132]]


@gpu
@pytest.mark.large
@pytest.mark.parametrize("dropped", ["an input", "a result"])
def test_memory_in_use_on_another_stream_is_not_reused(torch, dropped):
    side, ones = torch.cuda.Stream(), torch.ones(64, 64, device="cuda")
    of_numba, out = cuda.as_cuda_array(ones), torch.zeros_like(ones)
    a = ones * 64 if dropped == "an input" else nk.matmul(of_numba, of_numba)
    seen_by_torch = torch.as_tensor(a, device="cuda")
    nk.matmul(ones, ones, alpha=3, out=out, stream=side)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        if dropped == "a result":
            out.copy_(seen_by_torch)
    if dropped == "an input":
        nk.matmul(a, ones, alpha=1 / 64, out=out, stream=side)
    del a, seen_by_torch
    others = [(torch.zeros_like(ones), nk.matmul(of_numba, of_numba, alpha=3)) for _ in range(8)]
    torch.cuda.synchronize()
    assert (out == 64).all() and (others[-1][1].copy_to_host() == 192).all()


@gpu
def test_a_prepared_call_follows_all_that_matters_of_a_tensor(torch, monkeypatch):
    a, b = torch.randint(-1, 2, (2, 64, 64), device="cuda").half()
    out, shifted = torch.empty_like(a), torch.cat([a.ravel(), b.ravel()])[8:4104].view(64, 64)
    for _ in range(2):
        for left, alpha in ((a, 1), (a, 2), (b, 1), (shifted, 1), (torch._neg_view(a), 1), (a[:40], 1)):
            assert torch.equal(nk.matmul(left, b, alpha=alpha), alpha * left @ b)
        assert nk.matmul(a, b, out=out) is out and torch.equal(out, a @ b)
        assert torch.equal(nk.matmul(twice := a.clone(), b, out=twice), a @ b)
        with nk.using("cpu"), nk.trace() as trace:
            nk.matmul(a, b, alpha=1)
        assert trace.launches[0].backend == "cpu"
    with pytest.raises(ValueError, match="gradient"):
        nk.matmul(a.clone().requires_grad_(), b, alpha=1)
    monkeypatch.delattr("numba_kernels._gemm.api.view")
    with nk.trace() as trace:
        assert torch.equal(nk.matmul(b, a, alpha=1), b @ a)
    assert [launch.backend for launch in trace.launches] == ["cuda"]
