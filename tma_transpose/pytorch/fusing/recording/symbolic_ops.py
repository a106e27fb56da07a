"""The layouts of the results of those operations whose code in PyTorch takes no symbols."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.nn import functional

from tma_transpose.ir.problem import dense_strides
from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.dispatcher_private import without_modes

aten = torch.ops.aten


def _along(x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    sizes, strides = list(x.shape), list(x.stride())
    offset = x.storage_offset() + start * strides[dim]
    sizes[dim], strides[dim] = length, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    size = x.shape[dim]
    first, last = (min(max(n + size if n < 0 else n, 0), size) for n in (start or 0, size if end is None else end))
    return _along(x, dim, first, (max(last - first, 0) + step - 1) // step, step)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    *starts, end = accumulate(sizes, initial=0)
    if end != x.shape[dim]:
        raise RuntimeError("the sizes do not add up to the axis")
    return [_along(x, dim, start, size) for start, size in zip(starts, sizes, strict=True)]


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    whole = operator.index((x.shape[dim] - 1) // size)
    return _split_with_sizes(x, [*[size] * whole, x.shape[dim] - whole * size], dim)


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not (0 <= size <= x.shape[dim] and step > 0):
        raise RuntimeError("the window does not lie in the axis")
    starts = _along(x, dim, 0, (x.shape[dim] - size) // step + 1, step)
    return x.as_strided([*starts.shape, size], [*starts.stride(), x.stride(dim)])


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, columns = dim1 % x.dim(), dim2 % x.dim()
    top, left = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[rows] - top, x.shape[columns] - left), 0)
    start = x.storage_offset() + (top * x.stride(rows) + left * x.stride(columns) if length else 0)
    others = [dim for dim in range(x.dim()) if dim not in (rows, columns)]
    strides = [*map(x.stride, others), x.stride(rows) + x.stride(columns)]
    return x.as_strided([*(x.shape[dim] for dim in others), length], strides, start)


def _expand(x: Tensor, wanted: Sequence[int], implicit: bool = False) -> Tensor:
    new, sizes, strides = len(wanted) - x.dim(), list[int](), list[int]()
    for axis in reversed(range(len(wanted))):
        own = (x.shape[axis - new], x.stride(axis - new)) if axis >= new else (1, prod(sizes[:1] + strides[:1]))
        size = own[0] if wanted[axis] == -1 else wanted[axis]
        if own[0] not in (size, 1):
            raise RuntimeError("only an axis of size 1 expands")
        sizes.insert(0, size)
        strides.insert(0, own[1] if size == own[0] and x.dim() else 0)
    return x.as_strided(sizes, strides)


def _view(x: Tensor, wanted: Sequence[int]) -> Tensor:
    """Each stretch of axes that lie against each other is dealt to new axes, from the innermost."""
    sizes = [x.numel() // -prod(wanted) if size == -1 else size for size in wanted]
    strides, held, dealt, unit = list[int](), 1, 1, x.stride(-1)
    for axis in reversed(range(x.dim())):
        held *= x.shape[axis]
        if axis and (x.shape[axis - 1] == 1 or x.stride(axis - 1) == held * unit):
            continue
        while len(strides) < len(sizes) and (dealt < held or sizes[-1 - len(strides)] == 1):
            strides.insert(0, dealt * unit)
            dealt *= sizes[-len(strides)]
        if dealt != held:
            raise RuntimeError("no strides give this view")
        held, dealt, unit = 1, 1, x.stride(axis - 1)
    return x.as_strided(sizes, strides)


def _summed(x: Tensor, dims: Sequence[int] | None = None, keeps_dims: bool = False) -> list[int]:
    summed = {dim % x.dim() for dim in dims or range(x.dim())}
    return [1 if dim in summed else size for dim, size in enumerate(x.shape) if keeps_dims or dim not in summed]


SYMBOLIC_VIEWS: dict[Any, Callable[..., Any]] = {
    aten.permute.default: lambda x, dims: x.as_strided([x.shape[d] for d in dims], [x.stride(d) for d in dims]),
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.unfold.default: _unfold,
    aten.diagonal.default: _diagonal,
    aten.expand.default: _expand,
    aten.view.default: _view,
}
NEAREST = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
# The sizes of the gradients that PyTorch computes, and whose meta kernels take no symbols.
GRADIENT_SIZES: dict[Any, Callable[..., Sequence[int]]] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _summed),
    aten.unfold_backward.default: lambda _, sizes, *__: sizes,
    aten.glu_backward.default: lambda _, x, *__: x.shape,
    aten.col2im.default: lambda x, sizes, kernel, *_: (*x.shape[:-2], x.shape[-2] // prod(kernel), *sizes),
    **dict.fromkeys(
        (getattr(aten, f"{name}{rank}d_backward").default for name in NEAREST.values() for rank in (1, 3)),
        lambda _, __, sizes, *___: sizes,
    ),
}


def _has_symbols(*arguments: Any) -> bool:
    numbers = mapped(Tensor, lambda x: (*x.shape, *x.stride(), x.storage_offset()), arguments)
    return next(leaves(SymInt, numbers), None) is not None


def viewed(op: Any, layout: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_symbolic = op in SYMBOLIC_VIEWS and _has_symbols(layout, args)
    with without_modes():
        return (SYMBOLIC_VIEWS[op] if is_symbolic else op)(layout, *args, **kwargs)


def on_meta(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op in GRADIENT_SIZES and _has_symbols(args):
        sizes = GRADIENT_SIZES[op](*args)
        return meta(sizes, dense_strides(sizes), kwargs.get("dtype") or args[0].dtype)
    return op(*args, **kwargs)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Any:
    """As `F.interpolate`, whose way to the nearest kernels takes no symbols. It has accepted these arguments."""
    own = input.shape[2:]
    sizes, scales = (one if isinstance(one, Sequence) else [one] * len(own) for one in (size, scale_factor))
    is_whole = size is not None or all(type(scale) in (int, float) and scale % 1 == 0 for scale in scales)
    if not (mode in NEAREST and is_whole and _has_symbols(input, *sizes)):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    sizes = [n * int(scale) for n, scale in zip(own, scales, strict=True)] if size is None else sizes
    op = getattr(aten, f"{NEAREST[mode]}{len(own)}d").default
    return op(input, sizes, *(() if recompute_scale_factor else scales))
