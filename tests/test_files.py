import gzip
import io

import networkx as nx
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import numba_kernels as nk
from numba_kernels._sparse import edge_lists, files, matrix_market

EDGES = [(10, 2), (2, 7), (7, 10), (7, 500)]
ADJACENCY = [[0, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]]
MARKET = "%%MatrixMarket matrix coordinate real general\n4 4 4\n3 1 5\n1 2 6\n2 3 7\n2 4 8\n"


@pytest.fixture(params=["whole", "in pieces", "as text"])
def read(tmp_path, monkeypatch, request):
    if request.param == "in pieces":
        monkeypatch.setattr("numba_kernels._sparse.text._PIECE", 9)
    if request.param == "as text":  # the quick way must give what the other gives
        monkeypatch.setattr(edge_lists._Body, "with_integer_labels", lambda body: None)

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
    monkeypatch.delattr(edge_lists._Body, "with_any_labels")
    path = tmp_path / "edges.csv"
    path.write_text("# note\nfrom,to,w\n" + "".join(f"{i},{i + 10**15},0.5\r\n" for i in range(20_000)))
    path.write_text(path.read_text().replace("\n5,", "\n5.0,"))
    assert nk.read_graph(path, weight="w").sum() == nk.read_graph(path, directed=True).sum() == 20_000


def test_a_header_that_claims_more_than_memory_holds(read, monkeypatch):
    monkeypatch.setattr(matrix_market, "memory_of", lambda device: 2**34)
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
        (MARKET.replace("2 4 8", "2 5 8"), {}, "line 6: .*a column from 1 to 4"),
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


def lines(text):
    return text.replace(" / ", "\n") + "\n"


def counts(graph):
    """Vertices, edges and triangles."""
    return graph.shape[0], graph.nnz // 2, int((graph @ graph * graph).sum()) // 6


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("source,target / tea,#cake / #cake,#jam / #jam,tea", {"comments": ()}),
        ("! note / tea #cake / #cake #jam / #jam tea", {"comments": "!"}),
        ("c a kite / p edge 3 3 / e 1 2 / e 2 3 / e 3 1", {"comments": ["c", "p"], "columns": (1, 2)}),
        (",u,v / 0,10,20 / 1,20,30 / 2,30,10", {"columns": ("u", "v")}),
        ("#source target / # a note / a b / #a c / b c / c a", {}),
        ("a b {'weight': 1, 'color': 'r'} / b c {'weight': 1, 'color': 'g'} / c a {'a': (1, 2)}", {}),
        ("a b 0,5 / b c 1,5 / c a 2", {}),
        ("protein1 protein2 score / A B 3 / B C 1 / C A 2", {}),
        ("who whom when / A B 2020-01-01 / B C 2021-01-01 / C A 2022-01-01", {}),
        ("gene_a,gene_b / TP53,MDM2 / MDM2,ATM / ATM,TP53", {}),
        ("follower,followee / ann,bob / bob,cy / cy,ann", {}),
        ("A B NA / B C 1 / C A 2", {}),
        ("A B heavy / B C 1 / C A 2", {}),
        ("node1 node2 / node2 node3 / node3 node1", {}),
        ("u v / v w / w u", {}),
        ("7 007 / 007 +7 / +7 7", {}),
        ("0 -0 / -0 1 / 1 0", {}),
        ("1.0 1.00 / 1.00 2 / 2 1.0", {}),
        ("1e3 1000 / 1000 2e3 / 2e3 1e3", {}),
        ("1.0e+00 2.000000000000000000e+00 / 2.0e+00 1e+05 / 100000 1", {}),
        ("9007199254740992 9007199254740993 / 9007199254740993.0 5.0 / 5 9007199254740992", {}),
        ("1,2 # first / 2,3 / 3,1 # last", {}),
        ("Ann Lee|Bob Ray / Bob Ray|Cy / Cy|Ann Lee", {}),
        ("sp|P1|A sp|P2|B / sp|P2|B sp|P3|C / sp|P3|C sp|P1|A", {}),
        ("1 2 / 2 3 0.5 / 3 1", {}),
        ("0 1 1 / 1 2 1 / 2 0 7", {}),
    ],
)
def test_a_triangle_however_it_is_written(read, content, options):
    assert counts(read(lines(content), **options)) == (3, 3, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "source,target / tea,#cake / #cake,#jam / #jam,tea",
            r"line 3: .* may be an edge; say comments=\(\)",
        ),
        ("#cake tea / tea jam", "line 1: .*comments="),
        ("#cake,#jam / #jam,#tea", "line 1: .*comments="),
        ("c a kite / p edge 4 4 / e 1 2 / e 2 3 / e 3 1 / e 3 4", "line 2: .* looks like DIMACS"),
        ("<!DOCTYPE html> / <html lang=en> / <p>Not found</p>", "line 1: .* looks like HTML"),
        ("digraph G { / a -> b; / }", "line 1: .* looks like DOT"),
        ("404: Not Found", "line 1: .* a server's error"),
        (",u,v / 0,10,20 / 1,20,30 / 2,30,10", r"line 1: .*columns=\(1, 2\)"),
        ("id,a,b / 1,x,y / 2,y,z", r"line 1: .*columns=\(1, 2\)"),
        ("0,10,20 / 1,20,30 / 2,30,10", r"line 1: .*columns=\(1, 2\)"),
        ('"from" "to" / "1" 10 20 / "2" 20 30 / "3" 30 10', r"line 1: .*columns=\(1, 2\)"),
        ("4 4 / 1 2 / 2 3 / 3 1 / 3 4", "line 1: .* may count the vertices"),
        ("3 3 3 / 1 2 0.5 / 2 3 0.5 / 3 1 0.5", "line 1: .* may count the vertices"),
        ("0,1,1 / 1,0,1 / 1,1,0", "line 1: .* adjacency matrix"),
        ("1 2 3 / 2 1 3 / 3 1 2 4 / 4 3", "line 1: .* several neighbours"),
        ("New York Boston / Boston Salem", "line 1: .* blanks in a label"),
        ("a pp b / b pp c", r"line 1: .*columns=\(0, 2\)"),
        ("1 -> 2 / 2 -> 3", r"line 1: .*columns=\(0, 2\)"),
        ("(0, 0) (0, 1) {} / (0, 1) (1, 1) {}", "line 1: .* holds the delimiter"),
        ("1,2 / 1.23457E+11,2", "line 2: .* lost digits"),
        ("1,2 / #REF!,3", "line 2: .* a cell's error"),
        ("1 2 / 2 3 / 3 NA", "line 3: .* has text where"),
        ("a,b / b,a # again", "line 2: .* may end in a comment"),
        ('a,"b / c",d', "line 1: its quotes"),
    ],
)
def test_a_file_that_may_mean_something_else(read, content, message):
    with pytest.raises(ValueError, match=f"edges.txt: {message}"):
        read(lines(content))


