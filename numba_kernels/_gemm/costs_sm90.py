"""The Hopper kernel's tile, cluster and split of k, from a small model of their cost."""

import math
from typing import NamedTuple

from .._compiler import ceil_div
from .._runtime import as_float, ceil_to, cheapest, if_less, maximum, minimum, square_root
from .config import BLOCK, SCRATCH_BYTES
from .config_sm90 import MOST_STAGES, SHARED_BYTES, STEP_BYTES, WIDEST

_PROMOTING = (128, 192), (128, 128), (128, 64), (64, 128), (64, 64)  # they have a second set of accumulators
_FEWEST_STEPS = 4  # of a part of a split k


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
    is_uneven: bool = False
    promotes: bool = False  # see `GemmConfig`
    has_blocks: bool = False

    def sides(self, turned: bool) -> tuple[Side, Side]:
        return (self.b, self.a) if turned else (self.a, self.b)


class Costs(NamedTuple):
    """Nanoseconds, or amounts in a nanosecond. `python -m tools.fit_costs` fits them to an H100's times."""

    launch: float = 4630
    per_tile: float = 150
    products: float = 58  # elements of a tile, for one step
    shortest: float = 123  # step
    latency: float = 900  # of a load, which the stages must cover
    promotion: float = 60  # for each step
    loads: float = 152  # bytes, into one multiprocessor
    stores: float = 39
    scattered: float = 2  # times as long, for the turned sums of a split
    cache: float = 13_700  # bytes, for the whole GPU
    memory: float = 2300
    refill: float = 300  # what the stages add to a step, where it reads memory
    result: float = 0.5  # the share of it that reaches memory
    split_line: float = (
        0.3  # what more a line costs that starts within one of the cache's; and within a sector
    )
    split_sector: float = 0.5
    split_cache: float = 1.7  # times as much more, for the cache
    power: float = 0.16  # a long run is limited by power, which loads draw
    cluster: float = 300
    summing: float = 1450
    parts: float = 3650  # bytes


COSTS = Costs()


def _more(costs: Costs, misalignment: int) -> float:
    return if_less(1, misalignment, costs.split_sector, misalignment * costs.split_line)


def nanoseconds(costs: Costs, choice: Choice, problem: Problem, sms: int) -> float:
    (rows, cols, cluster, num_splits, turned), members = choice, problem.members
    a, b = problem.sides(turned)
    m, n, height = a.length, b.length, rows * cluster
    down = maximum(m / height + 0.5, 1.0) if problem.is_uneven else ceil_div(m, height)
    tiles = members * num_splits * down * cluster * ceil_div(n, cols)
    waves = tiles / sms + 0.5 if problem.is_uneven else ceil_div(tiles, sms)
    steps = ceil_div(problem.k_bytes, STEP_BYTES * num_splits)

    a_lines, b_lines = minimum(rows, m), cols if b.k_major else ceil_to(cols, 64)
    b_misalignment = b.misalignment if b.k_major else maximum(b.misalignment, minimum(cols % 64, 1))
    a_more, b_more = a_lines * _more(costs, a.misalignment), b_lines * _more(costs, b_misalignment)
    loads = STEP_BYTES * (a_lines + b_lines + a_more + b_more)
    cached = STEP_BYTES * (a_lines + b_lines / cluster + (a_more + b_more / cluster) * costs.split_cache)
    stages = minimum(SHARED_BYTES // STEP_BYTES // (rows + b_lines) - 1, MOST_STAGES)
    products = rows * maximum(cols, 32 + cols // 2) / costs.products + costs.promotion * problem.promotes
    step = maximum(products, loads / costs.loads, costs.shortest, costs.latency / stages)
    stored = if_less(1, num_splits, 4 * (costs.scattered if turned else 1), problem.out_bytes)
    computing = waves * (steps * step + costs.per_tile + rows * cols * stored / costs.stores)

    from_cache = tiles * steps * cached / costs.cache
    from_memory = (
        members * ((m + n) * problem.k_bytes + m * n * problem.out_bytes * costs.result) / costs.memory
    )
    from_memory += steps * costs.refill / stages
    summing = if_less(1, num_splits, costs.summing + members * m * n * num_splits * (4 / costs.parts), 0)
    squares = [time * time for time in (computing + from_cache * costs.power, from_cache, from_memory)]
    total = costs.launch + square_root(square_root(sum(square * square for square in squares))) + summing
    # The blocks of a cluster lie one below the other, so it needs two rows of tiles.
    return as_float(if_less(height - 64, m, total + costs.cluster * (cluster - 1), math.inf))


def _split(choice: Choice, problem: Problem, sms: int) -> Choice:
    """With as many parts of k as fill the GPU."""
    a, b = problem.sides(choice.turned)
    tiles = problem.members * ceil_div(a.length, choice.rows) * ceil_div(b.length, choice.cols)
    room = SCRATCH_BYTES // (4 * problem.members * a.length * b.length)
    most = minimum(sms // tiles, problem.k_bytes // (_FEWEST_STEPS * STEP_BYTES), room)
    return choice._replace(num_splits=maximum(most, 1))


def _widths(problem: Problem, rows: int, cluster: int, turned: bool, sms: int) -> list[int]:
    """The narrowest tiles that take the fewest waves, and one wave more; and those cut to whole panels."""
    (a, b), slots = problem.sides(turned), sms // cluster
    down = problem.members * ceil_div(a.length, rows * cluster)
    waves = ceil_div(down * ceil_div(b.length, WIDEST[rows]), slots)
    least = [ceil_div(b.length, maximum(count * slots // down, 1)) for count in (waves, waves + 1)]
    whole = [minimum(ceil_to(cols, 64), ceil_to(b.length, 16)) for cols in least]
    return [*(ceil_to(cols, 16) for cols in least), whole[0]] if turned else whole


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
    turned, found = problem.may_turn and bool(problem.b.length >= 64), []
    for rows in WIDEST:
        for cluster in (1, 2)[:sms]:
            widths = _widths(problem, rows, cluster, turned, sms)
            found.append([Choice(rows, cols, cluster, 1, turned) for cols in widths])
    if may_split:
        turned = turned and bool(problem.a.length <= 64)
        length = ceil_to(problem.sides(turned)[1].length, 16)
        for rows in 64, 128:
            whole = [Choice(rows, minimum(cols, length), 1, 1, turned) for cols in (rows, 2 * rows)]
            found.append([_split(choice, problem, sms) for choice in whole])
    return found


def choose(problem: Problem, sms: int) -> Choice:
    """Only the choice of a kernel is a branch of the prepared call."""
    bests = []
    for first, *others in choices_for(problem, sms):
        best, least = first, nanoseconds(COSTS, first, problem, sms)
        for other in others:
            time = nanoseconds(COSTS, other, problem, sms)
            cols, num_splits = (if_less(time, least, other[i], best[i]) for i in (1, 3))
            best, least = best._replace(cols=cols, num_splits=num_splits), minimum(time, least)
        bests.append((least, best))
    return bests[cheapest([least for least, _ in bests])][1]
