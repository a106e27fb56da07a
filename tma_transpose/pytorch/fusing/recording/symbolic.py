"""Carries the symbols of ir/symbols.py through PyTorch, so that one recording serves many shapes.

PyTorch's own symbols go through SymPy, and would take a hundred times as long.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from tma_transpose.ir.symbols import Symbol
from tma_transpose.pytorch.fusing.recording.trees import mapped
from tma_transpose.runtime.dispatcher_private import without_modes

META = torch.device("meta")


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
