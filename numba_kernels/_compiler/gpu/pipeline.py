"""numba-cuda's compiler with constant folding and NumPy's arithmetic, usable with no GPU."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

from numba.cuda import compiler, utils
from numba.cuda.core.callconv import CUDACallConv
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.typed_passes import BaseNativeLowering, NopythonTypeInference
from numba.cuda.core.untyped_passes import IRProcessing
from numba.cuda.descriptor import cuda_target
from numba.cuda.flags import CUDAFlags

from .arithmetic import NumPyLower, NumPyTyping
from .constants import fold_constants
from .short_passes import ShortLower, ShortPasses
from .translation import simple_form


@register_pass(mutates_CFG=True, analysis_only=False)
class _FoldConstants(FunctionPass):
    _name = "numba_kernels_fold_constants"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        fold_constants(state)
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _InferTypes(NopythonTypeInference):
    _name = "numba_kernels_infer_types"

    def run_pass(self, state: Any) -> Any:
        ordinary, state.typingctx = state.typingctx, NumPyTyping(state.typingctx)
        try:
            return super().run_pass(state)
        finally:
            state.typingctx = ordinary


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lower(BaseNativeLowering):
    _name = "numba_kernels_lower"
    lowering_class = NumPyLower


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerShortly(BaseNativeLowering):
    _name = "numba_kernels_lower_shortly"
    lowering_class = ShortLower


class _Flags(CUDAFlags):
    def get_mangle_string(self) -> str:
        """Each symbol has a number of its own anyway, and Numba is slow to spell out the flags."""
        return "nk"


class _Compiler(compiler.CUDACompiler):
    _lowering: type = _Lower

    def define_pipelines(self) -> list[Any]:
        (manager,) = super().define_pipelines()
        ours = {NopythonTypeInference: _InferTypes, compiler.CUDANativeLowering: self._lowering}
        manager.passes = [(ours.get(step, step), text) for step, text in manager.passes]
        manager.add_pass_after(_FoldConstants, IRProcessing)
        manager.finalize()
        return [manager]


class _ShortCompiler(_Compiler):
    """For a function's `simple_form`."""

    _lowering = _LowerShortly
    _passes: ClassVar[list[Any]] = []

    def define_pipelines(self) -> list[Any]:
        if not self._passes:
            self._passes.extend(map(ShortPasses, super().define_pipelines()))
        return self._passes


@cache
def _load_numbas_array_functions() -> None:
    """That module would import all of `scipy.linalg`, a fifth of a second, only to see that it is there."""
    linalg: Any = import_module("numba.cuda.np.linalg")
    check, linalg.ensure_blas = linalg.ensure_blas, lambda: None
    try:
        import_module("numba.cuda.np.arraymath")
    finally:
        linalg.ensure_blas = check


@global_compiler_lock
def compile_function(function: Callable[..., Any], argument_types: tuple[Any, ...], inline: bool) -> Any:
    """Compile to NVVM IR, which is the same for every architecture."""
    flags = _Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.forceinline = inline
    flags.nvvm_options = {"opt": 3}
    flags.compute_capability = (7, 5)
    _load_numbas_array_functions()
    target = cuda_target.target_context
    form = simple_form(function)
    with utils.numba_target_override():
        pipeline = (_ShortCompiler if form else _Compiler)(
            cuda_target.typing_context, target, None, argument_types, None, flags, {}, CUDACallConv(target)
        )
        result = pipeline.compile_ir(form) if form else pipeline.compile_extra(function)
    result.library.finalize()
    return result
