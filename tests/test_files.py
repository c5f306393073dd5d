import gzip

import numpy as np
import pytest

import numba_kernels as nk

EDGES = [(10, 2), (2, 7), (7, 10), (7, 500)]
ADJACENCY = [[0, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]]
MARKET = "%%MatrixMarket matrix coordinate real general\n4 4 4\n3 1 5\n1 2 6\n2 3 7\n2 4 8\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "edges.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return nk.read_graph(path, **options)

    return read


@pytest.mark.parametrize("repeats", [1, 10], ids=["short", "long"])  # long files take the quick reader
@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "{} {}\n"),
        ("", "{}.0,{}.0\n"),
        ("# nodes: 4\n% more\n\n", "{}\t{}\r\n"),
        ("\ufeffsource,target\n", "{},{}\n"),
        ("left;right;when\n", "{};{};2020-01-01 10:00\n"),
        ("My graph\n", "  {}   {}  0.5\n\n"),
        ('"a","b"\n,\n', '"{}", "{}"\n'),
    ],
)
def test_edge_lists_as_people_write_them(read, top, line, repeats):
    text = top + "".join(line.format(*edge) for edge in EDGES * repeats)
    for content in (text, gzip.compress(text.encode())):
        graph, labels = read(content, return_labels=True)
        assert graph.toarray().tolist() == ADJACENCY
        assert labels.tolist() == [2, 7, 10, 500]


def test_names(read):
    graph, labels = read('From,To\n"Lee, A",bob\nbob,9\n', return_labels=True, directed=True)
    assert labels.tolist() == ["9", "Lee, A", "bob"]
    assert graph.toarray().tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert read("ann bob\nbob cy\n").nnz == 4
    assert read("ann bob\nbob cy\n", header=True).nnz == 2


def test_ids_past_64_bits(read):
    assert read(f"{2**70} 5\n", return_labels=True)[1].tolist() == [5, 2**70]


@pytest.mark.parametrize("repeats", [1, 10])
def test_a_repeated_edge_keeps_its_first_weight(read, repeats):
    text = "w,u,v\n" + "0.5,1,2\n9,2,1\n3,2,2\n" * repeats
    assert read(text, columns=("u", "v"), weight="w").toarray().tolist() == [[0, 0.5], [0.5, 3]]
    assert read(text, columns=(1, 2), weight=0, directed=True).toarray().tolist() == [[0, 0.5], [9, 3]]


def test_an_empty_file_is_an_empty_graph(read):
    assert read("# nothing\n").shape == (0, 0)


def test_matrix_market(read):
    untidy = "%%matrixMARKET Matrix COORDINATE Real General\n% note\n\n  4  4 4\n"
    untidy += "\n3 1   5\n 1\t2 6\n2 3 7\n\n2 4 8 "
    for text in (MARKET, untidy):
        assert read(text).toarray().tolist() == ADJACENCY
        np.testing.assert_array_equal(read(text, weight=2, directed=True).data, [6, 7, 8, 5])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (MARKET.replace("4 4 4", "4 4"), {}, "line 2: the size line is '4 4'"),
        (MARKET[:-6], {}, "Truncated"),
        (MARKET.replace("4 4 4", "4 4 99999999999"), {}, "cut off"),
        (MARKET.replace("2 4 8", "2 5 8"), {}, "Line 6"),
        (MARKET.replace("4 4 4", "4 5 4"), {}, "square"),
        (gzip.compress(b"1 2\n" * 99)[:-9], {}, "gzip"),
        ("1 2\n".encode("utf-16"), {}, "UTF-8"),
        ("1 2\n" * 30 + "3\n", {}, "line 31: '3' has nothing in column 1"),
        ("1,2,3\n1,3,heavy\n", {"weight": 2}, "line 2: the weight is 'heavy'"),
        ("a,b\n1,2\n", {"weight": "w"}, "no column 'w'"),
        ("w,u,v\n0.5,1,2\n", {}, "line 2: a vertex is a fraction"),
    ],
    ids=range(11),
)
def test_errors_name_the_file_and_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=f"edges.txt: .*{message}"):
        read(content, **options)
