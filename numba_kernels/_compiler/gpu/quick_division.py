"""float32 division for epilogues, whose time must not depend on the data.

The usual instruction calls a slow routine for very large and very small numbers, and a whole warp waits for
one lane that does. This takes the approximate quotient, and corrects it once by its remainder.
"""

from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from .callables import f32

is_wanted: ContextVar[bool] = ContextVar("numba_kernels_quick_division", default=False)

# Infinities and zeros give a correction that is 0 or not finite, and keep the first quotient.
_TEXT = """{ .reg .f32 q, r, c, size; .reg .pred p;
div.full.f32 q, $1, $2; neg.f32 r, q; fma.rn.f32 r, r, $2, $1; div.full.f32 c, r, $2;
abs.f32 size, c; setp.gt.f32 p, size, 0f00000000; setp.lt.and.f32 p, size, 0f7F800000, p;
@p add.rn.f32 q, q, c; mov.f32 $0, q; }""".replace("\n", " ")


def divide(builder: Any, left: Any, right: Any) -> Any:
    return builder.call(ir.InlineAsm(ir.FunctionType(f32, [f32, f32]), _TEXT, "=f,f,f"), [left, right])
