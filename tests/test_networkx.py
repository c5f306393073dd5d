"""The NetworkX backend. NetworkX reads the entry points on import, so those are tried in new processes."""

import os
import re
import subprocess
import sys
import tomllib
from fractions import Fraction
from importlib.metadata import entry_points
from pathlib import Path

import networkx as nx
import pytest

import _numba_kernels_networkx
from numba_kernels import _networkx

ROOT = Path(__file__).parents[1]
FUNCTIONS = set(_numba_kernels_networkx.backend_info()["functions"])


@pytest.fixture
def run_python(tmp_path):
    """With the package's entry points, which a checkout that is not installed gets from pyproject.toml."""
    if not entry_points(group="networkx.backends", name="numba_kernels"):
        groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
        lines = [
            f"[{group}]\nnumba_kernels = {points['numba_kernels']}\n" for group, points in groups.items()
        ]
        (folder := tmp_path / "checkout-0.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: checkout\nVersion: 0\n")
        (folder / "entry_points.txt").write_text("".join(lines))

    def run(*args, **variables):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"} | variables
        done = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]

    return run


@pytest.mark.slow
def test_networkx_dispatches_to_us_and_imports_us_only_then(run_python):
    program = """
import sys, networkx as nx
assert "numba_kernels" in nx.triangles.backends and "numba_kernels" in nx.pagerank.__doc__
assert not {"numba_kernels", "numba", "numpy"} & set(sys.modules)
import numba_kernels as nk
with nk.trace() as trace:
    assert nx.triangles(nx.complete_graph("abcd"), backend="numba_kernels") == dict.fromkeys("abcd", 3)
assert trace.launches
"""
    run_python("-W", "error::RuntimeWarning", "-c", program)


@pytest.mark.slow
def test_networkx_s_own_tests_pass(run_python, tmp_path):
    folder, log = Path(nx.__file__).parent / "algorithms", tmp_path / "log"
    files = [
        "tests/test_cluster",
        "tests/test_core",
        "tests/test_link_prediction",
        "link_analysis/tests/test_pagerank",
    ]
    files += [f"shortest_paths/tests/test_{name}" for name in ("unweighted", "weighted", "generic")]
    options = "-q", "-p", "no:cacheprovider", "-c", os.devnull, f"--log-file={log}", "--log-file-level=DEBUG"
    paths = (str(folder / f"{file}.py") for file in files)
    run_python(
        "-m", "pytest", *options, *paths, NETWORKX_TEST_BACKEND="numba_kernels", NETWORKX_FALLBACK_TO_NX="1"
    )
    assert set(re.findall(r"Using backend 'numba_kernels' for call to '(\w+)'", log.read_text())) == FUNCTIONS


def ours(name, graph, *args, **options):
    """What NetworkX does with a backend."""
    if (reason := _networkx.can_run(name, (graph, *args), options)) is not True:
        raise NotImplementedError(reason)
    return getattr(_networkx, name)(_networkx.convert_from_nx(graph), *args, **options)


def test_results_are_networkx_s(fast_backend):
    graph = nx.les_miserables_graph()
    graph.add_node("nobody")
    for name, args in [
        ("clustering", [["Valjean", "nobody", "no node"]]),
        ("transitivity", []),
        ("single_source_shortest_path_length", ["Cosette", 1.5]),
        ("single_source_dijkstra_path_length", ["Cosette", 3]),
    ]:
        found, expected = ours(name, graph, *args), getattr(nx, name)(graph, *args)
        assert found == expected
        assert "path" not in name or repr(list(found.values())) == repr(list(expected.values()))
    assert nx.utils.graphs_equal(ours("k_truss", graph, 6), nx.k_truss(graph, 6))


@pytest.mark.parametrize(
    ("name", "graph", "options"),
    [
        ("clustering", nx.DiGraph([(0, 1)]), {}),
        ("clustering", nx.path_graph(2), {"weight": "weight"}),
        ("jaccard_coefficient", nx.Graph([(0, 0)]), {}),
        ("pagerank", nx.path_graph(2), {"personalization": {0: 1}}),
        *[
            ("single_source_dijkstra_path_length", nx.Graph([(0, 1, {"weight": weight})]), {"source": 0})
            for weight in (-1, None, Fraction(1, 3), 2**53 + 1, float("inf"))
        ],
    ],
)
def test_what_we_would_answer_differently_is_declined(name, graph, options):
    with pytest.raises(NotImplementedError):
        ours(name, graph, **options)
