"""The mask that a Hugging Face model gets under our name.

Models slice their mask, add to it, or use it in attention of their own, and all expect eager attention's
form: 0 where a key is visible, and the lowest float where it is not. The kernels want to skip hidden tiles
instead, and need no array at all for a causal mask. So this mask is eager's to every PyTorch operation, but
is built only when one asks for it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyMask(Tensor):
    """A mask of shape (batch, 1, queries, keys).

    `keeps` is true where a key is visible. If `causal` is set, as for `attention`, it says everything, and
    `keeps` is a single True. `blind` is true for each query that sees no key, and None if all see one.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: torch.dtype, causal: Any, keeps: Tensor, blind: Any = None) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=keeps.device)

    def __init__(self, shape: Any, dtype: torch.dtype, causal: Any, keeps: Tensor, blind: Any = None) -> None:
        self.causal, self.keeps, self.blind = causal, keeps, blind
        self.is_built = False

    def additive(self) -> Tensor:
        """It is the same tensor each time, so that what a model writes into it lasts."""
        if not self.is_built:
            keeps, (queries, keys) = self.keeps, self.shape[2:]
            if self.causal:
                keeps = keeps.expand(queries, keys).tril(0 if self.causal == "top_left" else keys - queries)
            with torch.inference_mode(False):
                zeros = keeps.new_zeros(self.shape, dtype=self.dtype)
            self._additive = zeros.masked_fill_(~keeps, torch.finfo(self.dtype).min)
            self.is_built = True
        return self._additive

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return operation(*args, **kwargs)

    # With these three, torch.compile sees through the mask to its tensors.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["keeps"] if self.blind is None else ["keeps", "blind"], (self.dtype, self.causal)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], facts: Any, shape: Any, strides: Any) -> "LazyMask":
        return LazyMask(shape, *facts, **tensors)

    def _stable_hash_for_caching(self) -> str:
        tensors = [(t.shape, t.stride(), t.device) for t in (self.keeps, self.blind) if t is not None]
        return repr((self.shape, self.dtype, self.causal, tensors))

    def __repr__(self) -> str:
        return f"LazyMask({self.additive()})"
