"""The Hopper kernel's tile, cluster and split of k, from a small model of their cost."""

import math
from typing import NamedTuple

from .._compiler import ceil_div
from .._runtime import as_float, ceil_to, cheapest, if_less, maximum, minimum, square_root
from .config import BLOCK, SCRATCH_BYTES
from .config_sm90 import MOST_STAGES, SHARED_BYTES, STEP_BYTES, WIDEST, abreast_in, is_streamed

_KERNELS = (64, 1), (64, 4), (128, 1), (128, 2), (128, 4), (192, 1), (192, 2), (192, 4)  # rows, cluster
_PROMOTING = (128, 192), (128, 128), (128, 64), (64, 128), (64, 64)  # they have a second set of accumulators
_FEWEST_STEPS = 4  # of a part of a split k
_SUSTAINED = 0.15  # what a long run adds to `Costs.power`; not fitted, since the fit's runs are short


class Choice(NamedTuple):
    """If it is `turned`, the kernel forms the transpose of the product, and this is a tile of that."""

    rows: int
    cols: int
    cluster: int
    num_splits: int
    turned: bool = False


class Side(NamedTuple):
    """A, or the transpose of B."""

    length: int  # m or n; of uneven groups, the mean
    k_major: bool = True
    misalignment: int = 0  # 1 if its lines start within the cache's lines, and 2 if within their sectors


class Problem(NamedTuple):
    members: int
    a: Side
    b: Side
    k_bytes: int
    out_bytes: int
    may_split: bool = True
    may_turn: bool = False
    has_groups: bool = False
    is_uneven: bool = False
    promotes: bool = False  # see `GemmConfig`
    has_blocks: bool = False

    def sides(self, turned: bool) -> tuple[Side, Side]:
        return (self.b, self.a) if turned else (self.a, self.b)


class Costs(NamedTuple):
    """Nanoseconds, or amounts in a nanosecond. `python -m tools.fit_costs` fits them to an H100's times.

    `warpgroup`, `turning`, `narrowest`, `streamed` and `summing` are set by hand, to values that choose as
    well as the fit's. A new fit replaces them only if it makes better choices.
    """

    launch: float = 4810
    first: float = 1.75  # for each row and column of a tile, until its first stage is full
    warpgroup: float = 130  # for each consumer past the first
    turning: float = 200  # the warps of a turned tile wait for each other
    per_tile: float = 374
    products: float = 55.8  # elements of a tile, for one step
    narrowest: float = 42  # columns' worth that a step of a narrow tile takes, beside half of its own
    tall: float = 1.02  # times as long, with three warpgroups
    shortest: float = 120  # step
    promotion: float = 1.2  # times as long, for the products and for the cache
    loads: float = 139  # bytes, into one multiprocessor
    stores: float = 73.9
    scattered: float = 11.2  # times as long, for the turned sums of a split
    cache: float = 20_200  # bytes, for the whole GPU
    split_line: float = 0.86  # what more a line costs there if it starts within one of the cache's lines
    split_sector: float = 2.33  # and within a sector
    split_panel: float = 1.35  # and if tiles do not start with whole panels
    power: float = 0.198  # loads draw power, which the tensor cores then lack
    memory: float = 2280
    reread: float = 0.0825  # the share of a factor that memory gives twice, if several tiles need it
    streamed: float = 0.92  # times as long, if A evicts nothing from the cache
    result: float = 0.715  # the share of the result that reaches memory
    cluster: float = 141
    signals: float = 95.3  # for each time round the ring, in a cluster
    summing: float = 1500
    parts: float = 2860  # bytes


COSTS = Costs()


