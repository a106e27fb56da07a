"""ATen's pointwise operations, spelt in nvFuser's."""

import math
from collections.abc import Callable
from typing import Any

from tma_transpose.errors import Unsupported

# Each formula takes `f(op, *operands)`, which applies one of nvFuser's ops, then ATen's own arguments.
Formula = Callable[..., Any]

SAME_NAME = (
    *("neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "tanh", "erf", "floor", "ceil", "trunc", "relu", "sigmoid", "silu"),
    *("mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")
LOGICAL = ("logical_and", "logical_or", "logical_not")


def _plain(op: str) -> Formula:
    return lambda f, *operands: f(op, *operands)


def _scaled(f: Formula, value: Any, factor: float) -> Any:
    return value if factor == 1 else f("mul", value, factor)


def _div(f: Formula, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        raise Unsupported(f"it divides with rounding_mode={rounding_mode!r}")
    return f("div", a, b)


def _pow(f: Formula, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float):
        if exponent in (2, 3):
            square = f("mul", base, base)
            return square if exponent == 2 else f("mul", square, base)
        if op := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
            return f(op, base)
    return f("pow", base, exponent)


def _clamp(f: Formula, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else f("maximum", x, min)
    return x if max is None else f("minimum", x, max)


def _gelu(f: Formula, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        inner = f("add", x, f("mul", _pow(f, x, 3), 0.044715))
        curve = f("tanh", f("mul", inner, math.sqrt(2 / math.pi)))
    else:
        curve = f("erf", f("mul", x, math.sqrt(0.5)))
    return f("mul", f("mul", x, 0.5), f("add", curve, 1.0))


def _hardsigmoid(f: Formula, x: Any) -> Any:
    return f("mul", _clamp(f, f("add", x, 3.0), 0.0, 6.0), 1 / 6)


def _softplus(f: Formula, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(f, x, beta)
    return f("where", f("gt", scaled, threshold), x, f("div", f("log1p", f("exp", scaled)), beta))


def _elu(f: Formula, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = _scaled(f, f("expm1", _scaled(f, x, input_scale)), alpha * scale)
    return f("where", f("gt", x, 0.0), _scaled(f, x, scale), below)


FORMULAS: dict[str, Formula] = {
    **{op: _plain(op) for op in (*SAME_NAME, *COMPARISONS, *LOGICAL)},
    "add": lambda f, a, b, alpha=1: f("add", a, _scaled(f, b, alpha)),
    "sub": lambda f, a, b, alpha=1: f("sub", a, _scaled(f, b, alpha)),
    "rsub": lambda f, a, b, alpha=1: f("sub", b, _scaled(f, a, alpha)),
    "div": _div,
    "pow": _pow,
    "addcmul": lambda f, a, b, c, value=1: f("add", a, _scaled(f, f("mul", b, c), value)),
    "lerp": _plain("lerp"),
    "round": lambda f, x, decimals=0: f("round", x),
    "where": _plain("where"),
    "masked_fill": lambda f, x, mask, value: f("where", mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda f, x, max: _clamp(f, x, None, max),
    "hardtanh": lambda f, x, low=-1, high=1: _clamp(f, x, low, high),
    "leaky_relu": lambda f, x, slope=0.01: f("where", f("gt", x, 0.0), x, f("mul", x, slope)),
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda f, x: f("mul", x, f("tanh", _softplus(f, x))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda f, x: f("mul", x, _hardsigmoid(f, x)),
}
CONDITIONS = {"where": 0, "masked_fill": 1}  # the argument that stays a bool
