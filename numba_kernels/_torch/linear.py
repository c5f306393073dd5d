"""A linear layer whose weight is a Blocked-ELL matrix."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._compiler import ceil_div
from .._dtypes import integer
from .._spmm import BlockedEll
from .operands import checked_operands
from .patterns import checked_pattern, pattern_of
from .spmm import product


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
        x, values = checked_operands(x=x, values=self.values)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; expected a last axis of {self.in_features}")
        y = product(
            values, x.reshape(-1, self.in_features).mT, False, True, 1, None, "ieee", *self._described()
        )
        y = y.mT.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(y.dtype)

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
