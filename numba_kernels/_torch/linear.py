"""A linear layer whose weight is a Blocked-ELL matrix."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._compiler import ceil_div
from .._dtypes import integer
from .._spmm import BlockedEll
from .._spmm.api import sampled_values
from .._spmm.pattern import Pattern
from .._spmm.product import product_with
from .operands import checked_operands, gradient_for, product_type
from .operators import are_plain, needs_only_values, register
from .patterns import SCHEMA, checked_pattern, pattern_of
from .sharding import Axes
from .spmm import product, sampled
from .transforms import bilinear


class BlockSparseLinear(nn.Module):
    """`x @ weight.T + bias`, where only some blocks of the weight are stored and trained.

    Each block row starts with `density` of its blocks, at least one, drawn from PyTorch's generator.
    `from_linear` takes those of a pruned layer instead.

    The state is `values` and `columns`, as in `nk.BlockedEll`, and `bias`. Loading one replaces the pattern,
    even by one of another density.
    """

    columns: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        block_size: int,
        density: float = 0.25,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = integer("in_features", in_features, 1)
        self.out_features = integer("out_features", out_features, 1)
        self.block_size = size = integer("block_size", block_size, 1)
        if not 0 < density <= 1:
            raise ValueError(f"density is {density}; expected more than 0 and at most 1")
        block_rows, block_cols = ceil_div(out_features, size), ceil_div(in_features, size)
        slots = max(round(density * block_cols), 1)
        self.values = nn.Parameter(torch.empty(block_rows * size, slots * size, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.values.new_empty(out_features)) if bias else None
        drawn = torch.rand(block_rows, block_cols, device="cpu").topk(slots).indices.sort().values
        self.register_buffer("columns", drawn.to(self.values.device, torch.int32))
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: nn.Linear, block_size: int) -> "BlockSparseLinear":
        """A copy with the blocks of `linear.weight` that hold a non-zero."""
        weight = linear.weight.detach()
        matrix, (rows, cols) = BlockedEll.from_dense(weight, block_size), weight.shape
        with torch.random.fork_rng([]):
            layer = cls(cols, rows, block_size, bias=linear.bias is not None, device="meta")
        state = {
            "values": matrix.values.clone(),
            "columns": torch.tensor(matrix.columns, device=weight.device),
        }
        if linear.bias is not None:
            state["bias"] = linear.bias.detach().clone()
        layer.load_state_dict(state, assign=True)
        return layer

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, for the inputs that one output has. The pattern stays."""
        bound = 1 / math.sqrt(max(min(self.values.shape[1], self.in_features), 1))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        values, bias = self.values, self.bias
        if not (is_plain := are_plain(x, values, bias) and x.layout == torch.strided):
            if bias is None:
                x, values = checked_operands(x=x, values=values)
            else:
                x, values, bias = checked_operands(x=x, values=values, bias=bias)
        if (shape := x.shape)[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(shape)}; expected a last axis of {self.in_features}")
        tokens = x if len(shape) == 2 else x.reshape(-1, self.in_features)
        if is_plain and not torch.is_grad_enabled():
            y = _affine(tokens, values, bias, *self._described())
        elif is_plain and self.block_size % 8 == 0 and _are_alike(x, values, bias):
            y = _PlainLinear.apply(tokens, values, bias, pattern_of(*self._described()))
        else:
            y = _linear(tokens, values, bias, *self._described())
        return y if len(shape) == 2 else y.view(*shape[:-1], self.out_features)

    def to_blocked_ell(self) -> BlockedEll:
        """The weight. It shares this layer's `values`."""
        return BlockedEll._of(pattern_of(*self._described()), self.values)

    def extra_repr(self) -> str:
        sizes = (
            f"in_features={self.in_features}, out_features={self.out_features}, block_size={self.block_size}"
        )
        return f"{sizes}, slots={self.columns.shape[1]}, bias={self.bias is not None}"

    def _described(self) -> tuple[Tensor, int, int, int, int]:
        return self.columns, 0, self.out_features, self.in_features, self.block_size

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        values, columns, errors = state.get(prefix + "values"), state.get(prefix + "columns"), rest[-1]
        if columns is not None:
            try:
                checked_pattern(columns.cpu(), self.out_features, self.in_features, self.block_size)
                shape = tuple(self.block_size * length for length in columns.shape)
                if (found := tuple((self.values if values is None else values).shape)) != shape:
                    raise ValueError(f"values has shape {found}; expected {shape}")
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}columns does not fit {self}: {error}")
                return
            # A new tensor, since one made under inference_mode would not show that it had changed.
            self.columns = self.columns.new_empty(columns.shape)
            if self.values.shape != shape:
                self.values.data, self.values.grad = self.values.new_empty(shape), None
        super()._load_from_state_dict(state, prefix, *rest)


