"""The order in which a block of keys meets the queries of its heads, in the backward pass."""

from typing import Any

from numba_kernels._attention.kernels.mask import BlockRange, mask_of
from numba_kernels._attention.kernels.scheduler import WorkTile
from numba_kernels.device import ceil_div, struct


@struct
class QuerySteps:
    """A step is (peer, query): `width` queries of one head of the group. Past the last, `peer` is too large.

    Without a user's mask, the steps go from the last queries to the first, through all the heads at each. So
    under a causal mask all blocks start alike, and one with later keys only stops sooner: in an ordered sum
    it can follow the one before it step by step. A user's mask may differ from head to head, and its plan
    leads forwards, so then the heads come one after the other, each from its first query on.
    """

    work: WorkTile
    keys: Any
    width: Any

    def first(self) -> tuple[Any, Any]:
        blocks = self._blocks(0)
        if self.work.params.features.mask is not None:
            return self._visible(0, blocks.first())
        last = (blocks.stop - 1) // self.width * self.width
        return 0 if blocks.start < blocks.stop else self.work.group_size(), last

    def after(self, peer: Any, query: Any) -> tuple[Any, Any]:
        if self.work.params.features.mask is not None:
            return self._visible(peer, self._blocks(peer).after(query))
        if peer + 1 == self.work.group_size() and query > self._blocks(0).start:
            return 0, query - self.width
        return peer + 1, query

    def position(self, peer: Any, query: Any) -> Any:
        """A number that rises from step to step, and is the same for all the blocks of a head."""
        work = self.work
        if work.params.features.mask is not None:
            return peer * work.queries + query
        return (ceil_div(work.queries, self.width) - 1 - query // self.width) * work.group_size() + peer

    def _blocks(self, peer: Any) -> BlockRange:
        return mask_of(self.work, peer).block_range(self.work.row, self.keys, self.width)

    def _visible(self, peer: Any, query: Any) -> tuple[Any, Any]:
        """That step; or if the head has no more, the first of a later head."""
        while query >= self._blocks(0).stop and peer < self.work.group_size():
            peer += 1
            if peer < self.work.group_size():
                query = self._blocks(peer).first()
        return peer, query
