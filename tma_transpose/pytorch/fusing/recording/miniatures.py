"""Asks eager PyTorch for a result's dtype and layout, on CPU tensors whose axes have about two elements.

Those depend only on how strides and sizes compare, so the answers and errors are eager's own in every version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.dispatcher_private import without_modes

REMEMBERED_ANSWERS = 4096
ROOMY_SIZE = 4
# A CPU has few kernels for these, so another of their kind answers for them.
DEPUTIES = {
    torch.bool: torch.uint8,
    torch.complex32: torch.complex64,
    **{getattr(torch, f"uint{bits}"): getattr(torch, f"int{bits}") for bits in (16, 32, 64)},
    **{dtype: torch.float32 for name, dtype in vars(torch).items() if name.startswith("float8_")},
}


@dataclass(frozen=True)
class Miniature:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor, small_sizes: Sequence[tuple[int, int]]) -> "Miniature":
        """Each stride compares with the last, and with the span of the axis inside it, as it does in x."""
        sizes = [next((small for own, small in small_sizes if own == n), 2 if n > 1 else n) for n in x.shape]
        strides, last, small, span, small_span = [0] * len(sizes), 0, 0, 1, 1
        for stride, size, axis in _inside_out(x):
            if stride != last:
                small = min(small + 1, small_span - 1) if stride < span else max(small, small_span) + (stride > span)
            last, strides[axis] = stride, small
            if size > 1:
                span, small_span = stride * size, small * sizes[axis]
        return cls(tuple(map(int, sizes)), tuple(strides), x.dtype)

    def tensor(self, deputies: dict[torch.dtype, torch.dtype]) -> Tensor:
        small = torch.empty_strided(self.sizes, self.strides, dtype=deputies.get(self.dtype, self.dtype), device="cpu")
        filled_as = small.dtype if small.itemsize > 1 else torch.uint8  # a CPU cannot fill packed floats
        small.new_empty(0, dtype=filled_as).set_(small.untyped_storage()).fill_(1)  # it fits any dtype, and divides
        return small


def layout_of(op: Callable[..., Tensor], shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """Of the result of `op`, which has that shape."""
    tensors = list(leaves(Tensor, (args, kwargs)))
    small_sizes = _larger_small_sizes(tensors)

    def hashable(item: Any) -> Any:
        if isinstance(item, Tensor):
            return Miniature.of(item, small_sizes)
        return tuple(map(hashable, item)) if isinstance(item, list | tuple) else item

    keywords = {name: hashable(value) for name, value in kwargs.items()}
    small = _answer(op, torch.get_default_dtype(), *map(hashable, args), **keywords)
    insides = [[inner for inner, step in enumerate(small.strides) if step < stride] for stride in small.strides]

    def strides_for(sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(prod(max(sizes[inner], 1) for inner in own) for own in insides)

    if strides_for(small.sizes) != small.strides:  # eager has copied an operand's, with any stride for a size of 1
        for x in tensors:
            if replace(hashable(x), dtype=small.dtype) == small and tuple(x.shape) == tuple(shape):
                return meta(shape, x.stride(), small.dtype)
    return meta(shape, strides_for(shape), small.dtype)


def _inside_out(x: Tensor) -> list[tuple[int, int, int]]:
    """The stride, size and number of each axis that is not broadcast."""
    return sorted(axis for axis in zip(x.stride(), x.shape, range(x.dim()), strict=True) if axis[0])


def _larger_small_sizes(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """For axes that overlap another, as after `unfold` or `x[..., ::2]` of an odd width.

    They need room for the other's stride. And of two with equal strides, eager takes the shorter for the inner.
    """
    crowded = []
    for x in tensors:
        span = inner = 0
        for stride, size, _ in _inside_out(x):
            crowded += [inner, size] if stride < span else []
            if size > 1:
                span, inner = stride * size, size
    distinct = [size for size, _ in groupby(sorted(crowded))]
    return [(size, min(size, small)) for small, size in enumerate(distinct, ROOMY_SIZE)]


@lru_cache(REMEMBERED_ANSWERS, typed=True)
def _answer(op: Callable[..., Tensor], default_dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Miniature:
    """The result's dtype may depend on the default one."""

    def real(deputies: dict[torch.dtype, torch.dtype]) -> tuple[Any, Any]:
        found: tuple[Any, Any] = mapped(Miniature, lambda x: x.tensor(deputies), (args, kwargs))
        return found

    own: dict[torch.dtype, torch.dtype] = {}
    with without_modes():
        given, keywords = real({})
        try:
            small = op(*given, **keywords)
        except NotImplementedError:
            tensors = [x for x in leaves(Tensor, (given, keywords)) if x.dtype != torch.bool]
            dtypes = [x.dtype for x in tensors if x.dim()] or [x.dtype for x in tensors]
            if (common := reduce(torch.promote_types, dtypes or [torch.bool])) not in DEPUTIES:
                raise
            given, keywords = real({common: DEPUTIES[common]})
            small = op(*given, **keywords)
            own = {DEPUTIES[common].to_real(): common.to_real(), DEPUTIES[common]: common}
    return Miniature(tuple(small.shape), small.stride(), own.get(small.dtype, small.dtype))
