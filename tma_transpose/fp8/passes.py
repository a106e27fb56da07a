"""The forward and the backward pass of a linear layer, or with `offsets` of a layer of experts."""

from typing import Any

import torch
from torch import Tensor

from tma_transpose.fp8.casts import E4M3, GEMM_UNIT, RECIPES, cast, layouts_for
from tma_transpose.fp8.checks import refuse_second_derivative
from tma_transpose.fp8.products import product


def applied(
    x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, recipe: str, dtype: torch.dtype
) -> Tensor:
    trains_weight = torch.is_grad_enabled() and weight.requires_grad
    y: Tensor = _Passes.apply(x, weight, bias, offsets, recipe, dtype, trains_weight)
    return y


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, offsets: Any, recipe: str, dtype: Any, trains_weight: bool
    ) -> Tensor:
        # A compiler is given x, which it can often compute again from tensors that it saves in any case.
        keeps_cast = trains_weight and not torch.compiler.is_compiling()
        x8 = cast(x, recipe, layouts_for(True, keeps_cast), E4M3, offsets)
        # Compiled, nothing would notice a later write into x itself. Inductor drops the copy.
        kept = x.clone() if trains_weight and not keeps_cast else None
        ctx.save_for_backward(weight if x.requires_grad else None, offsets, kept, x8.data_t, x8.scale_t)
        ctx.recipe, ctx.dtypes, ctx.width = recipe, (x.dtype, weight.dtype), x.shape[1]
        ctx.needs = x.requires_grad, trains_weight, bias is not None and bias.requires_grad
        return _by_weight(x8, weight, offsets, recipe, "output", (x.shape[0], weight.shape[-2]), dtype, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (weight, offsets, x, *x8_t), recipe, (rows, columns) = ctx.saved_tensors, ctx.recipe, gradient.shape
        (for_x, for_weight, for_bias), of_x, of_weight = ctx.needs, None, None
        if for_x or for_weight:
            dtype = RECIPES[recipe].gradient_dtype if offsets is None else E4M3
            g8 = cast(gradient, recipe, layouts_for(for_x, for_weight), dtype, offsets)
        if for_x:
            of_x = _by_weight(g8, weight, offsets, recipe, "input", (rows, ctx.width), ctx.dtypes[0], None)
        if for_weight:
            x_t = (x8_t[0], x8_t[1]) if x is None else cast(x, recipe, "transposed", E4M3, offsets)[2:]
            groups, ends = ((), None) if offsets is None else (offsets.shape, _ends_among_gaps(offsets))
            of_weight = product(g8[2:], x_t, recipe, "weight", (*groups, columns, ctx.width), ctx.dtypes[1], None, ends)
        return of_x, of_weight, gradient.sum(0) if for_bias else None, None, None, None, None


def _by_weight(
    a: Any, weight: Tensor, offsets: Any, recipe: str, result: str, shape: Any, dtype: Any, bias: Tensor | None
) -> Tensor:
    scale, ends = a.scale, None
    if offsets is not None:
        # The GEMM would leave rows past the last group unwritten. So that group takes them, which are zeros.
        ends = torch.cat([offsets[:-1], offsets.new_full((1,), a.data.shape[0])])
        if recipe == "tensor":
            scale = scale[torch.searchsorted(ends, torch.arange(a.data.shape[0], device=ends.device), right=True), 0]
    return product((a.data, scale), (weight, None), recipe, result, shape, dtype, bias, ends)


def _ends_among_gaps(offsets: Tensor) -> Tensor:
    """Each lies in the zeros that follow its group. The GEMM takes only multiples of 16, and no empty group."""
    gaps = torch.arange(1, offsets.shape[0] + 1, dtype=torch.int32, device=offsets.device)
    return (offsets // GEMM_UNIT + gaps) * GEMM_UNIT
