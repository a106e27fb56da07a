"""ATen's pointwise operations, spelt in those of our table as eager's GPU kernels compute them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording.numbers import Late, reciprocal, then


class Arithmetic(Protocol):
    """Applies an operation of the table to traced values and Python numbers. "narrow" rounds to `dtype`."""

    dtype: torch.dtype  # of the operands
    only_adds: bool  # the kernel has no other arithmetic than `gelu` and sums, so a last bit stays one

    def __call__(self, op: str, *operands: Any) -> Any: ...


Spelling = Callable[..., Any]  # takes an Arithmetic, then ATen's own arguments

SAME_NAME = (
    *("neg", "abs", "sign", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2"),
    *("erf", "erfc", "erfinv", "lgamma", "floor", "ceil", "round", "trunc", "frac", "relu", "sigmoid"),
    *("mul", "fmod", "remainder", "gcd", "fmax", "fmin", "lerp", "where", "threshold"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "real", "imag", "complex"),
)
TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isposinf", "isneginf", "signbit")
LOGICAL = ("logical_and", "logical_or", "logical_not")
RENAMED = {
    **{"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"},
    **{"__lshift__": "lshift", "bitwise_left_shift": "lshift", "__rshift__": "rshift", "bitwise_right_shift": "rshift"},
    **{"logical_xor": "bitwise_xor", "_conj_physical": "conj", "sgn": "sign"},
}
# Eager rounds a Python number to the tensor's dtype for these. Elsewhere it stays a float32.
ROUND_NUMBERS = (*TESTS, "fmod", "remainder", "pow", "threshold", "nan_to_num", "masked_fill", "threshold_backward")
DIVISIONS = ("div", "floor_divide")
CONDITIONS = {"where": 0, "masked_fill": 1}  # the argument that stays a bool


def operand_dtype(name: str, args: Sequence[Any], result: torch.dtype) -> torch.dtype:
    """What eager converts the operands to."""
    return torch.result_type(args[0], args[-1]) if name in (*TESTS, "abs", "complex") else result


def _plain(op: str) -> Spelling:
    return lambda f, *operands: f(op, *operands)


def _is_number(operand: Any) -> bool:
    return isinstance(operand, int | float | complex | Late)


def _scaled(f: Arithmetic, value: Any, factor: complex) -> Any:
    return value if factor == 1 else f("mul", value, factor)


def _add(f: Arithmetic, a: Any, b: Any, alpha: complex = 1) -> Any:
    """Even a complex product with 1 can change the sign of a zero, and so the side of a branch cut."""
    if alpha in (1, -1) and not f.dtype.is_complex:
        return f("add" if alpha == 1 else "sub", a, b)
    return f("fma", b, alpha, a)


def _div(f: Arithmetic, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    """A GPU divides by a number through its reciprocal: a float64's, or a float32's where the quotient is rounded."""
    if not (f.dtype.is_floating_point or f.dtype.is_complex):
        return f("floor_div" if rounding_mode == "floor" else "div", a, b)
    a = f("narrow", a) if _is_number(a) else a
    if rounding_mode is None:
        return f("mul", a, then(b, reciprocal)) if _is_number(b) else f("div", a, b)
    if rounding_mode == "floor":
        return _floor_by_number(f, a, b) if _is_number(b) else f("floor_div", a, b)
    return f("trunc", f("mul", a, f("reciprocal", b)) if _is_number(b) else f("narrow", f("div", a, b)))


def _floor_by_number(f: Arithmetic, a: Any, b: Any) -> Any:
    """Eager holds the floor of a half in a half, and only then adds the 1 that an inexact quotient has lost."""
    whole = f("narrow", f("floor", nearly := f("nearly_floor_div", a, b)))
    return f("where", f("gt", f("sub", nearly, whole), 0.5), f("add", whole, 1), whole)


def _pow(f: Arithmetic, base: Any, exponent: Any) -> Any:
    if not _is_number(exponent):
        return f("pow", base, exponent)
    if not (f.dtype.is_floating_point or f.dtype.is_complex) and exponent < 0:
        raise Unsupported("it raises integers to a negative power")
    if exponent == 0:
        return f("where", f("isnan", base), 1, 1)  # a result has to depend on a tensor
    if exponent == 3:
        return f("mul", f("narrow", f("mul", base, base)), base)
    if exponent in (1, 2, -2):
        return {1: base, 2: (square := f("mul", base, base))}.get(exponent) or f("reciprocal", square)
    special = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent)
    return f(special, base) if special else f("pow", base, exponent)


def _clamp(f: Arithmetic, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else f("max", x, min)
    return x if max is None else f("min", x, max)


def _nan_to_num(f: Arithmetic, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not (f.dtype.is_floating_point or f.dtype.is_complex):
        return x
    given, limits = (nan, posinf, neginf), torch.finfo(f.dtype)
    return f("nan_to_num", x, *(b if a is None else a for a, b in zip(given, (0, limits.max, limits.min), strict=True)))


def _addcmul(f: Arithmetic, a: Any, b: Any, c: Any, value: complex = 1) -> Any:
    return f("fma", b, c, a) if value == 1 else f("fma", f("mul", b, c), value, a)


def _gelu(f: Arithmetic, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        curve = f("tanh", f("mul", f("fma", f("mul", f("mul", x, x), x), 0.044715, x), math.sqrt(2 / math.pi)))
    elif f.dtype.itemsize == 2 and f.only_adds:
        return f("half_gelu", x)
    else:
        curve = f("erf", f("mul", x, math.sqrt(0.5)))
    return f("mul", f("mul", x, 0.5), f("add", curve, 1))


def _ramp(f: Arithmetic, x: Any) -> Any:
    return _clamp(f, f("add", x, 3), 0, 6)


def _softplus(f: Arithmetic, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(f, x, beta)
    curve = f("log1p", f("exp", scaled))
    return f("where", f("gt", scaled, threshold), x, curve if beta == 1 else f("div", curve, beta))


def _elu(f: Arithmetic, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = _scaled(f, f("expm1", _scaled(f, x, input_scale)), alpha * scale)
    return f("where", f("gt", x, 0), _scaled(f, x, scale), below)


SPELLINGS: dict[str, Spelling] = {
    **{op: _plain(op) for op in (*SAME_NAME, *TESTS, *LOGICAL)},
    **{name: _plain(op) for name, op in RENAMED.items()},
    "add": _add,
    "sub": lambda f, a, b, alpha=1: _add(f, a, b, -alpha),
    "rsub": lambda f, a, b, alpha=1: _add(f, b, a, -alpha),
    "div": _div,
    "floor_divide": lambda f, a, b: _div(f, a, b, "floor"),
    "pow": _pow,
    "addcmul": _addcmul,
    "masked_fill": lambda f, x, mask, value: f("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "hardtanh": lambda f, x, low=-1, high=1: _clamp(f, x, low, high),
    "leaky_relu": lambda f, x, slope=0.01: f("where", f("gt", x, 0), x, f("mul", x, slope)),
    "silu": lambda f, x: f("bfloat_silu" if f.dtype == torch.bfloat16 else "silu", x),
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda f, x: f("mul", x, f("tanh", f("log1p", f("exp", x)))),
    "hardsigmoid": lambda f, x: f("mul", _ramp(f, x), 1 / 6),
    "hardswish": lambda f, x: f("mul", f("mul", x, _ramp(f, x)), 1 / 6),
}