def clusters_in(sms: int, cluster: int) -> int:
    """A cluster lies within one group of multiprocessors, and not all groups have a multiple of four."""
    return max((sms if cluster <= 2 else sms * 10 // 11) // cluster, 1)


def _more(costs: Costs, misalignment: int) -> float:
    return if_less(1, misalignment, costs.split_sector, misalignment * costs.split_line)


def nanoseconds(costs: Costs, choice: Choice, problem: Problem, sms: int) -> float:
    (rows, cols, cluster, num_splits, turned), members, k_bytes = choice, problem.members, problem.k_bytes
    (a, b), abreast, sms = problem.sides(turned), abreast_in(cluster), cluster * clusters_in(sms, cluster)
    m, n, height = a.length, b.length, rows * cluster // abreast
    down = maximum(m / height + 0.5, 1.0) if problem.is_uneven else ceil_div(m, height)
    across = ceil_div(n, cols * abreast)
    tiles = members * num_splits * down * across * cluster
    waves = tiles / sms + 0.5 if problem.is_uneven else ceil_div(tiles, sms)
    steps = ceil_div(k_bytes, STEP_BYTES * num_splits)

    a_lines, b_lines = minimum(rows, m), cols if b.k_major else ceil_to(cols, 64)
    a_more, b_more = _more(costs, a.misalignment), _more(costs, b.misalignment)
    if not b.k_major:
        b_more = if_less(0, minimum(cols % 64, n - cols), maximum(b_more, costs.split_panel), b_more)
    cached = a_lines * (1 + a_more) / abreast + b_lines * (1 + b_more) / (cluster // abreast)
    from_cache = tiles * steps * cached * (STEP_BYTES / costs.cache)
    m_read, n_read = (
        length * if_less(1, count, 1 + costs.reread, 1) for length, count in ((m, across), (n, down))
    )
    from_memory = (
        members * ((m_read + n_read) * k_bytes + m * n * problem.out_bytes * costs.result) / costs.memory
    )
    if cluster == 1 and not problem.has_groups:
        from_memory *= if_less(0, is_streamed(m, k_bytes, n), costs.streamed, 1.0)

    products = (
        rows * maximum(cols, costs.narrowest + cols // 2) / costs.products * (costs.tall if rows > 128 else 1)
    )
    if problem.promotes:
        products, from_cache = products * costs.promotion, from_cache * costs.promotion
    step = maximum(products, (a_lines + b_lines) * (STEP_BYTES / costs.loads), costs.shortest)
    if cluster > 1:
        step += costs.signals / minimum(SHARED_BYTES // STEP_BYTES // (rows + b_lines) - 1, MOST_STAGES)
    stored = if_less(1, num_splits, 4 * (costs.scattered if turned else 1), problem.out_bytes)
    computing = waves * (steps * step + costs.per_tile + rows * cols * stored / costs.stores)

    power = costs.power + _SUSTAINED * computing / (computing + 2e5)
    squares = [time * time for time in (computing + from_cache * power, from_cache, from_memory)]
    starting = costs.launch + costs.first * (rows + cols) + (costs.cluster if cluster > 1 else 0)
    starting += costs.warpgroup * (rows // 64 - 1) + costs.turning * turned
    summing = if_less(1, num_splits, costs.summing + members * m * n * num_splits * (4 / costs.parts), 0)
    total = starting + square_root(square_root(sum(square * square for square in squares))) + summing
    return as_float(if_less(height - 64, m, total, math.inf))  # each warpgroup must have some rows


def _split(choice: Choice, problem: Problem, sms: int) -> Choice:
    """With as many parts of k as fill the GPU."""
    a, b = problem.sides(choice.turned)
    tiles = problem.members * ceil_div(a.length, choice.rows) * ceil_div(b.length, choice.cols)
    room = SCRATCH_BYTES // (4 * problem.members * a.length * b.length)
    most = minimum(sms // tiles, problem.k_bytes // (_FEWEST_STEPS * STEP_BYTES), room)
    return choice._replace(num_splits=maximum(most, 1))


def _unsplit(problem: Problem, rows: int, cluster: int, turned: bool, sms: int) -> list[Choice]:
    """The narrowest tiles that take the fewest waves, and one wave more; and those cut to whole panels."""
    (a, b), slots, abreast = problem.sides(turned), clusters_in(sms, cluster), abreast_in(cluster)
    down = problem.members * ceil_div(a.length, rows * cluster // abreast)
    waves = ceil_div(down * ceil_div(b.length, WIDEST[rows] * abreast), slots)
    least = [ceil_div(b.length, maximum(count * slots // down, 1) * abreast) for count in (waves, waves + 1)]
    whole = [minimum(ceil_to(cols, 64), ceil_to(b.length, 16)) for cols in least]
    widths = [*(ceil_to(cols, 16) for cols in least), whole[0]] if turned else whole
    return [Choice(rows, cols, cluster, 1, turned) for cols in widths]


def choices_for(problem: Problem, sms: int) -> list[list[Choice]]:
    """Each inner list runs on one compiled kernel."""
    # Where no tile leaves half of the GPU idle, weighing splits would only add to the time that this takes.
    results = problem.members * problem.a.length * problem.b.length
    may_split = problem.may_split and bool(results <= 128 * 256 * sms // 2)
    if problem.promotes:
        tiles = [tile for tile in _PROMOTING if not (problem.has_blocks and BLOCK % tile[1])]
        whole = [Choice(*tile, cluster, 1) for tile in tiles for cluster in (1, 2)[: min(tile[0] // 64, sms)]]
        split = [_split(choice, problem, sms) for choice in whole if choice.cluster == 1 and may_split]
        return [[choice] for choice in whole + split]
    turned = problem.may_turn and not problem.has_groups and bool(problem.b.length >= 64)
    # Squares of four gain only where the cache has to give misaligned lines.
    largest = 4 if not problem.has_groups and problem.a.misalignment + problem.b.misalignment else 2
    kernels = [(rows, cluster, turned) for rows, cluster in _KERNELS if cluster <= min(largest, sms)]
    kernels += [(64, 1, False), (128, 1, False)] if turned else []
    found = [_unsplit(problem, *kernel, sms) for kernel in kernels]
    if may_split:
        turned = turned and bool(problem.a.length <= 64)
        length = ceil_to(problem.sides(turned)[1].length, 16)
        for rows in 64, 128:
            whole = [Choice(rows, minimum(cols, length), 1, 1, turned) for cols in (rows, 2 * rows)]
            found.append([_split(choice, problem, sms) for choice in whole])
    return found


def _for_uneven_groups(problem: Problem, sms: int) -> Choice:
    """Turned, so that the GPU can cut each group into tiles of equal width, with next to no padding."""
    m, n = problem.a.length, problem.b.length
    if n <= 64 or problem.members * ceil_div(m, 256) * ceil_div(n, 128) < sms:
        return Choice(64, 256, 1, 1, turned=True)
    is_shared = sms > 1 and m >= 96 and 9 * n >= 8 * ceil_to(n, 256)
    return Choice(128, 256, 2 if is_shared else 1, 1, turned=True)


def choose(problem: Problem, sms: int) -> Choice:
    """Only the choice of a kernel is a branch of the prepared call."""
    if problem.is_uneven and problem.may_turn and problem.a.k_major and not problem.promotes:
        return _for_uneven_groups(problem, sms)
    bests = []
    for first, *others in choices_for(problem, sms):
        best, least = first, nanoseconds(COSTS, first, problem, sms)
        for other in others:
            time = nanoseconds(COSTS, other, problem, sms)
            cols, num_splits = (if_less(time, least, other[i], best[i]) for i in (1, 3))
            best, least = best._replace(cols=cols, num_splits=num_splits), minimum(time, least)
        bests.append((least, best))
    return bests[cheapest([least for least, _ in bests])][1]
