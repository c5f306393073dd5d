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
    "_attention/kernels/forward_sm90.py": [
        ("source.look_up(key)", "source.look_up(0)"),
        ("work.of_queries(q).load(tile, work.row", "work.of_queries(q).load(tile, 0"),
        ("blocks.split(work.split,", "blocks.split(0,"),
        ("q_ring.release(q_step)", "pass"),
        ("k_ring.release(step)", "pass"),
        ("k_ring.release(step + 1)", "pass"),
        ("v_ring.release(step)", "pass", 0),
        ("v_ring.release(step)", "pass", 1),
        ("q_ring.wait(q_step)", "pass"),
        (".at(config.q_ring.stage(q_step))", ".at(0)"),
    ],
    "_attention/kernels/backward_sm90.py": [
        ("work.of_queries(y, peer)", "work.of_queries(y)"),
        ("work.of_queries(operands.stats, peer)", "work.of_queries(operands.stats)"),
        ("config.own_ring.release(turn)", "pass"),
        ("config.ring.release(step)", "pass"),
        ("own, own_row = config.own_ring.stage(turn)", "own, own_row = 0"),
    ],
    "_attention/kernels/one_pass_sm90.py": [
        ("config.ds_ring.wait(step)", "pass"),
        ("config.dq_ring.reserve(step)", "pass"),
        ("ds.transposed(), 64 * i", "ds.transposed(), 0"),
    ],
    "_attention/kernels/dq_sm90.py": [
        ("tile == 0 or col >= before.stop", "True"),
        ("config.cols + work.batch", "config.cols"),
        (" and sums.counters[index] != 0", ""),
    ],
    "_attention/kernels/tickets.py": [("rank, before = first, total", "rank, before = 0, total")],
    "_attention/kernels/scheduler.py": [
        ("self.params.sharing.divmod(self.head)[0]", "self.head % 2"),
        ("self.head * self.params.group + peer", "self.head + peer"),
        ("self.split * self.params.sequences + self.batch", "self.split + self.batch"),
        ("matrix.member(self.batch, self.key_head())", "matrix.member(0, self.key_head())"),
    ],
    "_attention/kernels/paged.py": [
        ("self.table.window(batch, 0)", "self.table", 0),
        ("self.table.window(batch, 0)", "self.table", 1),
        ("self.cache.member(0, head)", "self.cache", 0),
        ("self.cache.member(0, head)", "self.cache", 1),
        (".run(slot, count)", ".run(slot, self.boxes.lines)"),
    ],
    "_attention/kernels/mask.py": [("table.member(self.batch, self.head)", "table.member(self.batch, 0)")],
    "_attention/kernels/forward_sm80.py": [
        ("work.of_keys(v).window(0, col)", "work.of_keys(v)"),
        ("blocks.split(work.split, ", "blocks.split(0, "),
    ],
    "_attention/kernels/forward_scalar.py": [
        ("work.of_queries(q).window(work.row, 0)", "work.of_queries(q)")
    ],
    "_attention/kernels/backward_scalar.py": [
        ("work.of_queries(operands.q, peer)", "work.of_queries(operands.q)")
    ],
    "_attention/kernels/backward_sm80.py": [
        ("mask_of(work, peer)", "mask_of(work)"),
        ("work.of_queries(operands.stats, peer)", "work.of_queries(operands.stats)"),
        ("(stage + 1) % tiling.stages", "min(stage + 1, tiling.stages - 1)"),
        ("turns.publish(FINISHED)", "pass"),
    ],
    "_attention/kernels/dq_sm80.py": [
        ("token = self.first + query", "token = query"),
        ("sums.member(work.batch, ", "sums.member(0, "),
        ("store_tiles(acc, row, col)", "store_tiles(acc, row, 0)"),
    ],
    "_attention/kernels/query_steps.py": [
        ("query > self._blocks(0).start", "query > self._blocks(0).start + self.width"),
        ("self._blocks(peer).first()", "self._blocks(0).first()"),
    ],
    "_attention/kernels/sections.py": [
        ("min(self.heads, cuda.gridDim.x // self.tiles - first)", "self.heads")
    ],
    "_attention/kernels/products_wide.py": [
        ("mma_tiles(sums, a_small[half], b_parts[half])", "pass"),
        ("ptx.clamp_magnitude(x, _LARGEST_TF32)", "x"),
    ],
    "_attention/kernels/decode.py": [
        ("(stage + 1) % tiling.stages", "min(stage + 1, tiling.stages - 1)"),
    ],
    "_attention/kernels/combine.py": [("sums[j] *= correction", "pass")],
    "_attention/kernels/gradients.py": [("dlse.member(batch, head)", "dlse.member(0, head)")],
    "_gemm/kernels/gemm_sm90.py": [
        ("work.of_b(b)", "b"),
        ("state = state.skip(steps)", "pass"),
        ("(done + 4) * config.depth", "done * config.depth"),
        ("first_lane + turn + i", "first_lane + i"),
        ("before.release()", "pass", 0),
        ("before.release()", "pass", 1),
        ("state.release()", "pass"),
        ("work.col, work.cols)", "work.col)"),
    ],
    "_gemm/kernels/stages.py": [
        ("across * self.lines[0]", "0"),
        ("0b11 << 2 * down", "0b11"),
        ("rolled_range(down * BOX, work.cols", "rolled_range(0, work.cols"),
    ],
    "device/_turned_output.py": [
        ("ptx.tma_store_wait(1)", "pass"),
        ("(2 * group + first // half % 2) * half", "first // half % 2 * half"),
    ],
    "_gemm/kernels/general.py": [("b.window(first, 0)", "b.window(0, 0)")],
    "_gemm/kernels/split_k.py": [
        ("(first + part * lanes) * runs", "part * lanes * runs"),
        ("out.member(0, member)", "out"),
    ],
    "_gemm/kernels/vectors.py": [
        ("total if first + step * stride < x.cols else acc[i, j]", "total"),
        ("total if first + step * warps < x.cols else acc[i, j, e]", "total"),
    ],
    "_gemm/kernels/small.py": [
        ("(target + early)", "(target)"),
        ("out.member(split, first + member)", "out.member(split, member)"),
        ("range(1, pieces.slices)", "range(2, pieces.slices)"),
        ("if k < depth:", "if k <= depth:"),
        ("32 * col + group + 8 * i", "group + 8 * i"),
    ],
    "_gemm/kernels/groups.py": [
        ("ends = lines + warp_prefix_sum(count)", "ends = warp_prefix_sum(count)"),
        ("ends - count + above", "ends - count"),
        ("line[1] + down * share", "line[1]"),
    ],
    "_gemm/kernels/block_scales.py": [("work.col // BLOCK", "0")],
    "device/_schedule.py": [
        ("a.member(self.outer, self.inner)", "a.member(0, self.inner)", 0),
        ("a.member(self.outer, self.inner)", "a.member(0, self.inner)", 1),
        ("band * self.height.value + down", "down"),
    ],
    "device/_pipeline.py": [
        ("if stage + 1 < tiling.stages else 0", "if stage + 1 < tiling.stages else 1"),
        ("b.assign(next_b)", "pass"),
        ("wait_fetches(0)", "pass"),
    ],
    "device/_tilings.py": [("along & ~line & 1", "along & line & 1"), ("col + line // 2", "line // 2")],
    "_gemm/kernels/gemm_sm80.py": [
        ("_TOGETHER * step):", "tiling.rows):"),
        ("    cuda.syncthreads()", "    pass", 0),
    ],
    "device/_fragments.py": [("ptx.capability() == 89", "False")],
    "_spmm/kernels/spmm_sm90.py": [
        ("state.release()", "pass"),
        ("before.release()", "pass", 0),
        ("before.release()", "pass", 1),
        ("(turn - done) % config.producers", "turn"),
        ("mine + 8 * j + side", "mine + 8 * j"),
        ("_unpack(present, held, (step + 1) % 32)", "pass"),
        ("step + 33", "step + 32"),
        ("k, tile.col, full", "k, 0, full"),
    ],
    "_spmm/kernels/spread_sm90.py": [
        ("4 * first + 32 + lane", "32 + lane"),
        ("step // 8 % 32", "0"),
        ("step // 256 * 32 + cuda.threadIdx.x % 32", "cuda.threadIdx.x % 32"),
        (" >> step % 8 * 4", ""),
        ("4 * start + lane", "lane"),
        ("if stop > start:", "if True:"),
        ("out.member(0, work.inner)", "out"),
        ("64 * step, work.col", "64 * step, 0"),
        ("work.row // 64 + warp // 4", "warp // 4"),
        ("before.release()", "pass", 1),
        ("ptx.fence_proxy_async()", "pass"),
    ],
    "_spmm/kernels/mend.py": [("MENDED_ROWS = 64", "MENDED_ROWS = 128")],
    "_spmm/kernels/stream_sm90.py": [
        ("self.state[1] += self.config.depth", "self.state[1] += 2 * self.config.depth"),
        ("stage + 1 if stage + 1 < stages else 0", "stage + 1 if stage + 1 < stages else 1"),
        ("start * config.depth))", "np.int32(0)))"),
        ("done += stop - start", "done += 0"),
        ("group * each + warp", "warp"),
    ],
    "_spmm/kernels/scheduler.py": [("split * each + min(split, extra)", "split * each")],
    "_spmm/kernels/gather.py": [
        ("first + line + down", "first + line"),
        (" & (col + across < matrix.cols)", ""),
        ("(whole or rows[down] < matrix.rows) & ", ""),
        ("inside * layout.dtype.itemsize", "inside"),
    ],
    "_spmm/kernels/spmm_sm80.py": [
        ("(gathering.in_chunks or b.cols - col >= tiling.cols)", "True"),
        ("self.slots[place // size] * size", "place // size * size"),
        ("b.window(0, col)", "b"),
        (".cut(size, count).window(row, 0)", ".cut(size, count)"),
        ("target.contains(down, 0)", "True"),
        ("    cuda.syncthreads()", "    pass", 0),
        ("    cuda.syncthreads()", "    pass", 1),
    ],
    "_spmm/kernels/subwarps.py": [
        ("(strip * config.across + thread % config.across)", "(thread % config.across)")
    ],
    "_spmm/kernels/entries.py": [
        ("total += convert", "total = convert"),
        ("divmod(corner[1] + i)", "divmod(i)"),
    ],
    "_spmm/kernels/general.py": [("n = strip * config.cols + ", "n = ")],
    "_spmm/kernels/sddmm_sm80.py": [
        ("self.y.window(k).fetch", "self.y.fetch"),
        ("blocks.slots + first", "blocks.slots"),
        ("row >= rows or i >= inside", "row >= rows"),
    ],
    "_spmm/kernels/sddmm_sm90.py": [
        ("ring.release(last - 1)", "pass"),
        ("(left + 64 * part) // config.piece_rows", "left // config.piece_rows"),
        ("down * config.rows, strip * config.cols", "down * config.rows, 0"),
        ("has_blocks or (len(self.sums) > 0 and col == 0)", "has_blocks"),
        ("_clear_padding(acc, stored, scheduler.x_rows - tile.row)", "pass"),
    ],
    "_csrmm/kernels/tiles.py": [
        ("lane + distance < 32 and with_heads", "lane + distance < 16 and with_heads"),
        ("tile + 1, stop)", "tile + 1, min(stop, tile + 2))"),
        ("tile * tiles.size + start", "tile * tiles.size"),
    ],
    "_csrmm/kernels/vector.py": [
        ("total = part if lane == owner else total", "total = part if lane == 0 else total"),
        ("top += 32", "top += 64"),
    ],
    "_csrmm/kernels/first_rows.py": [
        ("self.rows[self.tiles] = a.count - 1", "self.rows[self.tiles] = 0"),
        ("top + 32 * turn + lane, spans", "top + lane, spans"),
    ],
    "_csrmm/kernels/rows.py": [("other * config.lanes + member", "other * config.lanes")],
    "_csrmm/kernels/sddmm.py": [
        ("i == 0 or rows[i] != rows[max(i - 1, 0)]", "i == 0"),
        ("low, high = first, last +", "low, high = first, first +"),
        ("x.cols, SAMPLED_AHEAD * step)", "min(x.cols, 8), SAMPLED_AHEAD * step)"),
        ("mine + min(step, high - mine), entry + 1", "mine + 1, entry + 1"),
    ],
    "_spgemm/kernels/gustavson.py": [
        ("ring.add(total, theirs)", "ring.add(theirs, total)"),
        ("place + kept, high", "place + held, high"),
        ("places[count] > room", "False"),
        ("col - self.low if", "col % 32 if"),
        ("col != _EMPTY and product.keeps(row, col)", "col != _EMPTY"),
        ("product.a.values[first + owner]", "product.a.values[first]"),
    ],
    "_spgemm/kernels/short_rows.py": [("a.values[first + way]", "a.values[first]")],
    "_spgemm/kernels/hash_table.py": [
        (
            "ptx.store_vector(table.slots + slot, zeros)",
            "ptx.store_vector_if(first == 0, table.slots + slot, zeros)",
        ),
        ("self.row.columns[self.start + place]", "self.row.columns[place]"),
    ],
    "_sparse/kernels/sorting.py": [
        ("places[thread * cuda.gridDim.x + cuda.blockIdx.x]", "places[thread * cuda.gridDim.x]")
    ],
    "_sparse/kernels/scans.py": [("before_chunk[chunk] if chunk else 0", "0")],
    "_graph/kernels/trusses.py": [
        ("state[LAST], warps // sharers)", "state[LAST], 2**20)"),
        ("warp % sharers * 32 + lane", "lane"),
        ("> peeling.state[ROUND]", "> peeling.state[ROUND] + 1"),
    ],
    "_graph/kernels/hubs.py": [("if ends[i] >= config.rows:", "if ends[i] > config.rows:")],
    "_graph/kernels/wedges.py": [
        ("if u != v and edges.insert(u, v):", "if u != v and edges.insert(u, v) | True:")
    ],
    "_graph/kernels/orientation.py": [("(1 if u > v else -1)", "0")],
    "_spgemm/kernels/subwarps.py": [("start <= earliest)) * step", "start <= latest)) * step")],
    "_graph/kernels/frontier.py": [
        ("start + piece * PIECE", "start"),
        ("ptx.shuffle(distance, owner)", "ptx.shuffle(distance, 0)"),
        ("count, warps * at_once)", "count, 2**20)"),
    ],
    "_spgemm/kernels/merge.py": [("first = bins.first + np.int32", "first = np.int32")],
    "_spgemm/kernels/search.py": [("self.columns + self.start, self.length", "self.columns, self.length")],
    "_runtime/kernels/copy.py": [("warp % warps * 8 + lane % 8", "lane % 8")],
    "originals.py": [
        ("block_row * slots + slot", "slot"),
        ("range(cuda.grid(1), n, cuda.gridsize(1))", "range(cuda.grid(1), min(n, cuda.gridsize(1)))"),
        ("min(width // 8, 8)", "min(width // 8, 4)"),
        ("8 * (i // 2 % 2)", "8 * (i // 4)"),
        ("x.assign(y)", "y.assign(x)"),
    ],
}
FAULTS = [Fault(file, *change) for file, changes in _BY_FILE.items() for change in changes]
