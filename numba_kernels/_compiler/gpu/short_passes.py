"""Numba's passes, less the work that a function with a `simple_form` does not need.

Most of that work finds each variable's lifetime, which Numba does after nearly every pass. Here it is done
once, before lowering. A kernel is made of some hundred small functions, so Numba's bookkeeping around each
pass counts too.
"""

from collections.abc import Callable
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir_utils, ssa, typed_passes, untyped_passes
from numba.cuda.core.compiler_machinery import PassManager
from numba.cuda.core.rewrites import rewrite_registry

_NEEDLESS = {
    untyped_passes.IRProcessing,
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.LiteralUnroll,
    typed_passes.AnnotateTypes,
}


def _rewrite_untyped(step: Any, state: Any) -> None:
    blocks = state.func_ir.blocks
    for kind in rewrite_registry.rewrites["before-inference"]:
        rewrite = kind(state)
        for label in reversed(list(blocks)):
            while rewrite.match(state.func_ir, blocks[label], None, None):
                blocks[label] = rewrite.apply()


def _rewrite_typed(step: Any, state: Any) -> None:
    """These rewrites are for lists, and for indexing by a string."""
    if any(isinstance(kind, types.StringLiteral) for kind in state.typemap.values()):
        step.run_pass(state)


def _add_phis(step: Any, state: Any) -> None:
    state.func_ir._definitions = ir_utils.build_definitions(ssa.reconstruct_ssa(state.func_ir).blocks)


def _strip_phis(step: Any, state: Any) -> None:
    step._strip_phi_nodes(state.func_ir)


_SHORTER: dict[type, Callable[[Any, Any], None]] = {
    untyped_passes.GenericRewrites: _rewrite_untyped,
    untyped_passes.ReconstructSSA: _add_phis,
    typed_passes.PreLowerStripPhis: _strip_phis,
    typed_passes.NopythonRewrites: _rewrite_typed,
}


class ShortPasses(PassManager):
    def __init__(self, whole: Any) -> None:
        super().__init__(whole.pipeline_name)
        self.passes = [(step, text) for step, text in whole.passes if step not in _NEEDLESS]
        self.finalize()

    def _runPass(self, index: int, step: Any, state: Any) -> None:
        step.analysis = self._analysis
        _SHORTER.get(type(step), type(step).run_pass)(step, state)
