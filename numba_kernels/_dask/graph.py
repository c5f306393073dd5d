"""One call's tasks: building them, and running them now or leaving them to a dask array."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array
import distributed
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef

from .._runtime.settings import chosen, using
from .spans import Spans

FAN_IN = 4  # the most partial results that one task joins


def _run(choice: tuple[str | None, str | None], function: Callable[..., Any], /, *args: Any) -> Any:
    with using(*choice):
        return function(*args)


def _current_client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        raise RuntimeError(
            "there is no current Dask client; create one first, with distributed.Client(...)"
        ) from None


class Graph:
    """Every result can be formed again from the graph alone, so losing a worker loses only time."""

    def __init__(self) -> None:
        self._client, self._choice, self._token = _current_client(), chosen(), uuid.uuid4().hex
        self._nodes: dict[Any, Any] = {}
        self._arrays: dict[str, Any] = {}

    def _key(self, label: str) -> tuple[str, int]:
        return f"{label}-{self._token}", len(self._nodes)

    def data(self, value: Any) -> TaskRef:
        """The scheduler keeps `value`. Scattered data would die with the worker that has it."""
        key = self._key("block")
        self._nodes[key] = DataNode(key, value)
        return TaskRef(key)

    def chunk(self, array: dask.array.Array, index: tuple[int, ...]) -> TaskRef:
        self._arrays[array.name] = array
        return TaskRef((array.name, *index))

    def task(self, function: Callable[..., Any], *args: Any) -> TaskRef:
        """`function(*args)` on a worker, under the caller's `using`. A reference must not be nested."""
        key = self._key(function.__name__.lstrip("_"))
        self._nodes[key] = Task(key, _run, self._choice, function, *args)
        return TaskRef(key)

    def tree(self, join: Callable[..., Any], parts: Sequence[TaskRef], *args: Any) -> TaskRef | None:
        """All the parts joined, a few at a time, by `join(*args, *some)`. None if there are none."""
        while len(parts) > 1:
            groups = [parts[first : first + FAN_IN] for first in range(0, len(parts), FAN_IN)]
            parts = [self.task(join, *args, *group) if len(group) > 1 else group[0] for group in groups]
        return parts[0] if parts else None

    def _layers(self) -> HighLevelGraph:
        return HighLevelGraph.from_collections(self._token, self._nodes, list(self._arrays.values()))

    def compute(self, results: Sequence[TaskRef]) -> list[Any]:
        if self._client.asynchronous:
            raise RuntimeError("the current Dask client is asynchronous; expected one that can wait")
        layers, keys = self._layers(), [result.key for result in results]
        if self._arrays:  # as their own `compute` would, which fuses the steps that make a chunk
            layers = dask.array.optimize(layers, keys)
        # Dask's warning advises scattering the blocks, which is avoided on purpose.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
            return list(self._client.get(layers, keys))

    def array(self, blocks: Sequence[TaskRef], grid: Sequence[Spans], meta: Any) -> dask.array.Array:
        """`blocks` are in row-major order, and `meta` is an empty one."""
        name, below = f"result-{uuid.uuid4().hex}", self._layers()
        keys = [(name, *index) for index in np.ndindex(*map(len, grid))]
        top: Any = {key: Alias(key, block.key) for key, block in zip(keys, blocks, strict=True)}
        layers = HighLevelGraph({**below.layers, name: top}, {**below.dependencies, name: {self._token}})
        return dask.array.Array(layers, name, [tuple(map(len, spans)) for spans in grid], meta=meta)
