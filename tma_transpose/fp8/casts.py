"""How each recipe casts its tensors, and the casts of weights that are being reused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tma_transpose.ir.recipes import Recipe
from tma_transpose.pytorch.quantize import Quantized, quantize_by
from tma_transpose.runtime.torch_private import version_of

E4M3, GEMM_UNIT = "float8_e4m3fn", 16


class Casts(NamedTuple):
    block: str  # of inputs and gradients
    weight_block: str
    gradient_dtype: str
    unit: int  # each size of a GEMM is padded to a multiple of it


RECIPES = {
    "tensor": Casts("tensor", "tensor", "float8_e5m2", GEMM_UNIT),
    "row": Casts("row", "row", E4M3, GEMM_UNIT),
    "block": Casts("1x128", "128x128", E4M3, 128),
}
REUSED: dict[Any, tuple[Tensor, int, Quantized]] = {}  # each with its parameter, and the version that was cast


def check_recipe(recipe: str) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"recipe={recipe!r}: choose 'tensor', 'row' or 'block'")


def layouts_for(plain: bool, transposed: bool) -> str:
    return "both" if plain and transposed else "plain" if plain else "transposed"


def cast(x: Tensor, recipe: str, layouts: str, dtype: str = E4M3, offsets: Tensor | None = None) -> Any:
    return _quantized(x, RECIPES[recipe].block, RECIPES[recipe].unit, layouts, dtype, offsets)


def cast_weight(weight: Tensor, recipe: str, layouts: str) -> Any:
    if REUSED and (found := REUSED.get(key_of(weight, recipe))):
        parameter, version, casts = found
        # A captured graph would go on reading it after the step.
        is_captured = weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if (parameter.data_ptr(), version_of(parameter)) == (weight.data_ptr(), version) and not is_captured:
            return casts
    return _quantized(weight, RECIPES[recipe].weight_block, RECIPES[recipe].unit, layouts, E4M3, None)


def key_of(weight: Tensor, recipe: str) -> Any:
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, recipe


def _quantized(x: Tensor, block: str, unit: int, layouts: str, dtype: str, offsets: Tensor | None) -> Quantized:
    """With scales that are powers of two, a value rounds alike however the tensor is sharded, unless it underflows."""
    x = functional.pad(x, (0, -x.shape[-1] % unit)) if x.shape[-1] % unit else x
    gap = 0 if offsets is None else GEMM_UNIT
    return quantize_by(x, Recipe(block, dtype, layouts, True, unit, gap=gap), floor=1e-12, offsets=offsets)
