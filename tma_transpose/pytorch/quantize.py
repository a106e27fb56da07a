"""`quantize`: fp8 data and the scales that a GEMM reads, in one or both layouts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.expressions import Expressions
from tma_transpose.ir.quantization import analyze_quantize
from tma_transpose.ir.recipes import Recipe
from tma_transpose.pytorch import joined_casts, shards  # noqa: F401 (a graph from the cache needs the first's op)
from tma_transpose.pytorch.portable import REMEMBERED_SHAPES, call_or_none, is_direct, is_dtensor
from tma_transpose.pytorch.quantize_checks import check_tensors, checked_floor, checked_maxima, checked_recipe
from tma_transpose.pytorch.quantize_in_torch import quantize_in_torch
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import Signature, info_of, signature
from tma_transpose.runtime.torch_private import add_joint_pass, is_inductor_loaded


class Quantized(NamedTuple):
    """x is about `data * scale`, and x.mT about `data_t * scale_t`. A layout that was not asked for is None."""

    data: Tensor | None
    scale: Tensor | None
    data_t: Tensor | None
    scale_t: Tensor | None


def quantize(
    x: Tensor,
    block: str | tuple[int, int],
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    layouts: str = "both",
    power_of_two: bool = False,
    amax_floor: float = 1e-12,
    pad_to: int = 1,
    swizzle: bool = False,
    offsets: Tensor | None = None,
) -> Quantized:
    """Casts the matrices of `x` to fp8, with a scale for each block. There is no gradient.

    `block` is "tensor", "row", (1, 128), (128, 128) or (1, 32), and `layouts` is "both", "plain" or "transposed".
    `(data_t, scale_t)` is `x.mT`, quantized. `pad_to` adds zero rows up to that multiple.
    `offsets` has the end row of each group of tokens, and no scale spans two groups. docs/quantize.md has the rest.

    >>> q = tt.quantize(torch.randn(256, 384, device="cuda"), (1, 128))
    >>> q.data.shape, q.scale.shape, q.data_t.shape, q.scale_t.shape
    (torch.Size([256, 384]), torch.Size([256, 3]), torch.Size([384, 256]), torch.Size([384, 2]))
    """
    recipe = checked_recipe(block, dtype, layouts, power_of_two, pad_to, swizzle)
    return quantize_by(x, recipe, checked_floor(amax_floor), offsets)


def quantize_by(x: Tensor, recipe: Recipe, floor: float, offsets: Tensor | None) -> Quantized:
    check_tensors(x, recipe, offsets)
    x = x.detach() if x.requires_grad else x
    if is_dtensor(x):
        return _quantize_shards(x, recipe, floor, offsets)
    return _unpadded(_stored(x, recipe, floor, offsets), x.shape, recipe, _count(offsets))


def _count(offsets: Tensor | None) -> int | None:
    return None if offsets is None else offsets.shape[0]


def _stored(x: Tensor, r: Recipe, floor: float, offsets: Tensor | None, maxima: Sequence[Tensor] = ()) -> list[Tensor]:
    if is_direct(x, offsets, *maxima):
        return _run(x, r, floor, offsets, maxima)
    fields = r.block, r.dtype, r.layouts, r.power_of_two, r.pad_to, r.swizzle, r.phase, r.gap
    stored: list[Tensor] = torch.ops.tma_transpose.quantize(x, floor, offsets, list(maxima), *fields)
    return stored


def _unpadded(stored: Sequence[Tensor], shape: Sequence[int], recipe: Recipe, groups: int | None) -> Quantized:
    found: list[Tensor | None] = [None] * 4
    for place, transposed in enumerate(recipe.transposed):
        data, scale = stored[2 * place], stored[2 * place + 1]
        if recipe.swizzle:
            scale = scale.flatten(-2)
        elif recipe.has_column_major_scales:
            scale = scale.mT.narrow(-2, 0, data.shape[-2])
        elif recipe.block == "128x128":
            scale = scale.narrow(-1, 0, recipe.scale_shape(shape, transposed, groups)[-1])
        if groups is not None and recipe.sets_groups_apart(transposed):
            data = data.flatten()
        found[2 * transposed], found[2 * transposed + 1] = data, scale
    return Quantized(*found)


def _quantize_shards(x: Any, recipe: Recipe, floor: float, offsets: Any) -> Quantized:
    own = shards.local_recipe(x, recipe)
    x = shards.without_partial_sums(x)
    local, groups = x.to_local(), _count(offsets)
    maxima: list[Tensor] = []
    if offsets is not None:
        offsets = (offsets.full_tensor() if is_dtensor(offsets) else offsets) - shards.first_row(x)
    if any(shards.spanned(x, recipe, transposed) for transposed in recipe.measured_layouts):
        measured = _stored(local, replace(own, phase="measure"), floor, offsets)
        for transposed, found in zip(recipe.measured_layouts, measured, strict=True):
            maxima.append(shards.largest_over(x, shards.spanned(x, recipe, transposed), found))
        own = replace(own, phase="cast")
    pieces = _unpadded(_stored(local, own, floor, offsets, maxima), local.shape, own, groups)
    stand_ins = [torch.empty(shape, device="meta") for shape, _ in recipe.results(x.shape, groups)]
    wholes, joined = _unpadded(stand_ins, x.shape, recipe, groups), []
    for place, (piece, whole) in enumerate(zip(pieces, wholes, strict=True)):
        transposed, is_scale = place >= 2, place % 2 == 1
        shared = shards.spanned(x, recipe, transposed) if is_scale else []
        joined.append(None if piece is None else shards.joined(x, piece, whole, transposed, shared))
    return Quantized(*joined)


def _run(x: Tensor, recipe: Recipe, floor: float, offsets: Tensor | None, maxima: Sequence[Tensor]) -> list[Tensor]:
    call = _planned(signature(x), recipe, None if offsets is None else signature(offsets))
    if call is None:
        return quantize_in_torch(x, recipe, floor, offsets, maxima)
    measured = checked_maxima(x, recipe, offsets, maxima) if recipe.phase == "cast" else ()
    return call([x, floor, offsets, *measured])


@lru_cache(REMEMBERED_SHAPES)
def _planned(source: Signature, recipe: Recipe, offsets: Signature | None) -> Call | None:
    return call_or_none(_analyze, (source, offsets), recipe)


def _analyze(source: Signature, offsets: Signature | None, recipe: Recipe) -> Analysis:
    expressions, groups = Expressions(), None if offsets is None else (2, info_of(offsets))
    maxima = range(3, 3 + len(recipe.measured_layouts))
    return analyze_quantize(expressions, expressions.load(0, info_of(source)), recipe, 1, groups, maxima)


@torch.library.custom_op("tma_transpose::quantize", mutates_args=())
def _quantize_op(
    x: Tensor,
    amax_floor: float,
    offsets: Tensor | None,
    maxima: Sequence[Tensor],
    block: str,
    dtype: str,
    layouts: str,
    power_of_two: bool,
    pad_to: int,
    swizzle: bool,
    stage: str,  # the recipe's phase. Exported programs have it by this name
    gap: int = 0,
) -> list[Tensor]:
    fields: Any = block, dtype, layouts, power_of_two, pad_to, swizzle, stage, gap
    check_tensors(x, recipe := Recipe(*fields), offsets)
    return _run(x, recipe, amax_floor, offsets, maxima)


@_quantize_op.register_fake
def _new_results(
    x: Tensor, floor: float, offsets: Tensor | None, maxima: Sequence[Tensor], *fields: Any
) -> list[Tensor]:
    if is_inductor_loaded():
        _let_casts_join()
    results = Recipe(*fields).results(x.shape, _count(offsets))
    return [x.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results]


@_quantize_op.register_vmap
def _batched(
    info: Any, dims: Sequence[Any], x: Tensor, floor: float, offsets: Tensor | None, maxima: Any, *fields: Any
) -> tuple[list[Tensor], list[int]]:
    """Offsets divide one matrix, so with them each takes a call of its own."""
    op = torch.ops.tma_transpose.quantize
    if offsets is None:
        results = op(x.movedim(dims[0], 0), floor, None, maxima, *fields)
    else:
        pairs = (x, dims[0]), (offsets, dims[2])
        each = zip(*([one] * info.batch_size if dim is None else one.unbind(dim) for one, dim in pairs), strict=True)
        results = list(
            map(torch.stack, zip(*(op(one, floor, ends, maxima, *fields) for one, ends in each), strict=True))
        )
    return results, [0] * len(results)


@cache
def _let_casts_join() -> None:
    from tma_transpose.pytorch.fusing.capture.joining import join_casts

    add_joint_pass(join_casts)
