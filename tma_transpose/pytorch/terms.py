"""Lets one formula serve both PyTorch's tensors and a kernel's expressions."""

from dataclasses import dataclass

import torch

from tma_transpose.ir.expressions import Expressions, Value
from tma_transpose.runtime.signature import dtype_name


@dataclass(frozen=True)
class Term:
    """A value with a few of a tensor's methods. The other operands broadcast to it, and have its dtype."""

    expressions: Expressions
    value: Value

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.expressions.dtype(self.value))
        return dtype

    def to(self, dtype: torch.dtype) -> "Term":
        return Term(self.expressions, self.expressions.cast(self.value, dtype_name(dtype)))

    def clamp(self, least: float, most: float) -> "Term":
        return self._apply("clamp", least, most)

    def __mul__(self, other: "Term | float") -> "Term":
        return self._apply("mul", other)

    def _apply(self, op: str, *others: "Term | float") -> "Term":
        dtype = dtype_name(self.dtype)
        rest = [one.value if isinstance(one, Term) else self.expressions.constant(one, dtype) for one in others]
        return Term(self.expressions, self.expressions.apply(op, [self.value, *rest], dtype, self.value.shape))
