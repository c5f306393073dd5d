"""Instructions for a warpgroup, four warps in a row, on sm_90 only: `wgmma` and `setmaxnreg`.

A product is 64 x n, with 32 bytes along k. Each warp forms 16 of the rows, and holds them as `mma.sync`
would hold n / 8 tiles side by side. An operand in shared memory is named by a 64-bit descriptor:

    bits  0-13   its address / 16
    bits 16-29   bytes / 16 from one panel to the next, along m or n; unused if k is the contiguous axis
    bits 32-45   bytes / 16 from one group of 8 stored rows to the next
    bits 62-63   1, 2 or 3, for stored rows of 128, 64 or 32 bytes
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, RegisterArray, instruction
from .matrix import TYPE_NAMES, as_factor, as_sum, positions, types_match
from .memory import Pointer
from .tensor_copies import swizzle
from .threads import SimulationError, current_thread


@dataclass
class _Products:
    """One warp's products under way. Until they are waited for, their registers hold poison."""

    fenced: bool = False
    groups: list[list[Callable[[], None]]] = field(default_factory=lambda: [[]])
    sums: dict[int, np.ndarray] = field(default_factory=dict)  # by the address of lane 0's accumulators


def _products_of(thread: Any) -> _Products:
    thread.warp.products = thread.warp.products or _Products()
    return thread.warp.products


def _as_a_warp(mnemonic: str, meaning: Any, *arguments: Any) -> None:
    thread = current_thread()
    thread.together(mnemonic, meaning, (thread, *arguments), whole_warp=True, since=90, only=True)


