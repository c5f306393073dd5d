"""Loads and stores."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, RegisterArray, declared, instruction
from .threads import SimulationError, current_thread


class Pointer:
    """An address in global or shared memory: `p[i]`, `p[i] = x` and `p + n`, counted in elements.

    Narrow floats read as float32, and are rounded when written.
    """

    __slots__ = ("address", "dtype", "memory")

    def __init__(self, memory: Any, address: int, dtype: np.dtype) -> None:
        self.memory, self.address, self.dtype = memory, address, dtype

    def __add__(self, elements: Any) -> "Pointer":
        return Pointer(self.memory, self.address + elements.__index__() * self.dtype.itemsize, self.dtype)

    def __getitem__(self, index: Any) -> Any:
        size = self.dtype.itemsize
        value = self.memory.access(self.address + index.__index__() * size, size, "ld").view(self.dtype)[0]
        return np.float32(value) if self.dtype in _dtypes.NARROW_FLOATS else value

    def __setitem__(self, index: Any, value: Any) -> None:
        self.memory.store(self.address + index.__index__() * self.dtype.itemsize, self.dtype, value)

    def aligned(self, nbytes: int, operation: str) -> np.ndarray:
        """The bytes that one wide instruction touches."""
        self.memory.require_alignment(self.address, nbytes)
        return self.memory.access(self.address, nbytes, operation)


@declared("shared_memory", constants=("dtype",))
def shared_memory(dtype: np.dtype, byte_offset: Any) -> Pointer:
    """A pointer into the block's dynamic shared memory."""
    return Pointer(current_thread().block.shared, int(byte_offset), dtype)


@declared("shared_pointer", constants=("dtype",))
def shared_pointer(array: Any, dtype: Any, byte_offset: Any = 0) -> Pointer:
    """A pointer to elements of `dtype`, so many bytes into a `cuda.shared.array` of any type."""
    if (space := getattr(getattr(array, "memory", None), "space", None)) != "shared":
        found = f"in {space} memory" if space else f"a {type(array).__name__}"
        raise TypeError(f"array is {found}; expected a cuda.shared.array")
    return Pointer(array.memory, array.address + int(byte_offset), _dtypes.parse(dtype))


@declared("reinterpreted", constants=("dtype",))
def reinterpreted(pointer: Pointer, dtype: Any) -> Pointer:
    """The same address, as that of another type."""
    return Pointer(pointer.memory, pointer.address, _dtypes.parse(dtype))


@declared("pinned")
def pinned(pointer: Pointer) -> Pointer:
    """The same pointer into shared memory, for a whole warp, but kept in a register.

    On sm_90 an address holds the block's rank, which the assembler may else read anew in each step of a loop.
    """
    return pointer


def _vector_type(registers: Any, pointer: Any) -> str:
    if registers.dtype != pointer.dtype or registers.nbytes not in (4, 8, 16):
        raise TypeError(f"got {registers} and {pointer}; expected 4, 8 or 16 bytes of the pointer's type")
    word = 8 if registers.dtype in (_dtypes.float64, _dtypes.int64) else 4
    count = registers.nbytes // word
    return f"{pointer.space}{f'.v{count}' if count > 1 else ''}.b{8 * word}"


@instruction(lambda into, source: Asm(f"ld.{_vector_type(into, source)} {{$into}}, [$source];", "out p"))
def load_vector(into: RegisterArray, source: Pointer) -> None:
    """Fill 4, 8 or 16 bytes of registers in one access, from an address aligned to that size."""
    into.data[...] = source.aligned(into.nbytes, "ld").view(into.dtype).reshape(into.shape)


@instruction(lambda target, values: Asm(f"st.{_vector_type(values, target)} [$target], {{$values}};", "p in"))
def store_vector(target: Pointer, values: RegisterArray) -> None:
    """The reverse of `load_vector`."""
    target.memory.require_alignment(target.address, values.nbytes)
    target.memory.store(target.address, values.dtype, values.data.ravel(), values.nbytes)


def _store_if_text(wanted: Any, target: Any, values: Any) -> Asm:
    store = f"st.{_vector_type(values, target)} [$target], {{$values}};"
    return Asm(f"{{ .reg .pred p; setp.ne.b32 p, $wanted, 0; @p {store} }}", "r p in")


