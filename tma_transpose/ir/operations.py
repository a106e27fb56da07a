"""The table of operations, with the semantics of eager PyTorch on a GPU. Both front ends translate into it.

The CUDA text calls CUDA's math library, and the functions of kernels/arithmetic.cuh and kernels/complex.cuh.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tma_transpose.errors import Unsupported
from tma_transpose.ir.dtypes import DTYPES, REAL_PARTS, Kind, widened

ResultRule = Literal["same", "bool", "real", "complex"]  # of the operands' dtype


@dataclass(frozen=True)
class Operation:
    arity: int
    result: ResultRule
    cost: int  # instructions for one float32, roughly
    cuda: Mapping[str, str]  # for each kind of dtype that it takes. {0}, {1}, ... are the operands.


def _op(arity: int, cost: int, kinds: str, text: str, result: ResultRule = "same", **others: str) -> Operation:
    """`text` serves `kinds`, and `others` has the kinds that are spelt differently."""
    return Operation(arity, result, cost, dict.fromkeys(kinds.split(), text) | others)


FLOATS, INEXACT, INTEGERS = "float", "float complex", "bool int"
SIGNED, ORDERED = "int float", "bool int float"
NUMBERS, ALL = "int float complex", "bool int float complex"

OPERATIONS = {
    "neg": _op(1, 1, NUMBERS, "negated({0})"),
    "abs": _op(1, 1, NUMBERS, "magnitude({0})", "real", bool="{0}"),
    "sign": _op(1, 3, SIGNED, "({0} > 0) - ({0} < 0)", bool="{0}", complex="direction({0})"),
    "relu": _op(1, 1, SIGNED, "larger({0}, decltype({0})())"),
    "add": _op(2, 1, NUMBERS, "plus({0}, {1})", bool="{0} || {1}"),
    "sub": _op(2, 1, NUMBERS, "minus({0}, {1})"),
    "mul": _op(2, 1, NUMBERS, "times({0}, {1})", bool="{0} && {1}"),
    "fma": _op(3, 1, "int complex", "plus(times({0}, {1}), {2})", float="fma({0}, {1}, {2})", bool="{0} && {1} || {2}"),
    "lerp": _op(3, 5, INEXACT, "between({0}, {1}, {2})"),
    "reciprocal": _op(1, 8, INEXACT, "inverse({0})"),
    "div": _op(2, 10, NUMBERS, "quotient({0}, {1})"),  # of integers, towards zero
    "floor_div": _op(2, 60, SIGNED, "floorQuotient({0}, {1})"),
    "nearly_floor_div": _op(2, 48, FLOATS, "nearlyWhole<true>({0}, {1})"),  # through the divisor's reciprocal
    "fmod": _op(2, 40, SIGNED, "modulo({0}, {1})"),
    "remainder": _op(2, 45, SIGNED, "floorModulo({0}, {1})"),
    "pow": _op(2, 70, NUMBERS, "power({0}, {1})", bool="{0} || !{1}"),
    "gcd": _op(2, 200, "int", "commonDivisor({0}, {1})"),
    # Choices. max and min give NaN if either side is, and fmax and fmin only if both are.
    "max": _op(2, 1, ORDERED, "larger({0}, {1})"),
    "min": _op(2, 1, ORDERED, "smaller({0}, {1})"),
    "fmax": _op(2, 1, INTEGERS, "larger({0}, {1})", float="fmax({0}, {1})"),
    "fmin": _op(2, 1, INTEGERS, "smaller({0}, {1})", float="fmin({0}, {1})"),
    "clamp": _op(3, 2, ORDERED, "smaller(larger({0}, {1}), {2})"),
    "threshold": _op(3, 2, SIGNED, "{0} <= {1} ? {2} : {0}"),
    "where": _op(3, 1, ALL, "{0} ? {1} : {2}"),
    "nan_to_num": _op(4, 6, INEXACT, "madeFinite({0}, {1}, {2}, {3})"),
    # Rounding
    "floor": _op(1, 4, FLOATS, "floor({0})", int="{0}"),
    "ceil": _op(1, 4, FLOATS, "ceil({0})", int="{0}"),
    "trunc": _op(1, 4, FLOATS, "trunc({0})", int="{0}"),
    "round": _op(1, 4, FLOATS, "nearbyint({0})", int="{0}"),
    "frac": _op(1, 5, FLOATS, "{0} - trunc({0})"),
    "nextafter": _op(2, 15, FLOATS, "nextafter({0}, {1})"),
    # Functions
    **{name: _op(1, 10, INEXACT, name + "({0})") for name in ("sqrt", "rsqrt", "exp", "exp2")},
    **{name: _op(1, 25, INEXACT, name + "({0})") for name in ("expm1", "log", "log2", "log10", "log1p")},
    **{name: _op(1, 25, INEXACT, name + "({0})") for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan")},
    **{name: _op(1, 50, INEXACT, name + "({0})") for name in ("asinh", "acosh", "atanh")},
    **{name: _op(1, 100, INEXACT, name + "({0})") for name in ("sin", "cos", "tan")},
    "erf": _op(1, 25, FLOATS, "erf({0})"),
    **{name: _op(1, 50, FLOATS, name + "({0})") for name in ("erfc", "erfinv", "erfcinv")},
    "lgamma": _op(1, 200, FLOATS, "lgamma({0})"),
    "atan2": _op(2, 50, FLOATS, "atan2({0}, {1})"),
    "sigmoid": _op(1, 14, INEXACT, "logistic({0})"),
    "silu": _op(1, 20, INEXACT, "quotient({0}, onePlus(exp(negated({0}))))"),
    "bfloat_silu": _op(1, 6, FLOATS, "bfloatSilu({0})"),
    "half_gelu": _op(1, 17, FLOATS, "halfGelu({0})"),
    # Of float32, as Triton computes them: good to a few units in the last place, and with no branch.
    "rough_exp": _op(1, 2, FLOATS, "roughExp2(times({0}, 1.4426950408889634f))"),
    "rough_div": _op(2, 5, FLOATS, "roughQuotient({0}, {1})"),
    "rough_reciprocal": _op(1, 5, FLOATS, "roughQuotient(1.f, {0})"),
    # Tests
    "eq": _op(2, 1, ALL, "{0} == {1}", "bool"),
    "ne": _op(2, 1, ALL, "!({0} == {1})", "bool"),
    "lt": _op(2, 1, ORDERED, "{0} < {1}", "bool"),
    "le": _op(2, 1, ORDERED, "{0} <= {1}", "bool"),
    "gt": _op(2, 1, ORDERED, "{0} > {1}", "bool"),
    "ge": _op(2, 1, ORDERED, "{0} >= {1}", "bool"),
    "signbit": _op(1, 1, INTEGERS, "{0} < 0", "bool", float="signbit({0})"),
    "isnan": _op(1, 1, ALL, "!({0} == {0})", "bool"),
    "isinf": _op(1, 1, INTEGERS, "false", "bool", float="isinf({0})", complex="isinf({0})"),
    "isposinf": _op(1, 1, INTEGERS, "false", "bool", float="isinf({0}) && {0} > 0"),
    "isneginf": _op(1, 1, INTEGERS, "false", "bool", float="isinf({0}) && {0} < 0"),
    "isfinite": _op(1, 1, INTEGERS, "true", "bool", float="isfinite({0})", complex="isfinite({0})"),
    "isreal": _op(1, 1, ORDERED, "true", "bool", complex="{0}.im == 0"),
    # Bits
    "logical_not": _op(1, 1, "bool", "!{0}"),
    "logical_and": _op(2, 1, "bool", "{0} && {1}"),
    "logical_or": _op(2, 1, "bool", "{0} || {1}"),
    "bitwise_not": _op(1, 1, "int", "~{0}", bool="!{0}"),
    "bitwise_and": _op(2, 1, INTEGERS, "{0} & {1}"),
    "bitwise_or": _op(2, 1, INTEGERS, "{0} | {1}"),
    "bitwise_xor": _op(2, 1, INTEGERS, "{0} ^ {1}"),
    "lshift": _op(2, 2, "int", "shiftedLeft({0}, {1})"),
    "rshift": _op(2, 2, "int", "shiftedRight({0}, {1})"),
    # Parts of a complex number
    "real": _op(1, 0, ORDERED, "{0}", "real", complex="{0}.re"),
    "imag": _op(1, 0, "complex", "{0}.im", "real"),
    "conj": _op(1, 1, "complex", "complexOf({0}.re, negated({0}.im))"),
    "complex": _op(2, 0, FLOATS, "complexOf({0}, {1})", "complex"),
}


def operand_dtypes(op: str, result: str, sources: Sequence[str]) -> list[str]:
    """What each operand is converted to. Raises Unsupported if the operation is not defined there."""
    working = result
    if OPERATIONS[op].result != "same":
        # Operands differ only where nvFuser has left a scalar wider than its tensor, which then decides.
        working = max(sources, key=lambda name: (get_args(Kind).index(DTYPES[name].kind), -DTYPES[name].itemsize))
    if DTYPES[working].kind not in OPERATIONS[op].cuda:
        raise Unsupported(f"`{op}` is not defined for {working}")
    return ["bool", working, working] if op == "where" else [widened(working)] * OPERATIONS[op].arity


def result_dtype(op: str, operand: str) -> str:
    rule = OPERATIONS[op].result
    if rule == "complex":
        return next(whole for whole, part in REAL_PARTS.items() if part == operand)
    return {"same": operand, "bool": "bool", "real": REAL_PARTS.get(operand, operand)}[rule]
