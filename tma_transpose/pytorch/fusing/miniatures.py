"""Asks eager PyTorch for a result's dtype and layout, on CPU tensors whose axes have at most two elements.

Those depend only on the order of the strides, so the answers are eager's own in every version, and so are the errors.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.stand_ins import meta
from tma_transpose.runtime.torch_private import tree_flatten, tree_map_only, without_modes

# A CPU has few kernels for these, so another of their kind answers for them.
DEPUTIES = {
    torch.bool: torch.uint8,
    torch.complex32: torch.complex64,
    **{getattr(torch, f"uint{bits}"): getattr(torch, f"int{bits}") for bits in (16, 32, 64)},
    **{dtype: torch.float32 for name, dtype in vars(torch).items() if name.startswith("float8_")},
}


def miniature(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Unwritten. It is dense, or has gaps, where x does."""
    strides, inside, small_inside = [0] * x.dim(), 1, 1
    for stride, size, axis in sorted(zip(x.stride(), x.shape, range(x.dim()), strict=True)):
        strides[axis] = small_inside + (stride != inside) if stride else 0
        if size > 1 and stride:
            inside, small_inside = stride * size, strides[axis] * 2
    return torch.empty_strided([min(size, 2) for size in x.shape], strides, dtype=dtype or x.dtype, device="cpu")


def layout_like(x: Tensor, memory_format: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    with without_modes():
        small = torch.empty_like(miniature(x), memory_format=memory_format or torch.preserve_format)
    return _enlarged(small, x.shape, dtype or x.dtype)


def layout_of(op: Callable[..., Tensor], shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """Of the result of `op`, which has that shape."""
    with without_modes():
        try:
            small = _on_ones(op, args, kwargs, {})
            return _enlarged(small, shape, small.dtype)
        except NotImplementedError:
            tensors = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, Tensor) and x.dtype != torch.bool]
            dtypes = [x.dtype for x in tensors if x.dim()] or [x.dtype for x in tensors]
            if (common := reduce(torch.promote_types, dtypes or [torch.bool])) not in DEPUTIES:
                raise
        small = _on_ones(op, args, kwargs, {common: DEPUTIES[common]})
    own = {DEPUTIES[common].to_real(): common.to_real(), DEPUTIES[common]: common}
    return _enlarged(small, shape, own.get(small.dtype, small.dtype))


def _on_ones(op: Callable[..., Tensor], args: Any, kwargs: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Tensor:
    def ones(x: Tensor) -> Tensor:
        small = miniature(x, dtypes.get(x.dtype))
        small.as_strided((small.untyped_storage().nbytes() // small.itemsize,), (1,)).fill_(1)
        return small

    args, kwargs = tree_map_only(Tensor, ones, (args, kwargs))
    return op(*args, **kwargs)


def _enlarged(small: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    axes = [(stride, max(size, 1)) for stride, size in zip(small.stride(), shape, strict=True)]
    return meta(shape, [prod(size for inner, size in axes if inner < stride) for stride, _ in axes], dtype)
