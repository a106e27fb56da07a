"""Carries the symbols of ir/symbols.py through PyTorch, so that one recording serves many shapes.

PyTorch's own symbols go through SymPy, and would take a hundred times as long.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import SymInt, Tensor

from tma_transpose.ir.symbols import Symbol
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.runtime.dispatcher_private import without_modes

META = torch.device("meta")
aten = torch.ops.aten


def _applying(function: Any) -> Callable[..., "SymbolNode"]:
    return lambda *nodes: SymbolNode(function(*(node.number for node in nodes)))


class SymbolNode:
    """What a torch.SymInt holds. A comparison becomes a guard at once, and so a bool is always a constant."""

    def __init__(self, number: Any) -> None:
        self.number = number

    add, sub, mul, mod = map(_applying, (operator.add, operator.sub, operator.mul, operator.mod))
    eq, ne, lt, le, gt, ge = (_applying(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
    sym_and, sym_or, sym_not = map(_applying, (operator.and_, operator.or_, operator.not_))
    and_, or_ = sym_and, sym_or
    neg, abs, sym_min, sym_max = map(_applying, (operator.neg, abs, min, max))
    floordiv = int_floordiv = _applying(operator.floordiv)
    sym_ite, clone = _applying(lambda test, yes, no: yes if test else no), _applying(lambda number: number)

    def wrap_int(self, number: Any) -> "SymbolNode":
        return SymbolNode(number)

    def guard_int(self, *_: Any) -> int:
        return operator.index(self.number)

    def guard_bool(self, *_: Any) -> bool:
        return bool(self.number)

    wrap_bool, int_ = wrap_int, guard_int
    bool_ = expect_true = statically_known_true = guard_or_false = guard_or_true = guard_size_oblivious = guard_bool

    def is_bool(self) -> bool:
        return type(self.number) is bool

    def is_int(self) -> bool:
        return not self.is_bool()

    def is_constant(self) -> bool:
        return type(self.number) is not Symbol

    def maybe_as_int(self) -> int | None:
        return self.number if type(self.number) is int else None

    def has_hint(self) -> bool:
        return True

    def is_float(self) -> bool:
        return False

    is_nested_int = is_float

    @property
    def hint(self) -> Any:
        return getattr(self.number, "value", self.number)

    def __repr__(self) -> str:
        return repr(self.number)

    str = __repr__


def in_torch(number: Any) -> Any:
    return SymInt(SymbolNode(number)) if type(number) is Symbol else number


def in_symbols(tree: Any) -> Any:
    return mapped(SymInt, lambda size: size.node.number, tree)


def hint(tree: Any) -> Any:
    """With each symbol's present value, and no guard on that."""
    return mapped((SymInt, torch.SymFloat, torch.SymBool), lambda number: number.node.hint, tree)


def meta(sizes: Any, strides: Any, dtype: torch.dtype, start: int = 0) -> Tensor:
    with without_modes():
        if type(start) is int and not start:
            return torch.empty_strided(sizes, strides, dtype=dtype, device=META)
        return torch.empty(2**63 // 64, dtype=dtype, device=META).as_strided(sizes, strides, start)


def _along(x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    sizes, strides = list(x.shape), list(x.stride())
    offset = x.storage_offset() + start * strides[dim]
    sizes[dim], strides[dim] = length, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    size = x.shape[dim]
    first, last = (min(max(n + size if n < 0 else n, 0), size) for n in (start or 0, size if end is None else end))
    return _along(x, dim, first, (max(last - first, 0) + step - 1) // step, step)


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    if not 0 <= (first := start + x.shape[dim] if start < 0 else start) <= first + length <= x.shape[dim]:
        raise RuntimeError("the range does not lie in the axis")
    return _along(x, dim, first, length)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    *starts, end = accumulate(sizes, initial=0)
    if end != x.shape[dim]:
        raise RuntimeError("the sizes do not add up to the axis")
    return [_along(x, dim, start, size) for start, size in zip(starts, sizes, strict=True)]


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    whole = operator.index((x.shape[dim] - 1) // size)
    return _split_with_sizes(x, [*[size] * whole, x.shape[dim] - whole * size], dim)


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


# The views whose code in PyTorch takes no symbols.
SYMBOLIC_VIEWS: dict[Any, Callable[..., Any]] = {
    aten.permute.default: lambda x, dims: x.as_strided([x.shape[d] for d in dims], [x.stride(d) for d in dims]),
    aten.slice.Tensor: _slice,
    aten.narrow.default: _narrow,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    aten.expand.default: _expand,
    aten.view.default: _view,
}


def viewed(op: Any, layout: Tensor, *args: Any, **kwargs: Any) -> Any:
    numbers = (*layout.shape, *layout.stride(), layout.storage_offset(), args)
    is_symbolic = op in SYMBOLIC_VIEWS and next(leaves(SymInt, numbers), None) is not None
    with without_modes():
        return (SYMBOLIC_VIEWS[op] if is_symbolic else op)(layout, *args, **kwargs)
