"""Attention on Hopper, in the manner of FlashAttention-3."""

from typing import Any

from numba import cuda

from .._compiler import device_function, rolled_range
from .._dtypes import float32
from ..device import TiledMatrix, finish_products, register_array, start_product, start_product_of_registers
from ..device._fragments import narrow
from ..device._matrix import Matrix
from ..ptx import RegisterArray
from .hopper_plan import ForwardPlan
from .masking import Walk
from .problem import Pairs, Problem, Task
from .softmax import OnlineSoftmax, start_softmax


@cuda.jit
def attention_wgmma(
    plan: ForwardPlan,
    problem: Problem,
    pairs: Pairs,
    q: TiledMatrix,
    k: TiledMatrix,
    v: TiledMatrix,
    out: Any,
    lse: Matrix,
) -> None:
    """softmax(q @ k.T) @ v, tile of queries after tile. Each consumer warpgroup has 64 of the queries.

    One thread feeds three rings, for Q, K and V; the copy engine signals "full" and the consumers "empty".
    """
    roles = plan.roles
    plan.q_ring.start()
    plan.k_ring.start()
    plan.v_ring.start()
    tile = step = 0  # how often the ring of Q, and those of K and V, have been filled
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        if warp // 4 == roles.consumers - 1:
            roles.pass_turn()
        for pair in range(cuda.blockIdx.x, pairs.count, cuda.gridDim.x):
            for side in rolled_range(pairs.sides(problem, pair)):
                task = pairs.task(problem, pair, side, plan.queries)
                seen, row = task.visibility(0), task.row + 16 * warp
                acc = register_array((1, plan.value_dim // 8, 4), float32)
                softmax = start_softmax(register_array((3, 1, 2), float32), seen, row)
                walk = seen.walk(task.row, plan.queries, plan.keys)
                if walk.first() < walk.stop:
                    tile, step = tile + 1, _attend(acc, softmax, plan, walk, warp // 4 * 64, tile, step)
                softmax.finish(acc, task.of_results(lse), False)
                task.of_results(out).store_tiles(acc, row, 0)
        out.finish()
    elif roles.become_producer():
        for pair in rolled_range(cuda.blockIdx.x, pairs.count, cuda.gridDim.x):
            for side in rolled_range(pairs.sides(problem, pair)):
                tile, step = _load(plan, pairs.task(problem, pair, side, plan.queries), q, k, v, tile, step)


@device_function
def _load(plan: ForwardPlan, task: Task, q: Any, k: Any, v: Any, tile: Any, step: Any) -> tuple[Any, Any]:
    walk = task.visibility(0).walk(task.row, plan.queries, plan.keys)
    key = walk.first()
    if key < walk.stop:
        full = plan.q_ring.acquire(tile, q.boxes.nbytes)
        q.member(task.batch, task.head).load(plan.q_tiles.at(plan.q_ring.stage(tile)), task.row, 0, full)
        tile += 1
    keys, values = k.member(task.batch, task.key_head()), v.member(task.batch, task.key_head())
    while key < walk.stop:
        keys.load(plan.k_tiles.at(plan.k_ring.stage(step)), key, 0, plan.k_ring.acquire(step, k.boxes.nbytes))
        values.load(
            plan.v_tiles.at(plan.v_ring.stage(step)), key, 0, plan.v_ring.acquire(step, v.boxes.nbytes)
        )
        key, step = walk.after(key), step + 1
    return tile, step


@device_function
def _attend(
    acc: RegisterArray, softmax: OnlineSoftmax, plan: ForwardPlan, walk: Walk, row: Any, tile: Any, step: Any
) -> Any:
    """The loop over keys. Gives the next step.

    Each round starts this tile's q @ k.T and the last one's weights @ v, and then works on the softmax while
    the second runs. Warpgroups take turns to start theirs, so one's softmax hides behind another's products.
    """
    q_ring, k_ring, v_ring = plan.q_ring, plan.k_ring, plan.v_ring
    q_shared = plan.q_tiles.at(q_ring.stage(tile))
    scores = register_array((1, plan.keys // 8, 4), float32)
    weights = register_array((plan.keys // 16, 8), plan.dtype)

    key = walk.first()
    q_ring.wait(tile)
    k_ring.wait(step)
    start_product(scores, q_shared, row, plan.k_tiles.at(k_ring.stage(step)).transposed(), False)
    finish_products(scores)
    k_ring.release(step)
    softmax.absorb(scores, key)
    narrow(weights, scores)

    key = walk.after(key)
    while key < walk.stop:
        k_ring.wait(step + 1)
        plan.roles.take_turn()
        start_product(scores, q_shared, row, plan.k_tiles.at(k_ring.stage(step + 1)).transposed(), False)
        softmax.rescale(acc)
        v_ring.wait(step)
        start_product_of_registers(acc, weights, plan.v_tiles.at(v_ring.stage(step)), True)
        plan.roles.pass_turn()
        finish_products(scores, 1)
        k_ring.release(step + 1)
        softmax.absorb(scores, key)
        finish_products(acc)
        v_ring.release(step)
        narrow(weights, scores)
        key, step = walk.after(key), step + 1

    q_ring.release(tile)
    softmax.rescale(acc)
    v_ring.wait(step)
    start_product_of_registers(acc, weights, plan.v_tiles.at(v_ring.stage(step)), True)
    finish_products(acc)
    v_ring.release(step)
    return step + 1
