import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numba_kernels as nk
from numba_kernels._sparse import edge_lists, files

EDGES = [(10, 2), (2, 7), (7, 10), (7, 500)]
ADJACENCY = [[0, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]]
MARKET = "%%MatrixMarket matrix coordinate real general\n4 4 4\n3 1 5\n1 2 6\n2 3 7\n2 4 8\n"


@pytest.fixture(params=["as small", "as large"])
def read(tmp_path, monkeypatch, request):
    if request.param == "as large":  # those go to the compiled reader first
        monkeypatch.setattr(edge_lists, "_LARGE", 0)

    def read(content, **options):
        path = tmp_path / "edges.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return nk.read_graph(path, **options)

    return read


@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "{} {}\n"),
        ("", "{}.0,{}.0\n"),
        ("# nodes: 4\n% more\n\n", "{}\t{}\r\n"),
        ("\ufeffsource,target\n", "{},{}\n"),
        ("left;right;when\n", "{};{};2020-01-01 10:00\n"),
        ("", "{} {}\r"),
        ("", "{}\t{}\t2020-01-01 10:00, UTC\n"),
        ("", "{} {} {{'weight': 2, 'colour': 'red'}}\n"),
        ("", "{} , {},\n"),
        ("sep=;\r\nu;v;w\r\n", "{};{};0,5\r\n"),
        ("Friends, as of 2020\n\nsource,target,when\n", "{},{},3\n"),
        ("Friends;;\nexported by hand;;\n;;\nu;v;w\n", "{};{};1\n"),
        ("Edges 2020 of my graph\n", "{} {}\n"),
        ("Friends\n", "{},{}\n"),
        ("My graph\n", "  {}   {}  0.5\n\n"),
        ('"a","b"\n,\n', '"{}", "{}"\n'),
    ],
)
def test_edge_lists_as_people_write_them(read, top, line, repeats):
    text = top + "".join(line.format(*edge) for edge in EDGES * repeats)
    for content in (text, gzip.compress(text.encode()), text.lstrip("\ufeff").encode("utf-16")):
        graph, labels = read(content, return_labels=True)
        assert graph.toarray().tolist() == ADJACENCY
        assert labels.tolist() == [2, 7, 10, 500]


def test_names(read):
    graph, labels = read('From,To\n"Lee, A",bob\nbob,9\n', return_labels=True, directed=True)
    assert labels.tolist() == ["9", "Lee, A", "bob"]
    assert graph.toarray().tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert read("ann bob\nbob cy\n").nnz == 4
    assert read("ann bob\nbob cy\n", header=True).nnz == 2


def test_a_title_above_names(read):
    for top in ("Friends\n", "Friends\nsource,target\n"):
        assert read(top + "ann,bob\nbob,cy\n", return_labels=True)[1].tolist() == ["ann", "bob", "cy"]


def test_saying_whether_there_is_a_header_stops_the_guessing(read):
    assert read("1 2\n" * 40 + "3 NA\n", header=False, return_labels=True)[1].tolist() == [
        "1",
        "2",
        "3",
        "NA",
    ]


@given(
    edges=st.lists(st.tuples(*[st.integers(0, 9) | st.integers(-(2**64), 2**64)] * 2), min_size=1),
    line=st.sampled_from(["{} {}\n", "x,{1}, y ,{0}\r\n", "\t{1}\t{0}\n"]),
)
def test_any_ids(read, edges, line):
    columns = {"x": (3, 1), "\t": (1, 0)}.get(line[0], (0, 1))
    graph, labels = read(
        "".join(line.format(*edge) for edge in edges),
        columns=columns,
        directed=True,
        return_labels=True,
        header=False,
    )
    assert labels.tolist() == sorted({vertex for edge in edges for vertex in edge})
    assert {tuple(labels[[u, v]]) for u, v in zip(*graph.tocoo().coords, strict=True)} == set(edges)


def test_a_clean_file_is_not_read_line_by_line(tmp_path, monkeypatch):
    monkeypatch.delattr(edge_lists, "_read_any")
    path = tmp_path / "edges.csv"
    path.write_text("# note\nfrom,to,w\n" + "".join(f"{i},{i + 10**15},0.5\r\n" for i in range(20_000)))
    assert nk.read_graph(path, weight="w").sum() == nk.read_graph(path, directed=True).sum() == 20_000


