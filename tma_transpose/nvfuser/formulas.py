"""Evaluates nvFuser's host arithmetic, which the bindings return as nested lists."""

import operator
from collections.abc import Callable, Iterable, Mapping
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
    "div": lambda a, b, kind: a / b if kind == "float" else _divide(a, b),
    "mod": lambda a, b: a - b * _divide(a, b),
    "ceilDiv": ceil_div,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "fmax": max,
    "min": min,
    "fmin": min,
    "cast": lambda value, kind: {"bool": bool, "int": int, "float": float}[kind](value),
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
    known: dict[int, Any] = {}  # a slice of a slice names the same part many times

    def value_of(part: Formula) -> Any:
        if not isinstance(part, list):
            return part
        if id(part) not in known:
            name, *operands = part
            known[id(part)] = (
                _read(operands[0], values) if name == "variable" else _apply(name, map(value_of, operands))
            )
        return known[id(part)]

    return value_of(formula)


def variables(formulas: Iterable[Formula]) -> set[str]:
    parts: dict[int, list[Any]] = {}
    pending = list(formulas)
    while pending:
        if isinstance(part := pending.pop(), list) and id(part) not in parts:
            parts[id(part)] = part
            pending += part[1:]
    return {part[1] for part in parts.values() if part[0] == "variable"}


def _read(name: str, values: Mapping[str, Any]) -> Any:
    if name not in values:
        raise Unsupported("a size depends on a value that is not among the inputs")
    return values[name]


def _apply(name: str, operands: Iterable[Any]) -> Any:
    if name not in OPERATIONS:
        raise Unsupported(f"a size is computed with `{name}`")
    try:
        return OPERATIONS[name](*operands)
    except ZeroDivisionError as error:
        raise InputMismatch("a size is divided by zero") from error
