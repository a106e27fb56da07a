"""What quantizing a DTensor needs of its shards. Every rank reaches the same verdict, from the whole shape alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.recipes import WHOLE, Recipe

ROWS, COLUMNS = -2, -1


def cutting(x: Any, axis: int) -> list[int]:
    """The dimensions of the mesh that cut this axis of x."""
    return [dim for dim, place in enumerate(x.placements) if place.is_shard(x.dim() + axis)]


def spanned(x: Any, recipe: Recipe, transposed: bool) -> list[int]:
    """The dimensions of the mesh whose shards share each scale of this layout."""
    extents = zip((COLUMNS, ROWS) if transposed else (ROWS, COLUMNS), recipe.extents, strict=True)
    return [dim for axis, extent in extents if extent == WHOLE for dim in cutting(x, axis)]


def without_partial_sums(x: Any) -> Any:
    from torch.distributed.tensor import Replicate

    if not any(place.is_partial() for place in x.placements):
        return x
    return x.redistribute(placements=[Replicate() if place.is_partial() else place for place in x.placements])


def local_part(scale: Any, x: Any) -> Any:
    """What this rank's shard of x needs of a tensor that broadcasts to x."""
    from torch.distributed.tensor import DTensor, Replicate

    if not isinstance(scale, DTensor):
        if scale.numel() == 1:
            return scale
        scale = DTensor.from_local(scale, x.device_mesh, [Replicate()] * len(x.placements), run_check=False)
    scale = scale[(None,) * (x.dim() - scale.dim())]
    places = [Replicate() if one.is_replicate() or scale.shape[one.dim] == 1 else one for one in x.placements]
    return scale.redistribute(placements=places).to_local()


def local_recipe(x: Any, recipe: Recipe) -> Recipe:
    """Raises unless the shards' results, side by side, are the whole tensor's."""
    from torch.distributed.tensor import Shard

    for place in x.placements:
        if not (type(place) is Shard or place.is_replicate() or place.is_partial()):
            raise ValueError(f"x has the placement {place!r}. Redistribute it to Shard or Replicate first.")
    for axis, name in ((ROWS, "rows"), (COLUMNS, "columns")):
        extent = max(recipe.extents[int((axis == COLUMNS) != transposed)] for transposed in recipe.transposed)
        sizes = [x.shape[axis]]
        for ranks in (x.device_mesh.size(dim) for dim in cutting(x, axis)):
            if recipe.swizzle:
                raise ValueError(f"swizzle=True lays out the scales of a whole matrix, and the {name} of x are sharded")
            shares = [(size, ceil_div(size, ranks)) for size in sizes if size]
            if cut := [share for size, share in shares if extent and share < size and share % extent]:
                raise ValueError(
                    f"a shard of x has {cut[0]} {name}, which would cut a block of {extent}. "
                    f"Shard it in multiples of {extent}, or along another axis."
                )
            sizes = [part for size, share in shares for part in (share, size % share)]
    if not cutting(x, ROWS):
        return recipe
    if x.shape[ROWS] % recipe.pad_to:
        raise ValueError(
            f"pad_to={recipe.pad_to} would add rows to x, and its rows are sharded. Pad it before sharding."
        )
    return replace(recipe, pad_to=1)


def first_row(x: Any) -> int:
    start, size = 0, x.shape[ROWS]
    for dim in cutting(x, ROWS):
        share = ceil_div(size, x.device_mesh.size(dim))
        skipped = min(share * x.device_mesh.get_local_rank(dim), size)
        start, size = start + skipped, min(share, size - skipped)
    return start


def largest_over(x: Any, dims: Sequence[int], bits: Tensor) -> Tensor:
    """All-reduces sizes as integers, since a collective's maximum of floats may drop a NaN."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    places = [Partial("max") if dim in dims else Replicate() for dim in range(len(x.placements))]
    return DTensor.from_local(bits, x.device_mesh, places, run_check=False).full_tensor() if dims else bits


def joined(x: Any, piece: Tensor, whole: Any, transposed: bool, shared: Sequence[int]) -> Tensor:
    """A result as a DTensor with the shape and strides of `whole`. It is the same on the mesh dimensions `shared`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    places = list(x.placements)
    for axis, other in ((ROWS, COLUMNS), (COLUMNS, ROWS)):
        for dim in cutting(x, axis):
            places[dim] = Replicate() if dim in shared else Shard(whole.dim() + (other if transposed else axis))
    return DTensor.from_local(piece, x.device_mesh, places, run_check=False, shape=whole.shape, stride=whole.stride())
