"""ATen's operations that move elements, spelt as views and simpler ones, in the layouts that a GPU gives."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import dense_strides
from tma_transpose.pytorch.cast import scaled_cast
from tma_transpose.pytorch.fusing.recording.long_joins import is_dense, laid_end_to_end, stacked
from tma_transpose.pytorch.fusing.recording.miniatures import layout_of
from tma_transpose.pytorch.fusing.recording.nodes import Node, Place, place_of
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage, moved, store_if_too_many
from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.permute import new_output
from tma_transpose.runtime.dispatcher_private import whole_dispatcher

MOST_UPSAMPLED = 2**20  # along one axis
# Each part of a short join has its own code. A longer one goes through tables where its parts are alike, and past the
# second limit they are made so by earlier kernels.
MOST_PARTS, MOST_UNLIKE_PARTS = 8, 32


def _new(layout: Tensor, device: torch.device) -> StandIn:
    return StandIn.of(Storage(layout, device))


def _copied(x: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return torch.empty_like(x, dtype=dtype, device=device, memory_format=memory_format).copy_(x)


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous copy."""
    new = x.new_empty(shape)
    new.view(x.shape).copy_(x)
    return new


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # such a tensor goes with any shape
    shape = list(parts[0].shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    return _joined(parts, dim, layout_of(torch.cat, shape, list(tensors), dim))


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Eager does not lay it out as the `cat` of its unsqueezed parts."""
    parts = [x.unsqueeze(dim) for x in tensors]
    shape = list(parts[0].shape)
    shape[dim] = len(parts)
    return _joined(parts, dim, layout_of(torch.stack, shape, list(tensors), dim))


def _joined(parts: Sequence[Any], dim: int, layout: Tensor) -> Tensor:
    new, dim, start = _new(layout, parts[0].device), dim % layout.dim(), 0
    for x in parts:
        if (x.device, *x.shape) != (new.device, *new.shape[:dim], x.shape[dim], *new.shape[dim + 1 :]):
            raise RuntimeError("the tensors to concatenate differ in their other sizes, or in their devices")
    if len(parts) > MOST_PARTS and len(filled := [x for x in parts if x.numel()]) > MOST_PARTS:
        if all(x.dtype == new.dtype for x in filled) and _join_by_tables(new, filled, dim):
            return new
        if len(filled) > MOST_UNLIKE_PARTS and _join_by_tables(new, [_stored_like(new, x) for x in filled], dim):
            return new
    store_if_too_many([x.home for x in parts])
    for x in parts:
        new.narrow(dim, start, x.shape[dim]).copy_(x)
        start += x.shape[dim]
    return new


def _join_by_tables(new: StandIn, parts: Sequence[StandIn], dim: int) -> bool:
    values = [x.read() for x in parts]
    if value := stacked(values):
        split: Any = new.view(*new.shape[:dim], len(parts), *parts[0].shape[dim:])
        split.movedim(dim, 0).write(value)
    elif value := laid_end_to_end(values, dim):
        new.write(value)
    return value is not None


def _stored_like(whole: Tensor, x: StandIn) -> StandIn:
    """In memory, with the dtype and the order of axes of the whole."""
    order = sorted(range(x.dim()), key=whole.stride().__getitem__, reverse=True)
    is_alike = x.dtype == whole.dtype and is_dense(place_of(x), order)
    return x.stored(None if is_alike else meta(x.shape, dense_strides(x.shape, order), whole.dtype))


def _pad(x: Tensor, pads: Sequence[int], value: Any = 0) -> Tensor:
    """A negative pad crops. Eager lays the result out by the whole tensor, unless it only crops."""
    whole = x
    ends, shape = list(zip(range(-1, -len(pads), -1), pads[::2], pads[1::2], strict=False)), list(x.shape)
    for axis, before, after in ends:
        shape[axis] += before + after
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    added = [(1 if whole.numel() else 2) if pad > 0 else 0 for pad in pads]
    layout = layout_of(torch.constant_pad_nd, shape, whole if any(added) else x, added)
    inside = new = _new(layout, x.device).fill_(value)
    for axis, before, _ in ends:
        inside = inside.narrow(axis, max(before, 0), x.shape[axis])
    inside.copy_(x)
    return new


def _pad_from_itself(slope: int, x: StandIn, pads: Sequence[int]) -> Tensor:
    """It repeats the edge with a slope of 1, and reflects with 2. A negative pad crops."""
    value = x.read()
    for axis, before, after in zip(range(x.dim() - 1, -1, -1), pads[::2], pads[1::2], strict=False):
        shape = *value.shape[:axis], before + x.shape[axis] + after, *value.shape[axis + 1 :]
        if shape[axis] < 1 or (slope == 2 and (before >= x.shape[axis] or after >= x.shape[axis])):
            raise RuntimeError("the pad leaves nothing, or reflects more than there is")
        value = Node("fold", shape, x.dtype, x.device, (value, Place((), (), before), axis, slope))
    new = _new(meta(value.shape, dense_strides(value.shape), x.dtype), x.device)
    new.write(value)
    return new


def _triangle(sign: int, x: StandIn, diagonal: int = 0) -> Tensor:
    """The lower one with a sign of 1, and the upper with -1."""
    if x.dim() < 2:
        raise RuntimeError("tril and triu need 2 or more dimensions")
    new, zero = _new(layout_of(torch.tril, x.shape, x), x.device), Node("fill", tuple(x.shape), x.dtype, x.device, (0,))
    distances = Place(tuple(x.shape), (*[0] * (x.dim() - 2), sign, -sign), sign * diagonal)
    kept = Place((x.shape[-2] + x.shape[-1] + abs(diagonal),), (1,))
    new.write(Node("choice", zero.shape, x.dtype, x.device, (x.read(), distances, kept, zero)))
    return new


def _nearest(x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    """Eager multiplies each index by a float32, which gives the plain quotient unless that was rounded down."""
    factors = [int(size // own) for size, own in zip(sizes, x.shape[2:], strict=True)]
    for size, own, factor, scale in zip_longest(sizes, x.shape[2:], factors, scales):
        is_whole = size == own * factor and scale in (None, factor)
        if not is_whole or size > MOST_UPSAMPLED or float(np.float32(1 / factor)) * factor < 1:
            raise Unsupported("it interpolates by a factor that is not whole, or that eager does not follow exactly")
    pairs = list(zip(x.shape[2:], factors, strict=True))
    spread = x.view(*x.shape[:2], *(size for own, _ in pairs for size in (own, 1)))
    spread = spread.expand(*x.shape[:2], *(size for pair in pairs for size in pair))
    small = [2 if size > 1 else 1 for size in sizes]
    new = _new(layout_of(interpolate, (*x.shape[:2], *sizes), x, small), x.device)
    new.view(spread.shape).copy_(spread)
    return new


def _columns(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    """`F.unfold`."""
    kernel, dilation, (rows, columns), stride = geometry
    patches, batch = _pad(x, (columns, columns, rows, rows)), x.dim() - 2
    for axis, (size, spacing, step) in enumerate(zip(kernel, dilation, stride, strict=True), batch):
        patches = patches.unfold(axis, spacing * (size - 1) + 1, step)[..., ::spacing]
    patches = patches.movedim((-2, -1), (batch, batch + 1))
    return _reshaped(
        patches, [*x.shape[:-3], x.shape[-3] * kernel[0] * kernel[1], patches.shape[-2] * patches.shape[-1]]
    )


def _flip(x: StandIn, dims: Sequence[int]) -> Tensor:
    new, strides, start = _new(layout_of(torch.flip, x.shape, x, dims), x.device), list(dense_strides(x.shape)), 0
    for dim in dims if x.dim() else ():
        start, strides[dim] = start + (x.shape[dim] - 1) * strides[dim], -strides[dim]
    new.write(moved(x.read(), Place(tuple(x.shape), tuple(strides), start)))
    return new


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    spread = x.view([size for _, own in pairs for size in (1, own)]).expand([size for pair in pairs for size in pair])
    return _reshaped(spread, [times * size for times, size in pairs])


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """A window onto two copies."""
    if not dims:
        return _reshaped(_roll(_reshaped(x, [x.numel()]), shifts, [0]), x.shape)
    totals = [0] * x.dim()
    for dim, shift in zip(dims, shifts, strict=True):
        totals[dim] = (totals[dim] + shift) % max(x.shape[dim], 1)
    window = _repeat(x, [2 if shift else 1 for shift in totals])
    for dim, (size, shift) in enumerate(zip(x.shape, totals, strict=True)):
        window = window.narrow(dim, -shift % max(size, 1), size)
    return _reshaped(window, x.shape)


def _rot90(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    flipped = torch.flip(x, list((dims[1:], dims, dims[:1])[k % 4 - 1])) if k % 4 else _reshaped(x, x.shape)
    return _copied(flipped.transpose(*dims)) if k % 2 else flipped


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    split = x.view(*batch, channels // factor**2, factor, factor, height, width)
    return _reshaped(split.movedim((-4, -3), (-3, -1)), [*batch, split.shape[-5], height * factor, width * factor])


def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    split = x.view(*batch, channels, height // factor, factor, width // factor, factor)
    shape = [*batch, channels * factor**2, height // factor, width // factor]
    return _reshaped(split.movedim((-3, -1), (-4, -3)), shape)


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return _reshaped(x.view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]).transpose(1, 2), x.shape)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    if x.shape[dim] % 2 or not x.is_floating_point():
        raise RuntimeError("glu halves an axis of even size, of a floating-point tensor")
    value, gate = _copied(x, torch.float32 if x.itemsize < 4 else x.dtype).chunk(2, dim)
    return _copied(value * gate.sigmoid(), x.dtype)


def _put(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = number`. The mask spans the leading axes."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.shape != x.shape[: mask.dim()] or value.dim() or accumulate:
        raise Unsupported("it writes by indices, and a kernel can only put one number where a mask says")
    return x.masked_fill_(mask[(..., *[None] * (x.dim() - mask.dim()))], value)


def _scattering(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The gradient of a view."""

    def gradient(x: Tensor, sizes: Sequence[int], *args: Any) -> Tensor:
        new = x.new_zeros(sizes)
        view(new, *args).copy_(x)
        return new

    return gradient


def _permute(x: Tensor, dims: Sequence[int], pad: bool) -> Tensor:
    return new_output(x, dims, pad).copy_(x.permute(tuple(dims)))


def _permute_out(x: Tensor, dims: Sequence[int], out: Tensor) -> None:
    out.copy_(_permute(x, dims, False))  # they may overlap


def _scaled_cast(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> Tensor:
    with whole_dispatcher(), torch.no_grad():
        return scaled_cast(x, dtype, scale, number, saturates=True)


def _cast_transpose(x: Tensor, dtype: torch.dtype, scale: Tensor | None, number: float) -> tuple[Tensor, Tensor]:
    cast = _scaled_cast(x, dtype, scale, number)
    return _reshaped(cast, cast.shape), _reshaped(cast.mT, cast.mT.shape)


def _cast_transpose_out(x: Tensor, scale: Tensor | None, number: float, _: Any, out: Tensor, out_t: Tensor) -> None:
    cast = _scaled_cast(x, out.dtype, scale, number)
    out.copy_(cast)
    out_t.copy_(cast.mT)


MOVES: dict[str, Callable[..., Any]] = {
    "clone": _copied,
    "_to_copy": _copied,
    "_unsafe_view": lambda x, shape: _copied(x.view(shape)),  # autograd takes it for a new tensor
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
    **{f"replication_pad{rank}d": partial(_pad_from_itself, 1) for rank in (1, 2, 3)},
    **{f"reflection_pad{rank}d": partial(_pad_from_itself, 2) for rank in (1, 2, 3)},
    **{f"{name}{rank}d": _nearest for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)},
    "im2col": _columns,
    "tril": partial(_triangle, 1),
    "triu": partial(_triangle, -1),
    "flip": _flip,
    "repeat": _repeat,
    "roll": _roll,
    "rot90": _rot90,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "channel_shuffle": _channel_shuffle,
    "fill_": lambda x, value: x.copy_(value if isinstance(value, Tensor) else x.new_full((), value)),
    "index_put_": _put,
    "glu": _glu,
    "zero_": lambda x: x.fill_(0),
    "slice_backward": _scattering(torch.ops.aten.slice),
    "select_backward": _scattering(torch.select),
    "diagonal_backward": _scattering(torch.diagonal),
    "tma_transpose::permute": _permute,
    "tma_transpose::permute_out": _permute_out,
    "tma_transpose::cast_transpose": _cast_transpose,
    "tma_transpose::cast_transpose_out": _cast_transpose_out,
}