@pytest.mark.parametrize(
    "form", ["adjlist", "multiline_adjlist", "gml", "graphml", "gexf", "pajek", "graph6"]
)
def test_networkxs_other_formats_are_refused(read, form):
    getattr(nx, f"write_{form}")(nx.Graph(nx.karate_club_graph().edges), file := io.BytesIO())
    with pytest.raises(ValueError, match=r"line \d"):
        read(file.getvalue())


def test_encodings(read):
    names = "Zoë,René\nRené,Ann\n"
    for content, encoding in (names.encode("cp1252"), "cp1252"), (names.encode("utf-16-le"), "utf-16-le"):
        assert read(content, encoding=encoding, return_labels=True)[1].tolist() == ["Ann", "René", "Zoë"]
        with pytest.raises(ValueError, match=r"line 1: .*encoding="):
            read(content)
    for content in "# by René\n1 2 café\n", MARKET.replace("4 4 4", "% by René\n4 4 4"):
        assert read(content.encode("latin-1")).nnz


@pytest.mark.parametrize("options", [{"encoding": "latin-99"}, {"comments": ""}, {"comments": 3}])
def test_bad_options(read, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is "):
        read("1 2\n", **options)


def test_matrix_market_values_are_read_whole(read):
    assert read(MARKET.replace("3 1 5", "3 1 2.5D+02"), weight=2, directed=True)[2, 0] == 250
    assert read(MARKET.replace("real", "integer").replace("3 1 5", "3 1 2.5"), weight=2)[2, 0] == 2.5
    for entry in "3 1 2,5", "3 1 2.5x", "3 1 2 5", "3 1", "3.5 1 2", "0 1 2":
        with pytest.raises(ValueError, match=f"line 3: it is '{entry}'"):
            read(MARKET.replace("3 1 5", entry), weight=2)
    with pytest.raises(ValueError, match=r"line 6: .* promises 3 entries"):
        read(MARKET.replace("4 4 4", "4 4 3"))
    with pytest.raises(ValueError, match=r"shape \(0, 3\)"):
        read("%%MatrixMarket matrix array real general\n0 3\n")


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_what_scipy_writes_comes_back(tmp_path, form, symmetry):
    low = np.tril(np.arange(16).reshape(4, 4) % 5 * (1 + 2j), -1)
    mirrors = {"general": 3 * low, "symmetric": low, "skew-symmetric": -low, "hermitian": low.conj()}
    matrix = low + mirrors[symmetry].T + np.eye(4) * (symmetry != "skew-symmetric")
    scipy.io.mmwrite(tmp_path / "a.mtx", form(matrix), symmetry=symmetry)
    np.testing.assert_array_equal(files.read_matrix(tmp_path / "a.mtx").toarray(), matrix)
