"""Evaluates nvFuser's host arithmetic, which the bindings return as nested lists."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tma_transpose.errors import InputMismatch, Unsupported
from tma_transpose.ir.integers import ceil_div

Formula = Any  # a number, ["variable", name], or [operation, operands...]


def _divide(a: int, b: int) -> int:
    """As C does: towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "mod": lambda a, b: a - b * _divide(a, b),
    "ceilDiv": ceil_div,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "fmax": max,
    "min": min,
    "fmin": min,
    "cast": int,
    "Set": lambda value: value,
    "equal": operator.eq,
    "notEqual": operator.ne,
    "lessThan": operator.lt,
    "lessThanOrEqual": operator.le,
    "greaterThan": operator.gt,
    "greaterThanOrEqual": operator.ge,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "where": lambda condition, a, b: a if condition else b,
    "ArrayConstruct": lambda *items: items,
    "GetItem": operator.getitem,
    "GetAttr": operator.getitem,
    "GetMetaData": lambda tensor: tensor,
}


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if not isinstance(formula, list):
        return formula
    name, *operands = formula
    if name == "variable":
        if operands[0] not in values:
            raise Unsupported("a size depends on a value that is not among the inputs")
        return values[operands[0]]
    if name not in OPERATIONS:
        raise Unsupported(f"a size is computed with `{name}`")
    try:
        return OPERATIONS[name](*(evaluate(operand, values) for operand in operands))
    except ZeroDivisionError as error:
        raise InputMismatch("a size is divided by zero") from error


def variables(formula: Formula) -> Iterator[str]:
    if isinstance(formula, list):
        if formula[0] == "variable":
            yield formula[1]
        for operand in formula[1:]:
            yield from variables(operand)