@instruction(_store_if_text)
def store_vector_if(wanted: Any, target: Pointer, values: RegisterArray) -> None:
    """Without a branch, into which the compiler would move the whole address calculation."""
    if wanted:
        store_vector(target, values)


@instruction(Asm("cvt.u32.u64 $result, $pointer;", "p", "r", pure=True))
def low_address(pointer: Pointer) -> Any:
    """The lower bits of an address in global memory, which tell its alignment."""
    return np.int64(pointer.memory.base + pointer.address).astype(np.int32)


@instruction(Asm("prefetch.global.L2 [$address];", "p"))
def prefetch(address: Pointer) -> None:
    """Start to bring a line into the L2 cache."""
    current_thread().issue("prefetch")


def _atomic_text(target: Any, value: Any) -> Asm:
    kinds = {"int32": ("s32", "r"), "int64": ("u64", "l"), "float32": ("f32", "f"), "float64": ("f64", "d")}
    kind, letter = kinds[target.dtype.name]
    return Asm(f"red.{target.space}.add.{kind} [$target], $value;", f"p {letter}")


def _update(target: Pointer, change: Any, value: Any) -> Any:
    thread = current_thread()
    thread.acquire(target.memory, target.address)
    held = target.aligned(target.dtype.itemsize, "atom").view(target.dtype)
    old = held[0]
    held[0] = change(old, target.dtype.type(value))
    thread.release(target.memory, target.address)
    return old


def _letter_of(pointer: Any) -> str:
    if not (letter := {"int32": "r", "int64": "l", "float32": "f", "float64": "d"}.get(pointer.dtype.name)):
        raise TypeError(f"the pointer is to {pointer.dtype}; expected int32, int64, float32 or float64")
    return letter


def _load_relaxed_text(source: Any) -> Asm:
    kind = f"{source.space}.b{8 * source.dtype.itemsize}"
    return Asm(f"ld.relaxed.gpu.{kind} $result, [$source];", "p", _letter_of(source))


def _store_relaxed_text(target: Any, value: Any) -> Asm:
    kind = f"{target.space}.b{8 * target.dtype.itemsize}"
    return Asm(f"st.relaxed.gpu.{kind} [$target], $value;", f"p {_letter_of(target)}")


@instruction(_load_relaxed_text)
def load_relaxed(source: Pointer) -> Any:
    """Read an element that atomics or `store_relaxed` may be changing. Either value may come."""
    _letter_of(source)
    return source.aligned(source.dtype.itemsize, "ld.relaxed").view(source.dtype)[0]


@instruction(_store_relaxed_text)
def store_relaxed(target: Pointer, value: Any) -> None:
    """Write an element that atomics or `load_relaxed` may be meeting. It orders nothing else."""
    _letter_of(target)
    target.aligned(target.dtype.itemsize, "st.relaxed").view(target.dtype)[0] = value


def _load_acquire(counter: Pointer) -> Any:
    current_thread().acquire(counter.memory, counter.address)
    return counter.aligned(4, "ld.relaxed").view(np.int32)[0]


@instruction(_atomic_text)
def atomic_add(target: Pointer, value: Any) -> None:
    """Add to an integer of 32 or 64 bits, a float32 or a float64."""
    _update(target, np.add, value)


def _add_vector_text(target: Any, values: Any) -> Asm:
    if target.dtype != _dtypes.float32 or values.dtype != target.dtype or values.size not in (2, 4):
        raise TypeError(f"got {values} and {target}; expected 2 or 4 float32 numbers, for global memory")
    return Asm(f"red.global.add.v{values.size}.f32 [$target], {{$values}};", "p in")


@instruction(_add_vector_text)
def atomic_add_vector(target: Pointer, values: RegisterArray) -> None:
    """`atomic_add` for 2 or 4 float32 numbers in global memory, at an address aligned to their size."""
    current_thread().issue("red.vector", since=90)
    target.aligned(values.nbytes, "atom").view(values.dtype)[:] += values.data.ravel()


