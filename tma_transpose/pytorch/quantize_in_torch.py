"""The same values as the quantizing kernel, from PyTorch's own: for CPUs, older GPUs and empty tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.recipes import CUT_BLOCK, LARGEST, SWIZZLE_TILE, WHOLE, Recipe
from tma_transpose.runtime.torch_private import assert_async


def quantize_in_torch(
    x: Tensor, recipe: Recipe, floor: float, offsets: Tensor | None, maxima: Sequence[Tensor]
) -> list[Tensor]:
    """The tensors that `recipe.results` lists."""
    shape, groups, largest = x.shape, None if offsets is None else len(offsets), LARGEST[recipe.dtype]
    x = functional.pad(x.float(), (0, 0, 0, -shape[-2] % recipe.pad_to))
    if recipe.gap and offsets is not None:
        x = x.where(torch.arange(len(x), device=x.device)[:, None] < offsets[-1], 0)
    results = []
    for place, transposed in enumerate(recipe.measured_layouts if recipe.phase == "measure" else recipe.transposed):
        blocks = _Blocks(x, recipe, transposed, offsets)
        amax = maxima[: place + 1][-1] if maxima else blocks.maxima(x)
        amax = amax.reshape(recipe.scale_shape(shape, transposed, groups))
        if recipe.phase == "measure":
            results.append(amax.contiguous())
            continue
        scale, factor = _scales(amax.view(torch.float32).clamp(min=floor), largest, recipe.power_of_two)
        scaled = blocks.scaled(x, factor).clamp(-largest, largest)
        if transposed:
            scaled = scaled.mT if offsets is None else _by_groups(scaled.mT, recipe, offsets, shape[-2])
        results.append(scaled.to(getattr(torch, recipe.dtype)).contiguous())
        results.append(_laid_out(scale, recipe, recipe.stored_scale_shape(shape, transposed, groups)))
    return [result.flatten().view(result.shape) for result in results]  # row-major along axes of size 1 too


def _by_groups(x_t: Tensor, recipe: Recipe, offsets: Tensor, unpadded: int) -> Tensor:
    """With a gap after each group of columns, or each as a matrix of its own."""
    (lines, length), columns = x_t.shape, torch.arange(x_t.shape[1], device=x_t.device)
    if not recipe.sets_groups_apart(True):
        groups = torch.searchsorted(offsets.contiguous(), columns, right=True).clamp(max=len(offsets) - 1)
        return x_t.new_zeros(lines, length + recipe.gap * len(offsets)).index_copy(
            1, columns + recipe.gap * groups, x_t
        )
    bounds = functional.pad(offsets.where(offsets < unpadded, length).clamp(min=0), (1, 1)).long()
    bounds[-1] = length
    assert_async(((bounds % recipe.extents[1] == 0) | (bounds == length)).all(), CUT_BLOCK)
    groups = torch.searchsorted(bounds, columns, right=True)
    start, end = bounds[groups - 1], bounds[groups]
    places = start * lines + torch.arange(lines, device=x_t.device)[:, None] * (end - start) + columns - start
    return x_t.new_zeros(x_t.numel()).index_copy(0, places.flatten(), x_t.flatten()).view(lines, length)


class _Blocks:
    """The block of each row and of each column of x, for one layout."""

    def __init__(self, x: Tensor, recipe: Recipe, transposed: bool, offsets: Tensor | None) -> None:
        extents = recipe.extents[::-1] if transposed else recipe.extents
        places = [torch.arange(size, device=x.device) for size in x.shape[-2:]]
        self.indices = [place // extent if extent else place * 0 for place, extent in zip(places, extents, strict=True)]
        self.counts = [
            ceil_div(size, extent) if extent else 1 for size, extent in zip(x.shape[-2:], extents, strict=True)
        ]
        self.transposed = transposed
        self.is_grouped = offsets is not None and extents[0] == WHOLE
        if offsets is not None and self.is_grouped:
            self.indices[0], self.counts[0] = (
                torch.searchsorted(offsets.contiguous(), places[0], right=True),
                len(offsets),
            )

    def maxima(self, x: Tensor) -> Tensor:
        sizes = x.abs().view(torch.int32)
        for axis in (-1, -2):
            shape = list(sizes.shape)
            shape[axis] = self.counts[axis] + 1  # the last takes the rows past every group
            index = self.indices[axis].view(-1, *[1] * (-1 - axis)).expand_as(sizes)
            sizes = sizes.new_zeros(shape).scatter_reduce(axis, index, sizes, "amax").narrow(axis, 0, self.counts[axis])
        return sizes.mT if self.transposed and not self.is_grouped else sizes

    def scaled(self, x: Tensor, factor: Tensor) -> Tensor:
        factor = factor.reshape(self.counts) if self.is_grouped else factor.mT if self.transposed else factor
        rows, columns = self.indices
        product = x * factor.index_select(-2, rows.clamp(max=self.counts[0] - 1)).index_select(-1, columns)
        return product.where(rows[:, None] < self.counts[0], 0)


def _scales(size: Tensor, largest: float, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The scale, and the factor. A number over a tensor would be a product with its reciprocal, rounded twice."""
    one = torch.ones_like(size)
    if not power_of_two:
        factor = (one * largest / size).clamp(max=torch.finfo(torch.float32).max)
        return one / factor, factor
    least = size * (one / largest)
    above = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    scale = above.where(least > 2.0**-127, 2.0**-127).where(least.isfinite(), least)
    return scale, one / scale


def _laid_out(scale: Tensor, recipe: Recipe, stored: Sequence[int]) -> Tensor:
    scale = scale.mT if recipe.has_column_major_scales else scale
    padding = 0, stored[-1] - scale.shape[-1], 0, stored[-2] - scale.shape[-2]
    scale = functional.pad(scale, padding, value=0 if recipe.swizzle else 1).contiguous()
    if recipe.scale_dtype == "float32":
        return scale
    exponents = (scale.view(torch.int32) >> 23).to(torch.uint8)
    if recipe.swizzle:
        down, across = (size // side for size, side in zip(stored[-2:], SWIZZLE_TILE, strict=True))
        exponents = exponents.view(*stored[:-2], down, 4, 32, across, 4).transpose(-4, -2).reshape(stored)
    return exponents.contiguous().view(torch.float8_e8m0fnu)
