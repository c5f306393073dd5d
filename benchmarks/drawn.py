"""The rows whose sizes come from a seed, in groups, each with the least ratios that it should show."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from . import drawn_attention as cases
from . import draws, training
from .draws import Attention
from .timing import Case, Suite

_DIRECTIONS = ("forward", False), ("backward", True)
_THIN = (
    Attention("", "bfloat16", 1, 40, 1, 3000, 3000, 128, 128, True, True),
    Attention("", "bfloat16", 1, 6, 6, 40, 60_000, 64, 64, False, False),
    Attention("", "bfloat16", 4, 16, 16, 4096, 4096, 192, 128, True, True),
)
_MASKED = Attention("", "bfloat16", 1, 16, 16, 16384, 16384, 128, 128, False, True)
_BIASED = Attention("", "bfloat16", 8, 16, 16, 1024, 1024, 64, 64, False, True)

# A group, its floors for the geometric mean and perhaps for the worst row, and one of its rows.
_Rows = Iterator[tuple[str, tuple[float, ...], object, Callable[[], Case]]]


def _families(seed: int, each: int) -> _Rows:
    for family in "training", "vision", "chunk", "decode", "float32":
        for (direction, backward), mean in zip(_DIRECTIONS, (1.0, 0.97), strict=True):
            for problem in draws.attention(seed, each):
                if problem.family == family and (problem.has_backward or not backward):
                    case = partial(cases.against_sdpa, problem, backward)
                    yield f"{family} {direction}", (mean, 0.8), problem, case


def _sequences(seed: int, each: int, few: int) -> _Rows:
    for (direction, backward), mean in zip(_DIRECTIONS, (1.6, 1.4), strict=True):
        for documents in draws.packed(seed, each):
            yield f"packed {direction}", (mean, 1.1), documents, partial(cases.packed, documents, backward)
    for direction, backward in _DIRECTIONS:
        for problem in draws.prefill(seed, few):
            yield f"lengths {direction}", (0.95,), problem, partial(cases.full_lengths, problem, backward)
    for size in 16, 256:
        for problem in draws.prefill(seed, few):
            problem = problem._replace(causal=True)
            yield f"pages of {size}", (0.8,), problem, partial(cases.on_pages, problem, size)


def _kernels(seed: int, few: int) -> _Rows:
    for number, problem in enumerate(draws.prefill(seed, few, shortest=8192)):
        problem = problem._replace(dim=128, value_dim=128, causal=number % 2 == 0)
        case = partial(cases.against_sdpa, problem, True, ["cuDNN"], deterministic=False)
        yield "unordered backward", (1.0, 0.95), problem, case
    for problem in _THIN:
        name = f"{problem} {'backward' if problem.has_backward else 'forward'}"
        yield "thin", (1.0, 0.8), name, partial(cases.against_sdpa, problem, problem.has_backward)
    for direction, backward in _DIRECTIONS:
        for problem in draws.prefill(seed, few):
            case = partial(cases.against_sdpa, problem, backward, ["FA2"], "sm_80", deterministic=False)
            yield f"sm_80 {direction}", (0.9, 0.85), problem, case
    for shape in (1, 16, 1024, 1024), (1, 1, 1024, 1024), (8, 1, 1, 1024):
        yield "dbias", (), f"{_BIASED}, bias {shape}", partial(cases.broadcast_dbias, _BIASED, shape)


def _whole_steps(seed: int) -> _Rows:
    documents = draws.documents(seed, _MASKED.keys)
    yield "masks", (1.2,), "a window of 1024", partial(cases.mask_function, _MASKED, None)
    yield "masks", (1.2,), f"{len(documents)} documents", partial(cases.mask_function, _MASKED, documents)
    if not find_spec("transformers"):
        warnings.warn("the llama row is left out, since transformers is not installed", stacklevel=1)
        return
    yield "llama", (1.02,), f"a training step, {len(documents)} documents", partial(training.step, documents)


def _in_group(make: Callable[[], Case], group: str, floors: tuple[float, ...]) -> Case:
    return replace(make(), group=group, floors=floors)


def drawn(seed: int, each: int) -> Suite:
    few = (each + 1) // 2
    for rows in _families(seed, each), _sequences(seed, each, few), _kernels(seed, few), _whole_steps(seed):
        for group, floors, problem, make in rows:
            yield f"{group}: {problem}", partial(_in_group, make, group, floors)
