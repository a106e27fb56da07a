"""The arguments of `quantize`, checked before anything is written."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from tma_transpose.ir.recipes import BLOCKS, LAYOUTS, Recipe, spelling_of
from tma_transpose.pytorch.portable import is_dense, is_dtensor, require_tensor

FP8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
SOURCES = (torch.bfloat16, torch.float16, torch.float32)
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def checked_recipe(block: Any, dtype: Any, layouts: Any, power_of_two: bool, pad_to: Any, swizzle: bool) -> Recipe:
    name = _block_name(block)
    if not isinstance(dtype, torch.dtype) or dtype not in FP8:
        raise ValueError(f"dtype={dtype!r}: choose torch.float8_e4m3fn or torch.float8_e5m2")
    if not isinstance(layouts, str) or layouts not in LAYOUTS:
        raise ValueError(f"layouts={layouts!r}: choose 'both', 'plain' or 'transposed'")
    if not isinstance(pad_to, Integral | torch.SymInt) or pad_to < 1:
        raise ValueError(f"pad_to={pad_to!r}: give an integer of at least 1")
    if swizzle and name != "1x32":
        raise ValueError(f"swizzle=True is a layout of MXFP8's scales, and needs block=(1, 32), not {block!r}")
    return Recipe(
        name, FP8[dtype], layouts, bool(power_of_two) or name == "1x32", operator.index(pad_to), bool(swizzle)
    )


def _block_name(block: Any) -> str:
    for name in BLOCKS if isinstance(block, str | tuple | list) else ():
        if (block if isinstance(block, str) else tuple(block)) == spelling_of(name):
            return name
    raise ValueError(f"block={block!r}: choose 'tensor', 'row', (1, 128), (128, 128) or (1, 32)")


def checked_floor(amax_floor: Any) -> float:
    if not isinstance(amax_floor, Real | torch.SymFloat) or not 0 <= amax_floor <= LARGEST_FLOAT32:  # type: ignore[operator]
        raise ValueError(f"amax_floor={amax_floor!r}: give a finite number of at least 0")
    return float(amax_floor)


def check_tensors(x: Tensor, recipe: Recipe, offsets: Tensor | None) -> None:
    require_tensor(x)
    if not is_dense(x):
        raise ValueError("x is sparse or nested, and only a dense tensor can be quantized")
    if x.dtype not in SOURCES:
        raise ValueError(f"x has dtype {x.dtype}, and must be bfloat16, float16 or float32")
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, and needs 2 or more dimensions")
    if offsets is None:
        return
    if not (recipe.measures_first or (recipe.block == "1x128" and not is_dtensor(x))):
        raise ValueError(
            f"offsets apply to block='tensor', to 'row', and unless x is a DTensor to (1, 128). It is {recipe.extents}"
        )
    if not isinstance(offsets, Tensor) or (is_dtensor(offsets) and not is_dtensor(x)):
        raise ValueError(f"offsets must be an int32 tensor on {x.device}, not a {type(offsets).__name__}")
    if offsets.dtype != torch.int32 or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"offsets must be an int32 vector with the end row of each group, "
            f"not {offsets.dtype} of shape {tuple(offsets.shape)}"
        )
    if offsets.device != x.device:
        raise ValueError(f"offsets are on {offsets.device}, and x is on {x.device}")
    if x.dim() != 2:
        raise ValueError(f"offsets divide the rows of one matrix, and x has shape {tuple(x.shape)}")


def checked_scaling(data: Tensor, scale: Tensor, block: Any, dtype: Any) -> Recipe:
    """The recipe of what `dequantize` is given."""
    require_tensor(data, "data")
    require_tensor(scale, "scale")
    if data.dtype not in FP8 or data.dim() < 2 or not (is_dense(data) and is_dense(scale)):
        raise ValueError(f"data must be dense fp8 matrices, and is {data.dtype} of shape {tuple(data.shape)}")
    if dtype not in SOURCES:
        raise ValueError(f"dtype={dtype!r}: choose torch.bfloat16, torch.float16 or torch.float32")
    if scale.dtype not in (*SOURCES, torch.float8_e8m0fnu) or scale.device != data.device:
        raise ValueError(f"scale must be floating-point and on {data.device}, and is {scale.dtype} on {scale.device}")
    name = _block_name(block)
    recipe = Recipe(name, FP8[data.dtype], swizzle=name == "1x32" and scale.dim() < data.dim())
    *batch, lines, length = (recipe.stored_scale_shape if recipe.swizzle else recipe.scale_shape)(
        data.shape, False, None
    )
    if tuple(scale.shape) != (wanted := (*batch, lines * length) if recipe.swizzle else (*batch, lines, length)):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}, and block={block!r} of {tuple(data.shape)} needs {wanted}"
        )
    return recipe


def checked_maxima(x: Tensor, recipe: Recipe, offsets: Tensor | None, maxima: Sequence[Tensor]) -> list[Tensor]:
    """Those of an earlier pass, as the kernel was planned to read them."""
    wanted = recipe.maxima(x.shape, None if offsets is None else len(offsets))
    if [(one.shape, one.dtype, one.device) for one in maxima] != [
        (shape, torch.int32, x.device) for shape, _ in wanted
    ]:
        raise ValueError(f"the maxima must be int32 tensors on {x.device}, of shapes {[shape for shape, _ in wanted]}")
    return [one.clone(memory_format=torch.contiguous_format) for one in maxima]
