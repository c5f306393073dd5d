"""Numba's passes, less the work that a function with a `simple_form` does not need.

Most of that work finds each variable's lifetime, which Numba does after nearly every pass, and which only
counts of references need. A kernel is made of some hundred small functions, so Numba's bookkeeping around
each pass counts too.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core import analysis, errors, ir, ir_utils, ssa, typed_passes, untyped_passes
from numba.cuda.core.compiler_machinery import PassManager
from numba.cuda.core.rewrites import ir_print, rewrite_registry, static_raise

from .arithmetic import NumPyLower

_NEEDLESS = {
    untyped_passes.IRProcessing,
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.LiteralUnroll,
    typed_passes.AnnotateTypes,
    typed_passes.IRLegalization,
    ir_print.RewritePrintCalls,
    ir_print.DetectConstPrintArguments,
    static_raise.RewriteConstRaises,
}


def _rewrite_untyped(step: Any, state: Any) -> None:
    blocks = state.func_ir.blocks
    for kind in rewrite_registry.rewrites["before-inference"]:
        if kind in _NEEDLESS:
            continue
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


class ShortLower(NumPyLower):
    """Counts no references, and prepares no debugging information only to drop it."""

    def _find_singly_assigned_variable(self) -> None:
        """Those that need no place on the stack, since their one value is there wherever they are read."""
        blocks, found = self.blocks.values(), analysis.compute_use_defs(self.blocks)
        counts = Counter(each.target.name for block in blocks for each in block.find_insts(ir.Assign))
        from_the_start = found.defmap[self.firstblk] - found.usemap[self.firstblk]
        crossing = set().union(*found.usemap.values()) - from_the_start
        self._singly_assigned_vars = {name for name, count in counts.items() if count == 1} - crossing
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_block(self, block: Any) -> None:
        self.pre_block(block)
        for statement in block.body:
            self.loc = errors.loc_info["loc"] = statement.loc
            try:
                if type(statement) is ir.Assign:
                    name = statement.target.name
                    self.storevar(self.lower_assign(self.typeof(name), statement), name)
                else:
                    self.lower_inst(statement)
            except errors.NumbaError as error:
                error.add_context(f'lowering "{statement}" at {statement.loc}')
                raise
        self.post_block(block)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def alloca_lltype(self, name: str, lltype: Any, datamodel: Any = None) -> Any:
        return cgutils.alloca_once(self.builder, lltype, name=name)