def test_a_header_that_claims_more_than_memory_holds(read, monkeypatch):
    monkeypatch.setattr(files, "memory_of", lambda device: 2**34)
    with pytest.raises(MemoryError, match=r"edges.txt: line 2: .*48,000,000,000 bytes"):
        read(MARKET.replace("4 4 4", "2000000000 2000000000 4"))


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
        (MARKET[:-6], {}, "line 5: the file is cut off"),
        (MARKET.replace("4 4 4", "4 4 99999999999"), {}, "cut off"),
        (MARKET.replace("2 4 8", "2 5 8"), {}, "Line 6"),
        (MARKET.replace("4 4 4", "4 5 4"), {}, "square"),
        (gzip.compress(b"1 2\n" * 99)[:-9], {}, "gzip"),
        ("a b\nb \xe9\n".encode("latin-1"), {}, "line 2: .*UTF-8"),
        (b"1 2\n3 4\0\0", {}, "line 2: .*NUL"),
        ("source,target\n(id),(id)\n1,2\n2,3\n", {}, "line 2: .* has text where"),
        ("u,v\n(id),(id)\n1,2\n2,3\n", {}, "line 2: .* second row of text"),
        ("u,v\n1,2\n" + "2,3\n" * 40 + "u,v\n3,4\n", {}, "line 43: it repeats the header"),
        ("1 2\n" * 40 + "3 NA\n", {}, "line 41: '3 NA' has text where"),
        ("1 2\n" * 40 + "3 nan\n", {}, "line 41: '3 nan' has text where"),
        ("1 2\n" * 40 + "3 4x\n", {}, "line 41: '3 4x' has text where"),
        ("1,2\n" * 40 + "3 4,5\n", {}, "line 41: '3 4,5' has text where"),
        ("My three friends\nann bob\nbob cy\n", {}, "line 1: .* may be a title"),
        ("3 3 2\n1 2\n2 3\n", {}, "line 1: .* may be a title"),
        ('a,b\n"c,d\n', {}, "line 2: its quotes"),
        ("1 2\n" * 30 + "3\n", {}, "line 31: '3' has nothing in column 1"),
        ("1,2,3\n1,3,heavy\n", {"weight": 2}, "line 2: the weight is 'heavy'"),
        ("a,b\n1,2\n", {"weight": "w"}, "no column 'w'"),
        ("w,u,v\n0.5,1,2\n", {}, "line 2: a vertex is a fraction"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=f"edges.txt: .*{message}"):
        read(content, **options)


@pytest.mark.parametrize("rows", ["0,5,6\n1,6,7\n", "a,x,y\nb,y,z\n"])
def test_ends_named_in_other_columns_are_not_passed_over(read, rows):
    text = "id,source,target\n" + rows
    with pytest.raises(ValueError, match=r"edges.txt: line 1: .*columns=\('source', 'target'\)"):
        read(text)
    assert read(text, columns=("source", "target")).shape == read(text, columns=(1, 2)).shape == (3, 3)
    assert read(text, header=True).shape == (4, 4)


@pytest.mark.parametrize("directed", [False, True])
def test_many_ids_with_repeated_edges(read, directed):
    rng = np.random.default_rng(0)
    ends = rng.choice(rng.integers(-(10**12), 10**12, 9000), (30_000, 2))
    ends = np.r_[ends, rng.permuted(ends[:3000], axis=1)].tolist()
    text = "".join(f"{u},{v},{line}\n" for line, (u, v) in enumerate(ends, 1))
    graph, labels = read(text, weight=2, directed=directed, return_labels=True)
    expected = {}
    for line, (u, v) in enumerate(ends, 1):
        for edge in [(u, v), (v, u)][: 1 if directed else 2]:
            expected.setdefault(edge, line)
    rows, cols = graph.tocoo().coords
    assert list(zip(zip(labels[rows], labels[cols], strict=True), graph.data, strict=True)) == sorted(
        expected.items()
    )
