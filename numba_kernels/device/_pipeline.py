"""The multistage main loop of a product before Hopper: a ring of shared tiles, filled ahead by `cp.async`."""

from typing import Any

from numba import cuda

from .._compiler import RegisterArray, checked, device_function, register_array, rolled_range, static_range
from ._tiles import commit_fetches, wait_fetches


def _check(acc: Any, tiling: Any, shared: Any, operands: Any, after: Any = ()) -> None:
    if tiling.lags and len(after):
        raise TypeError(
            "the tiling lags, so a step's products are not all in at its end; expected no `after`"
        )


@checked(_check)
def multistage_mainloop(acc: RegisterArray, tiling: Any, shared: Any, operands: Any, after: Any = ()) -> None:
    """acc += the sum over `operands.steps` steps of a @ b, whose tiles `operands.fetch` fills.

    The tiles lie in `shared`, a `cuda.shared.array` of `tiling.shared_bytes`.
    Copies into it run `stages - 1` steps ahead. One barrier a step says both that this stage
    has arrived and that everyone has finished with the last, which the next copy will overwrite.
    The first `operands.whole_steps` meet no edge. They get a loop with no branch in it, in which the
    assembler can hide the copies' address arithmetic between the products. Copies by elements need no
    branch at an edge either, so they have just one loop, which also fetches a few steps past the last.
    `after` is empty, or holds a struct whose `conclude(acc, step)` is called when a step's products are in.
    """
    tiles = tiling.a_tiles.over(shared), tiling.b_tiles.over(shared)
    lead, stage = tiling.stages - 1, 0
    a = register_array(tiling.fragments[0], tiling.fragment_types[0])
    b = register_array(tiling.fragments[1], tiling.fragment_types[1])
    whole_steps = 0 if tiling.by_elements else operands.whole_steps
    for step in rolled_range(lead):
        _fetch(tiling, tiles, step, operands, step, False)
    for ahead in rolled_range(lead, whole_steps):
        stage = _step(acc, a, b, tiling, tiles, stage, operands, ahead, True)
        if len(after):
            after[0].conclude(acc, ahead - lead)
    for ahead in rolled_range(max(lead, whole_steps), operands.steps + lead):
        stage = _step(acc, a, b, tiling, tiles, stage, operands, ahead, False)
        if len(after):
            after[0].conclude(acc, ahead - lead)
    if tiling.lags:
        tiling.multiply(acc, a, b)
    wait_fetches(0)


@device_function
def _fetch(tiling: Any, tiles: Any, stage: Any, operands: Any, step: Any, whole: bool) -> None:
    if whole or tiling.by_elements or step < operands.steps:
        operands.fetch(tiles[0].at(stage), tiles[1].at(stage), step, whole)
    commit_fetches()  # an empty group too, so that the waits count the same near the end


@device_function
def _step(
    acc: RegisterArray, a: RegisterArray, b: RegisterArray, tiling: Any, tiles: Any, stage: Any,
    operands: Any, ahead: Any, whole: bool,
) -> Any:  # fmt: skip
    """Multiply one stage's tiles, and refill the stage before it for step `ahead`. Gives the next stage."""
    wait_fetches(tiling.stages - 2)
    cuda.syncthreads()
    for k in static_range(0, tiling.depth, tiling.slice):
        if k == min(tiling.slice, tiling.depth - tiling.slice):  # once the first products are under way
            _fetch(tiling, tiles, stage - 1 if stage else tiling.stages - 1, operands, ahead, whole)
        next_a, next_b = register_array(a.shape, a.dtype), register_array(b.shape, b.dtype)
        tiling.read(next_a, next_b, tiles[0].at(stage), tiles[1].at(stage), k)
        if tiling.lags:  # so a step's last products run behind the next one's barrier and first reads
            tiling.multiply(acc, a, b)
            a.assign(next_a)
            b.assign(next_b)
        else:
            tiling.multiply(acc, next_a, next_b)
    return stage + 1 if stage + 1 < tiling.stages else 0