def _are_alike(x: Tensor, values: Tensor, bias: Tensor | None) -> bool:
    dtype = x.dtype
    return dtype.is_floating_point and values.dtype == dtype and (bias is None or bias.dtype == dtype)


def _affine(x: Tensor, values: Tensor, bias: Tensor | None, *described: Any) -> Tensor:
    """x @ weight.T + bias, in one kernel."""
    return product_with(pattern_of(*described).beside(values), values, x, by_rows=True, bias=bias)


def _fake_affine(
    x: Tensor, values: Tensor, bias: Any, columns: Any, handle: int, rows: int, cols: int, size: int
) -> Tensor:
    return x.new_empty((x.shape[0], rows), dtype=product_type(values, x, None))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, bias, *ctx.described = inputs
    ctx.save_for_backward(x, values)
    ctx.bias_type = None if bias is None else bias.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values), dx, dvalues, dbias = ctx.saved_tensors, None, None, None
    if ctx.needs_input_grad[0]:
        dx = product(values.conj(), grad.mT, True, True, 1, None, "ieee", *ctx.described)
        dx = gradient_for(x.shape, x.dtype, dx.mT)
    if ctx.needs_input_grad[1]:
        dvalues = sampled(grad.mT, x.conj().mT, values.shape[1], "ieee", *ctx.described)
        dvalues = gradient_for(values.shape, values.dtype, dvalues)
    if ctx.needs_input_grad[2]:
        dbias = gradient_for(grad.shape[1:], ctx.bias_type, grad)
    return dx, dvalues, dbias, *[None] * 5


class _PlainLinear(torch.autograd.Function):
    """`_linear` for plain tensors of one real type. A very sparse layer mostly waits for the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.pattern = pattern
        return product_with(pattern.beside(values), values, x, by_rows=True, bias=bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pattern, (x, values), (wants_x, wants_values, wants_bias, _) = (
            ctx.pattern,
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        if not needs_only_values(grad, x, values):
            ctx.described, ctx.bias_type = (
                (None, pattern.handle, *pattern.facts.shape, pattern.facts.size),
                x.dtype,
            )
            return _backward(ctx, grad)[:4]
        dx, dvalues, sums = None, None, []
        if wants_x:
            dx = product_with(pattern.by_columns.beside(values), values, grad, True, by_rows=True)
        if wants_values:
            args = pattern.beside(values), grad.mT, x.mT, None, values.shape[1], None, "ieee"
            found = sampled_values(*args, with_sums=wants_bias, stream=None)
            dvalues, *sums = found if wants_bias else (found,)
        return dx, dvalues, (sums[0] if sums else grad.sum(0)) if wants_bias else None, None


def _tangent(inputs: Any, tangents: Any) -> Tensor:
    (x, values, _, *described), (dx, dvalues, dbias, *_) = inputs, tangents
    total = bilinear(lambda left, right: _linear(left, right, None, *described), x, values, dx, dvalues)
    return total if dbias is None else total + dbias.expand(len(x), -1).to(product_type(values, x, None))


def _as_more_tokens(size: int, mapped: Any, inputs: Any) -> Tensor | None:
    if any(axis is not None for axis in mapped[1:]):
        return None
    x = inputs[0].movedim(mapped[0], 0)
    return _linear(x.flatten(0, 1), *inputs[1:]).unflatten(0, x.shape[:2])


_AFFINE = f"(Tensor x, Tensor values, Tensor? bias, {SCHEMA}) -> Tensor"
_linear: Any = register(
    "block_sparse_linear",
    _AFFINE,
    _affine,
    _fake_affine,
    _remember,
    _backward,
    flops=lambda x, values, *others: 2 * len(x) * values.numel(),
    tangent=_tangent,
    batched=_as_more_tokens,
    axes=lambda *inputs: Axes(("m.",), ("m.",)),
)
