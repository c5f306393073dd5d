"""From the caller's arguments to results: the checks, the backend, and the way back."""

from collections.abc import Callable
from typing import Any

from .. import _dtypes
from .._runtime import Call, Result, Tensor, check_out
from . import cpu
from .backward import backward as launch_backward
from .forward import forward as launch_forward
from .launch import Launcher
from .request import Request, Settings

_TABLES = ("query_table", "key_table")


def _check(form: str, arguments: dict[str, Any]) -> tuple[Request, Settings]:
    request = Request(form)
    _require(arguments, "q", "k", "v")
    request.take_floats(**{name: arguments[name] for name in "qkv"})
    shape = request.check_shapes()
    if form == "varlen":
        shape = request.take_offsets(shape, arguments["q_offsets"], arguments["kv_offsets"])
    elif form == "paged":
        shape = request.take_pages(
            shape, arguments["page_table"], arguments["kv_lengths"], arguments["q_lengths"]
        )
    else:
        request.take_lengths(shape, q_lengths=arguments["q_lengths"], kv_lengths=arguments["kv_lengths"])
    return request, request.settings(shape, arguments)


def _require(arguments: dict[str, Any], *names: str) -> None:
    for name in names:
        if arguments[name] is None:
            raise TypeError(f"{name} is None; expected an array")


def _call(request: Request, stream: Any, out: Tensor | None = None) -> Call:
    """A planned mask's tables are ours, and have no say in where the result goes."""
    return Call(stream, *(tensor for name, tensor in request.given.items() if name not in _TABLES), out)


def _run(
    call: Call,
    request: Request,
    results: dict[str, Result],
    key: Any,
    work: Callable[[dict[str, Tensor]], None],
) -> None:
    for name in _TABLES:
        if name in request.given and request.given[name].device == call.here:
            call.keep(request.given[name])
        else:  # planned for another backend or GPU
            request.given.pop(name, None)
    tensors = {name: call.input(tensor) for name, tensor in request.given.items()}
    tensors |= {name: result.tensor for name, result in results.items()}

    def with_four_axes(*here: Tensor) -> None:
        work({name: request.four_axes(name, tensor) for name, tensor in zip(tensors, here, strict=True)})

    call.repeatable((key, *tensors), with_four_axes, *tensors.values())


def forward(form: str, arguments: dict[str, Any]) -> Any:
    request, settings = _check(form, arguments)
    request.take_floats(out=arguments["out"])
    if target := request.given.pop("out", None):
        check_out(target, request.out_shape)
    with _call(request, arguments["stream"], target) as call:
        results = {
            "out": Result(call, request.out_shape, (target or settings).dtype, arguments["out"], target)
        }
        if arguments["return_lse"]:
            results["lse"] = Result(call, request.lse_shape, _dtypes.widened(settings.dtype))

        def work(tensors: dict[str, Tensor]) -> None:
            if call.backend == "cpu":
                cpu.forward(settings, tensors)
            else:
                launch_forward(Launcher(call, settings, tensors))

        if any(result.tensor.size for result in results.values()):
            _run(call, request, results, settings, work)
        delivered = tuple(result.deliver() for result in results.values())
    return delivered if arguments["return_lse"] else delivered[0]


def backward(form: str, arguments: dict[str, Any]) -> tuple[Any, ...]:
    request, settings = _check(form, arguments)
    _require(arguments, "dout", "out", "lse")
    request.take_like(request.out_shape, dout=arguments["dout"], out=arguments["out"])
    request.take_like(request.lse_shape, lse=arguments["lse"], dlse=arguments["dlse"])
    request.given = {"dout": request.given["dout"], **request.given}  # the first array decides the library
    names, deterministic = ["q", "k", "v"], bool(arguments["deterministic"])
    if arguments.get("return_dbias"):
        if "bias" not in request.given:
            raise ValueError("return_dbias is True; expected bias to be an array")
        names.append("bias")
    with _call(request, arguments["stream"]) as call:
        results = {
            f"d{name}": Result(call, request.given[name].shape, request.given[name].dtype) for name in names
        }

        def work(tensors: dict[str, Tensor]) -> None:
            if call.backend == "cpu":
                cpu.backward(settings, tensors)
            else:
                launch_backward(Launcher(call, settings, tensors), deterministic)

        if any(result.tensor.size for result in results.values()):
            _run(call, request, results, (settings, deterministic), work)
        return tuple(result.deliver() for result in results.values())
