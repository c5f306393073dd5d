"""From a request to its results, on any backend."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from .. import _dtypes
from .._runtime import Call, Result, Shape, Tensor, as_flag, check_out, open_call, view
from . import cpu
from .backward import backward as launch_backward
from .forward import forward as launch_forward
from .launch import Launcher
from .request import Request

_TABLES = ("query_table", "key_table")


def _open(request: Request, stream: Any, out: Tensor | None = None) -> Call:
    """A planned mask's tables are ours, and have no say in where the result goes."""
    return open_call(stream, *(tensor for name, tensor in request.given.items() if name not in _TABLES), out)


def _run(
    call: Call, request: Request, results: dict[str, Result], on_cpu: Callable[..., None], launch: Any
) -> tuple[Any, ...]:
    if any(result.tensor.size for result in results.values()):
        for name in _TABLES:
            if name in request.given and request.given[name].device == call.device:
                call.keep(request.given[name])
            else:  # planned for another backend or GPU
                request.given.pop(name, None)
        tensors = {name: call.input(tensor) for name, tensor in request.given.items()}
        tensors |= {name: result.tensor for name, result in results.items()}
        tensors = {name: request.four_axes(name, tensor) for name, tensor in tensors.items()}
        if call.backend == "cpu":
            on_cpu(request, tensors)
        else:
            launch(Launcher(call, request, tensors))
    return tuple(result.deliver() for result in results.values())


def _new_result(call: Call, shape: Shape, dtype: Any, order: str, into: Any = None) -> Result:
    """The caller gets it with its axes in `order`, if there is one. The kernels see `shape`.

    A wrapper may have an array to write it `into`, which is of its shape and overlaps no other.
    """
    if into is not None:
        return Result(call, shape, dtype, into, view("a result", into))
    result = Result(call, tuple([shape[int(axis)] for axis in order]) or shape, dtype)
    if order:
        result.see_as(*sorted(range(len(order)), key=order.__getitem__))
    return result


def forward(form: str, arguments: dict[str, Any], order: str = "") -> Any:
    request = Request(form, arguments)
    request.take_floats(out=arguments["out"])
    if target := request.given.pop("out", None):
        check_out(target, request.out_shape)
    with _open(request, arguments["stream"], target) as call:
        shape = request.out_shape
        if target:
            results = {"out": Result(call, shape, target.dtype, arguments["out"], target)}
        else:
            results = {"out": _new_result(call, shape, request.dtype, order)}
        if has_lse := as_flag(arguments["return_lse"]):
            results["lse"] = _new_result(
                call, request.lse_shape, _dtypes.widened(request.dtype), "", arguments.get("lse")
            )
        delivered = _run(call, request, results, cpu.forward, launch_forward)
    return delivered if has_lse else delivered[0]


def backward(form: str, arguments: dict[str, Any], orders: tuple[str, ...] = ()) -> tuple[Any, ...]:
    request = Request(form, arguments)
    request.take_floats(request.out_shape, required=True, dout=arguments["dout"], out=arguments["out"])
    request.take_floats(request.lse_shape, required=True, lse=arguments["lse"])
    request.take_floats(request.lse_shape, dlse=arguments["dlse"])
    request.given = {"dout": request.given["dout"], **request.given}  # the first array decides the library
    names, deterministic = ["q", "k", "v"], arguments["deterministic"]
    deterministic = None if deterministic is None else as_flag(deterministic)
    for name in ("bias", "sinks"):
        if as_flag(arguments.get(f"return_d{name}")):
            if name not in request.given:
                raise ValueError(f"return_d{name} is True; expected {name} to be an array")
            names.append(name)
    with _open(request, arguments["stream"]) as call:
        results = {
            f"d{name}": _new_result(
                call, request.given[name].shape, request.given[name].dtype, order, arguments.get(f"d{name}")
            )
            for name, order in zip_longest(names, orders, fillvalue="")
        }
        return _run(call, request, results, cpu.backward, lambda on: launch_backward(on, deterministic))
