"""One-line faults in the shipped kernels, for `plant_faults`: the kinds that small test problems hide.

Each is a file of the package, a piece of one of its lines, and what takes that piece's place.
"""

from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    occurrence: int = 0  # where the piece stands several times


_BY_FILE: dict[str, list[tuple[str, str] | tuple[str, str, int]]] = {
    "_attention/wgmma_kernel.py": [
        ("k.member(task.batch, task.key_head())", "k.member(0, task.key_head())"),
        ("v.member(task.batch, task.key_head())", "v.member(task.batch, 0)"),
        ("q.member(task.batch, task.head)", "q.member(0, task.head)"),
        ("q_ring.release(tile)", "pass"),
        ("k_ring.release(step)", "pass"),
        ("k_ring.release(step + 1)", "pass"),
        ("v_ring.release(step)", "pass", 0),
        ("v_ring.release(step)", "pass", 1),
        ("q_ring.wait(tile)", "pass"),
        ("plan.q_tiles.at(q_ring.stage(tile))", "plan.q_tiles.at(0)"),
    ],
    "_attention/wgmma_backward_kernel.py": [
        ("operands.y.member(task.batch, task.head)", "operands.y.member(0, task.head)"),
        ("operands.stats.member(task.batch, head)", "operands.stats.member(task.batch, task.head)"),
        ("plan.own_ring.release(tile)", "pass"),
        ("plan.ring.release(step)", "pass"),
        ("own, first = 2 * plan.own_ring.stage(tile)", "own, first = 0"),
    ],
    "_attention/problem.py": [
        ("self.problem.group.split(self.head)[0]", "self.head % 2"),
        ("self.head * self.problem.group.value + member", "self.head + member"),
        ("self.table.window(batch, 0)", "self.table"),
        ("self.cache.member(0, head)", "self.cache"),
        ("matrix.member(self.batch, self.key_head())", "matrix.member(0, self.key_head())"),
    ],
    "_attention/masking.py": [("table.member(self.batch, self.head)", "table.member(self.batch, 0)")],
    "_attention/mma_kernel.py": [("task.of_keys(v).window(0, col)", "task.of_keys(v)")],
    "_attention/scalar_kernel.py": [("task.of_queries(q, 0).window(task.row, 0)", "task.of_queries(q, 0)")],
    "_attention/backward_kernel.py": [("task.visibility(member)", "task.visibility(0)")],
    "_attention/few_queries_kernel.py": [
        ("task.part * problem.sequences + task.batch", "task.part + task.batch"),
        ("(stage + 1) % tiling.stages", "min(stage + 1, tiling.stages - 1)"),
    ],
    "_attention/merge.py": [("total, value = total * fade, value * fade", "pass")],
    "_attention/gradients.py": [("dlse.member(batch, head)", "dlse.member(0, head)")],
    "_gemm/wgmma_kernel.py": [
        ("b.member(work.outer, work.inner)", "b.member(0, work.inner)"),
        ("ring.release(step - 1)", "pass"),
        ("ring.release(last - 1)", "pass"),
        ("ring.release(step)", "pass"),
    ],
    "_gemm/tiled_kernel.py": [("b.window(first, 0)", "b.window(0, 0)")],
    "_gemm/sum_kernel.py": [("(first + part) * runs", "part * runs"), ("out.member(0, member)", "out")],
    "device/_schedule.py": [
        ("a.member(self.outer, self.inner)", "a.member(0, self.inner)"),
        ("band * self.height.value + down", "down"),
    ],
    "device/_pipeline.py": [("if stage + 1 < tiling.stages else 0", "if stage + 1 < tiling.stages else 1")],
    "device/_fragments.py": [("ptx.capability() == 89", "False")],
    "_spmm/wgmma_kernel.py": [
        ("ring.release(done + step)", "pass"),
        ("b.load(plan.b_tiles.at(stage), k, tile.col, full)", "b.load(plan.b_tiles.at(stage), k, 0, full)"),
    ],
    "_spmm/stream_kernel.py": [
        ("    ring.release(step)", "    pass"),
        ("group * ring.consumer_warps + warp", "warp"),
    ],
    "_spmm/mma_kernel.py": [
        ("b.window(0, col)", "b"),
        (".cut(size, count).window(row, 0)", ".cut(size, count)"),
    ],
    "_spmm/teams_kernel.py": [("(strip * plan.across + thread % plan.across)", "(thread % plan.across)")],
    "_spmm/general_kernel.py": [("n = strip * plan.cols + ", "n = ")],
    "_spmm/sddmm_kernel.py": [
        ("self.y.window(k).fetch", "self.y.fetch"),
        ("blocks.slots + first", "blocks.slots"),
    ],
    "_spgemm/hash_kernel.py": [
        (
            "ptx.store_vector(table.slots + slot, zeros)",
            "ptx.store_vector_if(first == 0, table.slots + slot, zeros)",
        ),
        ("self.row.columns[self.start + place]", "self.row.columns[place]"),
    ],
    "_sparse/sorting.py": [
        ("places[thread * cuda.gridDim.x + cuda.blockIdx.x]", "places[thread * cuda.gridDim.x]")
    ],
    "_sparse/scans.py": [("before_chunk[chunk] if chunk else 0", "0")],
    "_graph/trusses.py": [("state[_LAST], warps)", "state[_LAST], 2**20)")],
    "_spgemm/merge_kernel.py": [("first = bins.first + np.int32", "first = np.int32")],
    "_spgemm/search_kernel.py": [("self.columns + self.start, self.length", "self.columns, self.length")],
}
FAULTS = [Fault(file, *change) for file, changes in _BY_FILE.items() for change in changes]
