"""Asks eager PyTorch for a result's dtype and layout, on CPU tensors whose axes have at most two elements.

Those depend only on the order of the strides, so the answers are eager's own in every version, and so are the errors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.recording.symbolic import meta
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.dispatcher_private import without_modes

REMEMBERED_ANSWERS = 4096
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
    def of(cls, x: Tensor) -> "Miniature":
        """It is dense, has gaps, or steps over less than the axis inside, where x does."""
        sizes = x.shape
        strides, inside, small_inside = [0] * len(sizes), 1, 1
        axes = zip(x.stride(), sizes, range(len(sizes)), strict=True)
        # Of two long axes that are alike, as in a window of `unfold`, eager takes the later for the inner.
        for stride, size, axis in sorted(axes, key=lambda a: (*a[:2], -a[2] if a[1] > 1 else a[2])):
            is_short = 0 < stride < inside  # as after `x[..., ::2]` of an odd width, which is never channels last
            if is_short and size > 1:  # it needs a stride between the last and its double
                strides, small_inside = [2 * one for one in strides], 2 * small_inside
            strides[axis] = small_inside + (-1 if is_short and small_inside > 2 else stride != inside) if stride else 0
            if size > 1 and stride:
                inside, small_inside = stride * size, strides[axis] * 2
        return cls(tuple([2 if size > 1 else int(size) for size in sizes]), tuple(strides), x.dtype)

    def tensor(self, deputies: dict[torch.dtype, torch.dtype]) -> Tensor:
        small = torch.empty_strided(self.sizes, self.strides, dtype=deputies.get(self.dtype, self.dtype), device="cpu")
        filled_as = small.dtype if small.itemsize > 1 else torch.uint8  # a CPU cannot fill packed floats
        small.new_empty(0, dtype=filled_as).set_(small.untyped_storage()).fill_(1)  # it fits any dtype, and divides
        return small


def layout_of(op: Callable[..., Tensor], shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """Of the result of `op`, which has that shape."""
    keywords = {name: _hashable(value) for name, value in kwargs.items()}
    insides, dtype = _answer(op, torch.get_default_dtype(), *map(_hashable, args), **keywords)
    strides = [1] * len(shape)
    for axis, inner in insides:
        strides[axis] *= max(shape[inner], 1)
    return meta(shape, strides, dtype)


def _hashable(item: Any) -> Any:
    if isinstance(item, Tensor):
        return Miniature.of(item)
    return tuple(map(_hashable, item)) if isinstance(item, list | tuple) else item


@lru_cache(REMEMBERED_ANSWERS, typed=True)
def _answer(
    op: Callable[..., Tensor], default_dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> tuple[list[tuple[int, int]], torch.dtype]:
    """Each axis with each that lies inside it, and the dtype, which may depend on the default one."""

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
    axes = list(enumerate(small.stride()))
    insides = [(axis, inner) for axis, stride in axes for inner, step in axes if step < stride]
    return insides, own.get(small.dtype, small.dtype)
