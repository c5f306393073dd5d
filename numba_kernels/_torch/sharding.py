"""DTensors: each process runs the operator on its shard."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Axes(NamedTuple):
    """A letter for each axis along which the work can be shared out, and "." for each other one.

    The letters stand for a tensor's last axes. If the results lack one, their shards are terms of a sum.
    """

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ("", "")
    seed: int | None = None  # the input that has to differ from shard to shard


def is_distributed(inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(each, Tensor) and hasattr(each, "placements") for each in inputs)


def _letters(names: str, tensor: Any) -> str:
    """An axis of length 1 is broadcast, so each process needs it whole."""
    if not isinstance(tensor, Tensor):
        return ""
    padded = ("." * tensor.ndim + names)[len(names) :]
    return "".join("." if length == 1 else name for name, length in zip(padded, tensor.shape, strict=True))


def _choose(mesh: Any, inputs: Any, letters: list[str]) -> tuple[list[str], dict[str, int]]:
    """For each axis of the mesh, the letter by which the first sharded input lies there, or "!" for none."""
    lengths: dict[str, list[int]] = {}
    for tensor, names in zip(inputs, letters, strict=True):
        for axis, name in enumerate(names):
            lengths.setdefault(name, []).append(tensor.shape[axis])
    chosen, ways = [], dict.fromkeys(lengths, 1)
    for n in range(mesh.ndim):
        found = [
            names[tensor.placements[n].dim]
            for tensor, names in zip(inputs, letters, strict=True)
            if hasattr(tensor, "placements") and tensor.placements[n].is_shard()
        ]
        name = ([*(each for each in found if each != "."), "!"])[0]
        if name != "!":
            ways[name] *= mesh.size(n)
            # Uneven shards would part query heads from their key head.
            if any(each != lengths[name][0] for each in lengths[name]):
                name = "!" if any(each % ways[name] for each in lengths[name]) else name
        chosen.append(name)
    return chosen, {name: max(each) for name, each in lengths.items()}


def on_shards(call: Callable[..., Any], inputs: tuple[Any, ...], axes: Axes) -> Any:
    """What `axes` does not let be sharded is gathered first. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    meshes = [each.device_mesh for each in tree_leaves(inputs) if isinstance(each, DTensor)]
    mesh = meshes[0]
    if any(other != mesh for other in meshes):
        raise ValueError(f"the tensors lie on {len(set(meshes))} device meshes; expected one")
    given = [*axes.inputs, *[""] * (len(inputs) - len(axes.inputs))]
    letters = [_letters(names, each) for names, each in zip(given, inputs, strict=True)]
    chosen, lengths = _choose(mesh, inputs, letters)

    def placements(names: str, lacking: Any) -> list[Any]:
        return [Shard(names.index(n)) if n in names else Replicate() if n == "!" else lacking for n in chosen]

    def local(tensor: Tensor, names: str) -> Tensor:
        if not isinstance(tensor, DTensor):
            if not tensor.requires_grad and not any(name in names for name in chosen):
                return tensor
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        shard = tensor.redistribute(mesh, placements(names, Replicate()))
        shard = shard.to_local(grad_placements=placements(names, Partial()))
        return (
            shard.clone() if type(shard).__name__ == "AsyncCollectiveTensor" else shard
        )  # which waits for it

    def whole(shard: Tensor, names: str) -> Tensor:
        names = ("." * shard.ndim + names)[len(names) :]
        shape = [lengths[n] if n in chosen else own for n, own in zip(names, shard.shape, strict=True)]
        steps = torch.empty_permuted(shape, shard.dim_order(), device="meta").stride()
        return DTensor.from_local(
            shard, mesh, placements(names, Partial()), shape=torch.Size(shape), stride=steps
        )

    shards = [
        tree_map_only(Tensor, lambda x, names=names: local(x, names), each)
        for each, names in zip(inputs, letters, strict=True)
    ]
    if axes.seed is not None and shards[axes.seed] is not None:
        number = 0
        for n, name in enumerate(chosen):
            number = number if name == "!" else number * mesh.size(n) + mesh.get_local_rank(n)
        shards[axes.seed] = shards[axes.seed] ^ (number << 32)
    found = call(*shards)
    if isinstance(found, Tensor):
        return whole(found, axes.outputs[0])
    return tuple(whole(each, names) for each, names in zip(found, axes.outputs, strict=True))
