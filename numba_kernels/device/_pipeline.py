"""The main loop of a product before Hopper: a ring of shared tiles, filled ahead by `cp.async`."""

from typing import Any

from .. import ptx
from .._compiler import device_function, rolled_range, static_range
from ..ptx import RegisterArray
from ._tiles import commit_fetches, wait_fetches


@device_function
def accumulate_product(acc: RegisterArray, tiling: Any, operands: Any) -> None:
    """acc += the sum over `operands.steps` steps of a @ b, whose tiles `operands.fetch` fills.

    Copies into shared memory run `stages - 1` steps ahead. One barrier a step says both that this stage
    has arrived and that everyone has finished with the last, which the next copy will overwrite.
    The first `operands.whole_steps` meet no edge. They get a loop with no branch in it, in which the
    assembler can hide the copies' address arithmetic between the products.
    """
    lead, stage = tiling.stages - 1, 0
    for step in rolled_range(lead):
        _fetch(tiling, step, operands, step, False)
    for ahead in rolled_range(lead, operands.whole_steps):
        stage = _step(acc, tiling, stage, operands, ahead, True)
    for ahead in rolled_range(max(lead, operands.whole_steps), operands.steps + lead):
        stage = _step(acc, tiling, stage, operands, ahead, False)


@device_function
def _fetch(tiling: Any, stage: Any, operands: Any, step: Any, whole: bool) -> None:
    if whole or step < operands.steps:
        operands.fetch(tiling.a_tiles.at(stage), tiling.b_tiles.at(stage), step, whole)
    commit_fetches()  # an empty group too, so that the waits count the same near the end


@device_function
def _step(acc: RegisterArray, tiling: Any, stage: Any, operands: Any, ahead: Any, whole: bool) -> Any:
    """Multiply one stage's tiles, and refill the stage before it for step `ahead`. Gives the next stage."""
    wait_fetches(tiling.stages - 2)
    ptx.barrier()
    for k in static_range(0, tiling.depth, tiling.slice):
        if k == min(tiling.slice, tiling.depth - tiling.slice):  # once the first products are under way
            _fetch(tiling, stage - 1 if stage else tiling.stages - 1, operands, ahead, whole)
        tiling.multiply(acc, tiling.a_tiles.at(stage), tiling.b_tiles.at(stage), k)
    return stage + 1 if stage + 1 < tiling.stages else 0
