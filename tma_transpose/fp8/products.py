"""A layer's three products, as one op. It casts the weight itself, so that no compiler can save that cast."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from tma_transpose.fp8.casts import RECIPES, cast_weight
from tma_transpose.fp8.gemms import Scaled, gemm, grouped_gemm, require_gemm
from tma_transpose.pytorch.portable import is_direct


def product(
    a: Scaled,
    b: Scaled | tuple[Tensor, None],
    recipe: str,
    result: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """`result` is the "output", or the gradient of the "input" or the "weight". For the first two, b is a weight."""
    own = torch.bfloat16 if recipe == "row" or ends is not None else dtype  # all that those GEMMs give in every version
    takes_bias = bias is not None and own == dtype != torch.float32 and recipe != "block"
    run: Any = _run if is_direct(*a, *b, bias, ends) and not a[0].is_meta else torch.ops.tma_transpose.fp8_product
    found: Tensor = run(*a, *b, bias if takes_bias else None, ends, recipe, result, list(shape), own)
    # Compiled by torch 2.11, a Function gets a zero gradient if it ends in a `to` that does nothing, or in a write.
    found = found if own == dtype else found.to(dtype)
    return found if bias is None or takes_bias else found + bias


def _run(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor | None,
    recipe: str,
    result: str,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    require_gemm(recipe, a.device, ends is not None)
    if not (a.numel() and b.numel()):
        zeros = a.new_zeros(shape, dtype=dtype)
        return zeros if bias is None else zeros.add_(bias)
    blocks, is_output = (RECIPES[recipe].block,) * 2, result == "output"
    if b_scale is None:
        casts = cast_weight(b, recipe, "plain" if is_output else "transposed")
        (b, b_scale), blocks = casts[:2] if is_output else casts[2:], RECIPES[recipe][:2]
    if ends is not None:
        a_scale, b_scale = (
            s.expand(*s.shape[:-2], x.shape[-2], 1).contiguous() for x, s in ((a, a_scale), (b, b_scale))
        )
        found = grouped_gemm((a, a_scale), (b, b_scale), ends, is_output)
    else:
        if bias is not None:
            bias = (functional.pad(bias, (0, len(b) - len(bias))) if len(bias) < len(b) else bias).contiguous()
        found = gemm((a, a_scale), (b, b_scale), (blocks[0], blocks[1]), dtype, bias, is_output)
    # Autograd would let nobody write into a view that a Function has made.
    return found if list(found.shape) == shape else found[..., : shape[-2], : shape[-1]].contiguous().detach()


_product_op = torch.library.custom_op("tma_transpose::fp8_product", _run, mutates_args=())
_product_op.register_fake(lambda a, *rest: a.new_empty(rest[-2], dtype=rest[-1]))


@register_flop_formula(torch.ops.tma_transpose.fp8_product)
def _flops(a: torch.Size, *_: Any, out_shape: torch.Size) -> int:
    return 2 * a[-1] * out_shape[-2] * out_shape[-1]
