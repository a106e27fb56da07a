"""A linear layer on DTensors. Each rank casts its own shards, so no scale is communicated."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tma_transpose.pytorch.portable import is_dtensor


def on_shards(linear: Callable[[Tensor, Tensor], Tensor], x: Any, weight: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not (is_dtensor(x) and is_dtensor(weight)) or x.device_mesh != weight.device_mesh:
        raise ValueError("x and weight must both be DTensors on one mesh, or neither")
    last, whole = x.dim() - 1, Replicate()
    ways: list[Any] = []
    # For each dimension of the mesh: where x lies, and its gradient; the same for the weight; and the output.
    for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
        if type(of_weight) is Shard and of_weight.dim == 0:
            ways.append((whole, Partial(), of_weight, of_weight, Shard(last)))
        elif type(of_weight) is Shard:
            ways.append((Shard(last), Shard(last), of_weight, of_weight, Partial()))
        elif type(of_x) is Shard and of_x.dim != last:
            ways.append((of_x, of_x, whole, Partial(), of_x))
        else:
            ways.append((whole,) * 5)
    places = [[way[n] for way in ways] for n in range(5)]
    y = linear(
        x.redistribute(placements=places[0]).to_local(grad_placements=places[1]),
        weight.redistribute(placements=places[2]).to_local(grad_placements=places[3]),
    )
    like = y.new_empty(*x.shape[:-1], weight.shape[0], device="meta")
    return DTensor.from_local(y, x.device_mesh, places[4], run_check=False, shape=like.shape, stride=like.stride())
