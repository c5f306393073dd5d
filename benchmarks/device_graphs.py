"""`graphs.py` on the GPU, where the large inputs take a moment and not minutes. A matrix is three tensors."""

from typing import Any, NamedTuple

import scipy.sparse as sp
import torch


class Matrix(NamedTuple):
    starts: Any
    columns: Any
    values: Any
    shape: tuple[int, int]

    def to_torch(self) -> Any:
        return torch.sparse_csr_tensor(*self, check_invariants=False)

    def to_scipy(self) -> sp.csr_array:
        return sp.csr_array(tuple(array.cpu().numpy() for array in self[2::-1]), self.shape)


def from_edges(u: Any, v: Any, shape: tuple[int, int]) -> Matrix:
    """With values of 1 to 3, so that every sum is exact in any order."""
    keys = torch.unique(u.long() << 32 | v)
    starts = torch.searchsorted(keys, torch.arange(shape[0] + 1, device="cuda") << 32)
    return Matrix(starts.int(), keys.int(), torch.randint(1, 4, keys.shape, device="cuda").float(), shape)


def rmat_edges(scale: int, seed: int = 1) -> tuple[Any, Any]:
    """R-MAT (0.57, 0.19, 0.19, 0.05), 16 edges a vertex, with the vertices shuffled."""
    generator = torch.Generator("cuda").manual_seed(seed)
    u, v = torch.zeros(2, 16 << scale, dtype=torch.int32, device="cuda")
    for _ in range(scale):
        draw = torch.rand(len(u), generator=generator, device="cuda")
        u += u + (draw >= 0.76)
        v += v + (((draw >= 0.57) & (draw < 0.76)) | (draw >= 0.95))
    names = torch.randperm(1 << scale, generator=generator.manual_seed(0), device="cuda", dtype=torch.int32)
    return names[u[u != v]], names[v[u != v]]


def rmat_symmetric(scale: int) -> Matrix:
    u, v = rmat_edges(scale)
    return from_edges(torch.cat([u, v]), torch.cat([v, u]), (1 << scale,) * 2)


def lower_triangle(graph: Matrix, by_degree: bool = True) -> Matrix:
    degrees = graph.starts.diff()
    u, v = torch.repeat_interleave(degrees), graph.columns
    if by_degree:
        ranks = torch.argsort(torch.argsort(-degrees, stable=True)).int()
        u, v = ranks[u], ranks[v]
    return from_edges(u[u > v], v[u > v], graph.shape)


def of_scipy(matrix: sp.csr_array) -> Matrix:
    u, v = (torch.tensor(array, device="cuda") for array in matrix.tocoo().coords)
    return from_edges(u, v, matrix.shape)
