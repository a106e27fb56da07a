"""Asks eager PyTorch for a result's dtype and layout, on CPU tensors whose axes have two elements, or a few more.

Those depend only on how strides and sizes compare, so the answers and errors are eager's own in every version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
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
    def of(cls, x: Tensor, roomy_sizes: dict[int, int]) -> "Miniature":
        """Each stride compares with the last, and with the span of the axis inside it, as it does in x."""
        sizes = [roomy_sizes.get(axis, 2) if size > 1 else int(size) for axis, size in enumerate(x.shape, -x.dim())]
        strides, last, span, own_stride, own_span = [0] * len(sizes), 0, 1, 0, 1
        for stride, size, axis in _inside_out(x):
            if stride > last:
                if stride < span:  # an overlap
                    own_stride = min(own_stride + 1, own_span - 1)
                else:  # a gap, or none
                    own_stride = max(own_stride, own_span) + (stride > span)
            last, strides[axis] = stride, own_stride
            if size > 1:
                span, own_span = stride * size, own_stride * sizes[axis]
        return cls(tuple(sizes), tuple(strides), x.dtype)

    def tensor(self, deputies: dict[torch.dtype, torch.dtype]) -> Tensor:
        small = torch.empty_strided(self.sizes, self.strides, dtype=deputies.get(self.dtype, self.dtype), device="cpu")
        filled_as = small.dtype if small.itemsize > 1 else torch.uint8  # a CPU cannot fill packed floats
        small.new_empty(0, dtype=filled_as).set_(small.untyped_storage()).fill_(1)  # it fits any dtype, and divides
        return small


def layout_of(op: Callable[..., Tensor], shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """Of the result of `op`, which has that shape."""
    tensors = list(leaves(Tensor, (args, kwargs)))
    roomy_sizes = _roomy_sizes(tensors)

    def hashable(item: Any) -> Any:
        if isinstance(item, Tensor):
            return Miniature.of(item, roomy_sizes)
        return tuple(map(hashable, item)) if isinstance(item, list | tuple) else item

    keywords = {name: hashable(value) for name, value in kwargs.items()}
    answer = _answer(op, torch.get_default_dtype(), *map(hashable, args), **keywords)
    insides = [[inner for inner, step in enumerate(answer.strides) if step < stride] for stride in answer.strides]

    def strides_for(sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(prod(max(sizes[inner], 1) for inner in own) for own in insides)

    if strides_for(answer.sizes) != answer.strides:  # eager copies strides that its operands share, odd ones too
        alike = [(tuple(x.shape), x.stride()) for x in tensors if replace(hashable(x), dtype=answer.dtype) == answer]
        if alike and all(one == (tuple(shape), alike[0][1]) for one in alike):
            return meta(*alike[0], answer.dtype)
    return meta(shape, strides_for(shape), answer.dtype)


def _inside_out(x: Tensor) -> list[tuple[int, int, int]]:
    """The stride and size of each axis that is not broadcast, and its place from the end."""
    return sorted(axis for axis in zip(x.stride(), x.shape, range(-x.dim(), 0), strict=True) if axis[0])


def _roomy_sizes(tensors: Sequence[Tensor]) -> dict[int, int]:
    """For each axis whose span holds another's stride, as after `unfold`, or `x[..., ::2]` of an odd width.

    Of two axes with equal strides eager takes the shorter for the inner, so those keep the order of their sizes.
    """
    roomy, tied = dict[int, int](), dict[int, int]()
    for x in tensors:
        inner_stride = inner_size = inner_axis = 0
        for stride, size, axis in _inside_out(x):
            if stride < inner_stride * inner_size:
                roomy[inner_axis] = ROOMY_SIZE
                if stride == inner_stride:
                    tied |= {inner_axis: inner_size, axis: size}
            if size > 1:
                inner_stride, inner_size, inner_axis = stride, size, axis
    return roomy | {axis: ROOMY_SIZE + sum(other < size for other in tied.values()) for axis, size in tied.items()}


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
