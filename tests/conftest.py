import gc
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import HAS_GPU, forget_programs

import numba_kernels as nk

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
gc.set_threshold(100_000)  # at the default, collecting takes a quarter of the simulator's time
# On a GPU, each step of shrinking would compile kernels.
_SHRINKS = not HAS_GPU and os.environ.get("NUMBA_KERNELS_TEST_SHRINKS") != "0"
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("NUMBA_KERNELS_TEST_EXAMPLES", 12)),
    phases=list(Phase) if _SHRINKS else [Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # One fresh kernel cache for the whole run, which its workers inherit.
    if "NUMBA_KERNELS_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        os.environ["NUMBA_KERNELS_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_collection_modifyitems(config, items):
    seen, dropped = Counter(), set()
    for item in items:
        if (mark := item.get_closest_marker("simulates_every")) and "sim" in item.callspec.id.split("-"):
            if seen[item.function] % mark.args[0]:
                dropped.add(item)
            seen[item.function] += 1
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no GPU")


_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _backends(*names):
    @pytest.fixture(params=names)
    def fixture(request):
        with nk.using(request.param):
            yield request.param

    return fixture


backend = _backends("sim", "cpu", _CUDA)
kernel_backend = _backends("sim", _CUDA)  # those that run the kernels
fast_backend = _backends("cpu", _CUDA)  # for sizes that the simulator would take minutes over


@pytest.fixture(autouse=True)
def fresh_programs(monkeypatch):
    """A test that replaces host code must neither meet nor leave a call that was prepared from other code."""
    replace = monkeypatch.setattr
    monkeypatch.setattr = lambda *args, **named: (replace(*args, **named), forget_programs())
    forget_programs()


@pytest.fixture
def run_kernel(kernel_backend):
    """Launches a user's kernel: Numba's usual way on the GPU, else on the simulator."""
    return (lambda kernel: kernel) if kernel_backend == "cuda" else nk.simulate


@pytest.fixture
def data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("NUMBA_KERNELS_TEST_DATA", default))
    if not (folder / "manifest.json").exists():
        pytest.skip("the real graphs and matrices are absent; set NUMBA_KERNELS_TEST_DATA")
    return folder
