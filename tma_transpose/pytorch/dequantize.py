"""`dequantize`: fp8 data times its scales."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.expressions import Expressions, TensorInfo
from tma_transpose.ir.integers import ceil_div
from tma_transpose.ir.problem import dense_strides
from tma_transpose.ir.recipes import SWIZZLE_TILE, Recipe
from tma_transpose.ir.stages import reading
from tma_transpose.pytorch.portable import REMEMBERED_SHAPES, call_or_none, is_direct
from tma_transpose.pytorch.quantize_checks import checked_scaling
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import Signature, dtype_name, info_of, signature


def dequantize(
    data: Tensor, scale: Tensor, block: str | tuple[int, int], dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Each element of `data` times the scale of its block, in float32, as a contiguous tensor. There is no gradient.

    It takes either layout from `quantize`, with that call's `block`.

    >>> q = tt.quantize(torch.randn(200, 300, device="cuda"), (1, 128))
    >>> tt.dequantize(q.data, q.scale, (1, 128)).shape, tt.dequantize(q.data_t, q.scale_t, (1, 128)).shape
    (torch.Size([200, 300]), torch.Size([300, 200]))
    """
    recipe = checked_scaling(data, scale, block, dtype)
    data, scale = data.detach(), scale.detach()
    if recipe.swizzle:
        scale = _unswizzled(scale, recipe, data.shape)
    if is_direct(data, scale) and (call := _planned(signature(data), signature(scale), recipe.extents, dtype)):
        return call([data, scale])[0]
    spread = scale.float()
    for axis, extent in zip((-2, -1), recipe.extents, strict=True):
        spread = spread.repeat_interleave(extent, axis).narrow(axis, 0, data.shape[axis]) if extent > 1 else spread
    return (data.float() * spread).to(dtype).contiguous()


def _unswizzled(flat: Tensor, recipe: Recipe, shape: Sequence[int]) -> Tensor:
    *batch, lines, length = recipe.stored_scale_shape(shape, False, None)
    tiles = flat.view(*batch, lines // SWIZZLE_TILE[0], length // SWIZZLE_TILE[1], 32, 4, 4)
    return tiles.transpose(-4, -2).reshape(*batch, lines, length)[..., : shape[-2], : ceil_div(shape[-1], 32)]


@lru_cache(REMEMBERED_SHAPES)
def _planned(data: Signature, scale: Signature, extents: tuple[int, int], dtype: torch.dtype) -> Call | None:
    return call_or_none(_analyze, (data, scale), extents, dtype_name(dtype))


def _analyze(data: Signature, scale: Signature, extents: tuple[int, int], dtype: str) -> Analysis:
    expressions, shape = Expressions(), tuple(data[0])
    values, scales = (expressions.load(place, info_of(key)) for place, key in enumerate((data, scale)))
    # Whole blocks, of which the data is a corner.
    *batch, down, across = scales.shape
    high, wide = (extent or size for extent, size in zip(extents, shape[-2:], strict=True))
    blocks = reading((prod(batch) * down, high, across, wide), (across, 0, 1, 0))
    corner = reading(shape, dense_strides((*batch, down * high, across * wide)))
    factors = (expressions.cast(x, "float32") for x in (values, expressions.move(scales, [corner, blocks], shape)))
    product, result = (
        expressions.apply("mul", list(factors), "float32", shape),
        TensorInfo(shape, dense_strides(shape), dtype),
    )
    return Analysis(expressions.problem([(expressions.cast(product, dtype), result)]), (Result(result),))