@instruction(
    Asm(
        "{ .reg .pred other; .reg .b32 seen; AGAIN: ld.acquire.gpu.global.b32 seen, [$counter]; "
        "setp.ne.b32 other, seen, $value; @other bra AGAIN; }",
        "p r",
    )
)
def wait_until_equal(counter: Pointer, value: Any) -> None:
    """Wait for an int32 in global memory to hold `value`. What came before its `store_release` is then done.

    The simulator runs blocks one after the other, so there it must not be a later block that stores it.
    """
    for _ in range(10_000):
        if (seen := _load_acquire(counter)) == value:
            return
        current_thread().give_way()
    raise SimulationError(f"deadlock: a wait for {value}, where earlier blocks have left {seen}")


@instruction(
    Asm(
        "{ .reg .pred below; .reg .b32 seen; AGAIN: ld.acquire.gpu.global.b32 seen, [$counter]; "
        "setp.le.s32 below, seen, $value; @below bra AGAIN; mov.b32 $result, seen; }",
        "p r",
        "r",
    )
)
def wait_until_above(counter: Pointer, value: Any) -> Any:
    """As `wait_until_equal`, for a counter that rises past `value`. Gives what it then holds."""
    if (seen := _load_acquire(counter)) <= value:
        raise SimulationError(
            f"deadlock: a wait for more than {value}, where earlier blocks have left {seen}"
        )
    return seen


@instruction(Asm("st.release.gpu.global.b32 [$counter], $value;", "p r"))
def store_release(counter: Pointer, value: Any) -> None:
    """Store an int32 once this thread's writes, and those that barriers put before them, can be seen."""
    counter.aligned(4, "st.relaxed").view(np.int32)[0] = value
    current_thread().store_release(counter.memory, counter.address)


@instruction(
    lambda target, value: Asm(f"atom.{target.space}.add.s32 $result, [$target], $value;", "p r", "r")
)
def fetch_add(target: Pointer, value: Any) -> Any:
    """Add to an int32, and give what it was."""
    return _update(target, np.add, value)


@instruction(lambda target, value: Asm(f"atom.{target.space}.or.b32 $result, [$target], $value;", "p r", "r"))
def fetch_or(target: Pointer, value: Any) -> Any:
    """Set bits of an int32, and give what it was."""
    return _update(target, np.bitwise_or, value)


def _swap_text(target: Any, expected: Any, value: Any) -> Asm:
    bits, letter = {"int32": (32, "r"), "int64": (64, "l")}[target.dtype.name]
    text = f"atom.{target.space}.cas.b{bits} $result, [$target], $expected, $value;"
    return Asm(text, f"p {letter} {letter}", letter)


@instruction(_swap_text)
def compare_and_swap(target: Pointer, expected: Any, value: Any) -> Any:
    """Replace an int32 or an int64 if it holds `expected`, and give what it was."""
    return _update(target, lambda old, new: new if old == expected else old, value)


def _min_text(target: Any, value: Any) -> Asm:
    if target.dtype == _dtypes.int32:
        return Asm(f"atom.{target.space}.min.s32 $result, [$target], $value;", "p r", "r")
    if target.dtype != _dtypes.float64:
        raise TypeError(f"the target is {target}; expected a pointer to int32 or float64")
    # As integers, floats with no sign rise, and those with one fall.
    step = f"atom.{target.space}.%s old, [$target], bits;"
    steps = f"@p {step % 'min.s64'} @!p {step % 'max.u64'}"
    start = ".reg .pred p; .reg .b64 bits, old; mov.b64 bits, $value; setp.ge.s64 p, bits, 0;"
    return Asm(f"{{ {start} {steps} mov.b64 $result, old; }}", "p d", "d")


@instruction(_min_text)
def fetch_min(target: Pointer, value: Any) -> Any:
    """Lower an int32 or a float64 to `value` if that is less, and give what it was. Neither may be NaN."""
    return _update(target, np.minimum, value)


def _streaming_text(source: Any) -> Asm:
    kind, letter = {"int32": ("s32", "r"), "float32": ("f32", "f"), "float64": ("f64", "d")}[
        source.dtype.name
    ]
    return Asm(f"ld.global.cs.{kind} $result, [$source];", "p", letter)


@instruction(_streaming_text)
def load_streaming(source: Pointer) -> Any:
    """Read an int32, a float32 or a float64 that will not be needed again, so the caches drop it first."""
    return source[0]
