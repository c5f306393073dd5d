"""The mask that a Hugging Face model gets under our name.

Models slice their mask, add to it, or use it in attention of their own, and all expect eager attention's
form: 0 where a key is visible, and the lowest float where it is not. The kernels want a band, lengths and
offsets instead. So this mask is eager's to every PyTorch operation, but is built only when one asks for it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_TENSORS = "keeps", "lengths", "documents", "offsets", "blind"
Band = tuple[bool | str, tuple[int | None, int | None] | None]  # `causal` and `window`, as for `attention`


class LazyMask(Tensor):
    """A mask of shape (batch, 1, queries, keys). A key is visible if all of these say so.

    `band` and `lengths` mean what `attention`'s `causal`, `window` and `kv_lengths` do. `keeps` broadcasts to
    the mask's shape, and hides nothing if it has no axes. `documents`, (batch, tokens), keeps tokens with
    different numbers apart. Where each document is one run of tokens, `offsets` may have their starts,
    counted through the whole batch. `blind` is true for each query that sees no key, and None if all see one.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: torch.dtype, band: Band, tensors: dict[str, Any]) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=tensors["keeps"].device)

    def __init__(self, shape: Any, dtype: torch.dtype, band: Band, tensors: dict[str, Any]) -> None:
        self.band, self.keeps, self.is_built = band, tensors["keeps"], False
        self.lengths, self.blind = tensors.get("lengths"), tensors.get("blind")
        self.documents, self.offsets = tensors.get("documents"), tensors.get("offsets")

    def visible(self) -> Tensor:
        """True where a key is, in a shape that broadcasts to the mask's."""
        (causal, window), (queries, keys), keeps = self.band, self.shape[2:], self.keeps
        i, j = torch.arange(queries, device=keeps.device)[:, None], torch.arange(keys, device=keeps.device)
        if self.lengths is not None:
            keys = self.lengths[:, None, None, None]
            keeps = keeps & (j < keys)
        i = i if causal == "top_left" else i + (keys - queries)
        left, right = window or (None, None)
        if causal or right is not None:
            keeps = keeps & (j <= (i if causal else i + right))
        if left is not None:
            keeps = keeps & (j >= i - left)
        if self.documents is not None:
            keeps = keeps & (self.documents[:, None, :, None] == self.documents[:, None, None])
        return keeps

    def additive(self) -> Tensor:
        """It is the same tensor each time, so that what a model writes into it lasts."""
        if not self.is_built:
            with torch.inference_mode(False):
                zeros = self.keeps.new_zeros(self.shape, dtype=self.dtype)
            self._additive = zeros.masked_fill_(~self.visible(), torch.finfo(self.dtype).min)
            self.is_built = True
        return self._additive

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return operation(*args, **kwargs)

    # With these three, torch.compile sees through the mask to its tensors.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in _TENSORS if getattr(self, name) is not None], (self.dtype, self.band)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], facts: Any, shape: Any, strides: Any) -> "LazyMask":
        return LazyMask(shape, facts[0], facts[1], tensors)

    def _stable_hash_for_caching(self) -> str:
        tensors = [(name, getattr(self, name)) for name in self.__tensor_flatten__()[0]]
        facts = [(name, t.shape, t.stride(), t.dtype, t.device) for name, t in tensors]
        return repr((self.shape, self.dtype, self.band, facts))

    def __repr__(self) -> str:
        return f"LazyMask({self.additive()})"