@cache
def _operand_bytes(descriptor: int, first: int, count: int, itemsize: int, transposed: bool) -> Any:
    """The bytes of `count` rows of A or columns of B, each along k; and the 16-byte cells that they cover."""
    start, panels, eights = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = 256 >> (descriptor >> 62 & 3)
    line, k, byte = np.ogrid[first : first + count, : 32 // itemsize, :itemsize]
    if transposed:
        along = line * itemsize + byte
        offsets = along // width * panels + along % width + k // 8 * eights + k % 8 * width
    else:
        offsets = line // 8 * eights + line % 8 * width + k * itemsize + byte
    places = swizzle(start + offsets, width).reshape(count, 32)
    return places, np.unique(places // 16).tolist()


def _multiply_meaning(lanes: dict[int, Any]) -> None:
    thread, acc, a, b, accumulate = lanes[0]
    products, warp, shared = _products_of(thread), thread.warp, thread.block.shared
    accesses = []

    def read(first: int, count: int, dtype: np.dtype, descriptor: Any, transposed: Any) -> np.ndarray:
        places, cells = _operand_bytes(int(descriptor), first, count, dtype.itemsize, bool(transposed))
        # A product of few rows may leave the other warps' rows of A unloaded.
        accesses.append(shared.record_bulk(thread, cells, "wgmma", reader=warp, needed=first == 0))
        return as_factor(shared.data[places].view(dtype))

    if isinstance(a, RegisterArray):
        held = np.concatenate([lanes[lane][2].data for lane in range(32)], axis=None)
        left = as_factor(held[positions(f"m16n8k{2 * a.size}", "a", a.dtype)[0]])
    else:
        left = read(warp.number % 4 * 16, 16, *a)
    product = left @ read(0, 2 * acc.size, *b).T
    # From 16 x n to [lane, tile, half, side].
    by_lane = product.reshape(2, 8, -1, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, *acc.shape)

    registers, key = [lanes[lane][1].data for lane in range(32)], acc.data.ctypes.data
    if key not in products.sums and not products.fenced:
        raise SimulationError("wgmma takes over registers with no wgmma.fence before it")
    before = products.sums[key] if key in products.sums else np.array(registers)
    total = products.sums[key] = as_sum(
        by_lane + before if accumulate else by_lane, acc.dtype, b[0] in _dtypes.FLOAT8
    )
    for values in registers:
        values.view(np.int32)[...] = -1

    def land() -> None:
        for access in accesses:
            access.complete(warp.agent, warp.time)
        if products.sums[key] is total:
            for values, result in zip(registers, products.sums.pop(key), strict=True):
                values[...] = result

    products.groups[-1].append(land)


def _product_text(acc: Any, a_type: np.dtype, b_type: np.dtype, a: str) -> str:
    if (
        a_type not in TYPE_NAMES
        or a_type in (_dtypes.float64, _dtypes.int32)
        or not types_match(a_type, b_type)
    ):
        raise TypeError(
            f"a is {a_type} and b is {b_type}; expected 16-bit floats, tf32, int8 or float8, alike"
        )
    if acc.dtype != _dtypes.accumulator(a_type) or acc.size % 4 or not 0 < acc.size <= 128:
        raise TypeError(f"acc is {acc}; expected 4, 8, ... 128 elements of {_dtypes.accumulator(a_type)}")
    total = "s32" if a_type == _dtypes.int8 else "f32"
    shape = f"m64n{2 * acc.size}k{32 // a_type.itemsize}.{total}.{TYPE_NAMES[a_type]}.{TYPE_NAMES[b_type]}"
    options = "" if a_type == _dtypes.int8 else ", 1, 1"
    if a_type.itemsize == 2:  # no other type can be transposed
        options += ", $a_transposed, $b_transposed" if a == "$a" else ", $b_transposed"
    return f"wgmma.mma_async.sync.aligned.{shape} {{$acc}}, {a}, $b, add{options};"


def _multiply_text(acc: Any, a_type: np.dtype, b_type: np.dtype, a: str, roles: str) -> Asm:
    product = _product_text(acc, a_type, b_type, a)
    return Asm(f"{{ .reg .pred add; setp.ne.b32 add, $accumulate, 0; {product} }}", roles)


@instruction(
    lambda acc, a_type, a, _, b_type, *rest: _multiply_text(acc, a_type, b_type, "$a", "inout - l n - l n r")
)
def wgmma(
    acc: RegisterArray,
    a_type: np.dtype,
    a: Any,
    a_transposed: Any,
    b_type: np.dtype,
    b: Any,
    b_transposed: Any,
    accumulate: Any,
) -> None:
    """Start acc = a @ b, plus acc if `accumulate`. Transposed means that k is not the contiguous axis."""
    if current_thread().lane == 0:  # for its checks
        _multiply_text(acc, a_type, b_type, "", "")
    _as_a_warp(
        "wgmma.mma_async",
        _multiply_meaning,
        acc,
        (a_type, a, a_transposed),
        (b_type, b, b_transposed),
        accumulate,
    )


@instruction(lambda acc, a, b_type, *rest: _multiply_text(acc, a.dtype, b_type, "{$a}", "inout bits - l n r"))
def wgmma_from_registers(
    acc: RegisterArray, a: RegisterArray, b_type: np.dtype, b: Any, b_transposed: Any, accumulate: Any
) -> None:
    """`wgmma`, with each warp's rows of A in an `mma.sync` fragment."""
    _multiply_text(acc, a.dtype, b_type, "", "")
    _as_a_warp("wgmma.mma_async", _multiply_meaning, acc, a, (b_type, b, b_transposed), accumulate)


def _one_group_of(groups: list[list[str]], prelude: str) -> str:
    """Jumps to the group of products that `prelude` names in `way`. They use a0 to a3, and b0 to b3.

    The assembler lets a group run behind the next only if it has no branch between its fence and its commit.
    """
    steps = " ".join(
        f"mov.b64 {{low, high}}, ${x}; add.s32 low, low, {k} * ${x}_step; mov.b64 {x}{k}, {{low, high}};"
        for x in "ab"
        for k in range(4)
    )
    cases = " ".join(
        f"N{way}: wgmma.fence.sync.aligned; {' '.join(group)} wgmma.commit_group.sync.aligned; bra.uni DONE;"
        for way, group in enumerate(groups)
    )
    ways = ", ".join(f"N{way}" for way in range(len(groups)))
    return (
        f"{{ .reg .pred add; .reg .b32 low, high, way; .reg .b64 a<4>, b<4>; {steps} {prelude} "
        f"WAYS: .branchtargets {ways}; brx.idx.uni way, WAYS; {cases} DONE: }}"
    )


def _group_text(acc: Any, cols: Any, a_type: np.dtype, *rest: Any) -> Asm:
    groups = []
    for size in range(8, acc.size + 1, 8):
        registers = ", ".join(f"$${number}" for number in range(size))
        part = SimpleNamespace(dtype=acc.dtype, size=size)
        product = _product_text(part, a_type, rest[3], "$a").replace("$acc", registers)
        groups.append(
            [product.replace("$a, $b, add", f"a{k}, b{k}, {'1' if k else 'add'}") for k in range(4)]
        )
    prelude = "setp.ne.b32 add, $accumulate, 0; shr.u32 way, $cols, 4; sub.u32 way, way, 1;"
    return Asm(_one_group_of(groups, prelude), "inout r - l n n - l n n r")


@instruction(_group_text)
def wgmma_group(
    acc: RegisterArray,
    cols: Any,
    a_type: np.dtype,
    a: Any,
    a_step: Any,
    a_transposed: Any,
    b_type: np.dtype,
    b: Any,
    b_step: Any,
    b_transposed: Any,
    accumulate: Any,
) -> None:
    """A fence, four `wgmma` along k and a commit, on the first `cols` columns of acc, a multiple of 16.

    A `wgmma`'s width is a constant, so this jumps to one of as many copies as there are widths.
    """
    if cols % 16 or not 0 < cols <= 2 * acc.size:
        raise SimulationError(f"cols is {cols}; expected a multiple of 16, up to {2 * acc.size}")
    part = RegisterArray(acc.data.reshape(-1)[: cols // 2])
    wgmma_fence()
    for k in range(4):
        wgmma(
            part, a_type, a + k * a_step, a_transposed, b_type, b + k * b_step, b_transposed, k or accumulate
        )
    wgmma_commit()


def _picked_text(acc: Any, picked: Any, a_type: np.dtype, *rest: Any) -> Asm:
    product = _product_text(acc, a_type, rest[3], "$a")
    products = [product.replace("$a, $b, add", f"a{k}, b{k}, 1") for k in range(4)]
    groups = [[products[k] for k in range(4) if bits >> k & 1] for bits in range(16)]
    return Asm(_one_group_of(groups, "mov.b32 way, $picked;"), "inout r - l n n - l n n")


@instruction(_picked_text)
def wgmma_picked(
    acc: RegisterArray,
    picked: Any,
    a_type: np.dtype,
    a: Any,
    a_step: Any,
    a_transposed: Any,
    b_type: np.dtype,
    b: Any,
    b_step: Any,
    b_transposed: Any,
) -> None:
    """A fence, those of four `wgmma` along k that have a bit in `picked`, and a commit. They add to acc."""
    if not 0 <= picked < 16:
        raise SimulationError(f"picked is {picked}; expected four bits")
    wgmma_fence()
    for k in range(4):
        if picked >> k & 1:
            wgmma(acc, a_type, a + k * a_step, a_transposed, b_type, b + k * b_step, b_transposed, True)
    wgmma_commit()


@instruction(
    Asm(
        "{ .reg .b32 t; shr.u32 t, $start, 4; and.b32 t, t, 0x3fff; or.b32 $result, t, $panels; }",
        "p r",
        "r",
        pure=True,
    )
)
def descriptor_low(start: Pointer, panels: Any) -> Any:
    """The lower half of a descriptor; `panels` is in its place already."""
    return np.int32(start.address >> 4 & 0x3FFF | panels)


@instruction(Asm("mov.b64 $result, {$low, $high};", "r r", "l", pure=True))
def join_halves(low: Any, high: Any) -> Any:
    return np.int64(int(high) << 32 | int(low) & 0xFFFFFFFF)


def _fence_meaning(lanes: dict[int, Any]) -> None:
    _products_of(lanes[0][0]).fenced = True


@instruction(Asm("wgmma.fence.sync.aligned;"))
def wgmma_fence() -> None:
    """Comes before a group of products, whose registers ordinary instructions may have used."""
    _as_a_warp("wgmma.fence", _fence_meaning)


def _commit_meaning(lanes: dict[int, Any]) -> None:
    products = _products_of(lanes[0][0])
    products.fenced = False
    products.groups.append([])


@instruction(Asm("wgmma.commit_group.sync.aligned;"))
def wgmma_commit() -> None:
    """Close the current group of products."""
    _as_a_warp("wgmma.commit_group", _commit_meaning)


def _wait_meaning(lanes: dict[int, Any]) -> None:
    thread, pending = lanes[0]
    warp, groups = thread.warp, _products_of(thread).groups
    warp.time += 1
    while len(groups) - 1 > pending:
        for land in groups.pop(0):
            land()
    warp.finish_products()


@instruction(Asm("wgmma.wait_group.sync.aligned $pending;", "n"))
def wgmma_wait(pending: Any) -> None:
    """Wait until at most `pending` of this warp's closed groups are under way."""
    _as_a_warp("wgmma.wait_group", _wait_meaning, pending)


@instruction(Asm("", "inout"))
def fence_registers(registers: RegisterArray) -> None:
    """No instruction. It keeps the compiler from moving a use of these registers across a fence or a wait."""


def _nothing(lanes: dict[int, Any]) -> None:
    """The simulator has registers enough."""


@instruction(Asm("setmaxnreg.dec.sync.aligned.u32 $count;", "n"))
def setmaxnreg_dec(count: Any) -> None:
    """Keep only `count` registers a thread, and leave the rest to other warpgroups."""
    _as_a_warp("setmaxnreg", _nothing)


@instruction(Asm("setmaxnreg.inc.sync.aligned.u32 $count;", "n"))
def setmaxnreg_inc(count: Any) -> None:
    """Wait until other warpgroups have given up enough for this one to have `count` registers a thread."""
    _as_a_warp("setmaxnreg", _nothing)


@instruction(Asm("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 $result, 1, 0, one; }", "", "r"))
def elect_sync() -> Any:
    """1 in one lane of the warp, always the same. The assembler then knows that a single thread goes on."""
    thread = current_thread()
    thread.together("elect.sync", _nothing, None, whole_warp=True, since=90)
    return np.int32(thread.lane == 0)
