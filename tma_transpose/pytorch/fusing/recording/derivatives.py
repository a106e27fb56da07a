"""The operations with which autograd differentiates activations. Each takes the incoming gradient first."""

import math
from typing import Any

from tma_transpose.pytorch.fusing.recording.pointwise import Arithmetic, Spelling


def _rounded(f: Arithmetic, op: str, *operands: Any) -> Any:
    """Eager has these two derivatives in the tensor's own dtype, and so rounds each of their steps."""
    return f("narrow", f(op, *operands))


def _sigmoid(f: Arithmetic, gradient: Any, y: Any) -> Any:
    if f.dtype.is_complex:
        return f("mul", gradient, f("conj", f("mul", f("sub", 1, y), y)))
    return f("mul", _rounded(f, "mul", gradient, _rounded(f, "sub", 1, y)), y)


def _tanh(f: Arithmetic, gradient: Any, y: Any) -> Any:
    if f.dtype.is_complex:
        return f("mul", gradient, f("conj", f("sub", 1, f("mul", y, y))))
    if f.dtype.itemsize > 2:
        return f("mul", gradient, f("fma", f("neg", y), y, 1))
    return f("mul", gradient, _rounded(f, "sub", 1, _rounded(f, "mul", y, y)))


def _silu(f: Arithmetic, gradient: Any, x: Any) -> Any:
    curve = f("sigmoid", x)
    return f("mul", f("mul", gradient, curve), f("fma", x, f("sub", 1, curve), 1))


def _gelu(f: Arithmetic, gradient: Any, x: Any, approximate: str = "none") -> Any:
    root = math.sqrt(2 / math.pi)
    if approximate == "none":
        density = f("mul", f("exp", f("mul", f("mul", x, -0.5), x)), root / 2)
        share = f("mul", f("add", f("erf", f("mul", x, math.sqrt(0.5))), 1), 0.5)
        return f("mul", gradient, f("fma", x, density, share))
    square = f("mul", x, x)
    curve = f("tanh", f("mul", f("fma", f("mul", square, x), 0.044715, x), root))
    outer = f("mul", f("mul", x, 0.5), f("fma", f("neg", curve), curve, 1))
    inner = f("mul", f("fma", square, 3 * 0.044715, 1), root)
    return f("mul", gradient, f("fma", f("add", curve, 1), 0.5, f("mul", outer, inner)))


def _elu(f: Arithmetic, gradient: Any, alpha: float, scale: float, inner: float, is_result: bool, x: Any) -> Any:
    above_floor = f("add", x, alpha * scale) if is_result else f("mul", f("exp", f("mul", x, inner)), alpha * scale)
    return f("mul", gradient, f("where", f("le", x, 0), f("mul", above_floor, inner), scale))


def _softplus(f: Arithmetic, gradient: Any, x: Any, beta: float, threshold: float) -> Any:
    scaled = f("mul", x, beta)
    return f("where", f("gt", scaled, threshold), gradient, f("mul", gradient, f("sigmoid", scaled)))


def _mish(f: Arithmetic, gradient: Any, x: Any) -> Any:
    curve = f("tanh", f("log1p", f("exp", x)))
    return f("mul", gradient, f("fma", f("mul", x, f("sigmoid", x)), f("sub", 1, f("mul", curve, curve)), curve))


def _ramp(f: Arithmetic, x: Any, inside: Any, beyond: Any) -> Any:
    """A NaN lies beyond it."""
    return f("where", f("le", x, -3), 0, f("where", f("lt", x, 3), inside, beyond))


def _hardtanh(f: Arithmetic, gradient: Any, x: Any, low: float, high: float) -> Any:
    return f("where", f("le", x, low), 0, f("where", f("ge", x, high), 0, gradient))


DERIVATIVES: dict[str, Spelling] = {
    "threshold_backward": lambda f, g, x, threshold: f("where", f("le", x, threshold), 0, g),
    "leaky_relu_backward": lambda f, g, x, slope, is_result: f("where", f("gt", x, 0), g, f("mul", g, slope)),
    "sigmoid_backward": _sigmoid,
    "tanh_backward": _tanh,
    "silu_backward": _silu,
    "gelu_backward": _gelu,
    "elu_backward": _elu,
    "softplus_backward": _softplus,
    "mish_backward": _mish,
    "hardtanh_backward": _hardtanh,
    "hardsigmoid_backward": lambda f, g, x: _ramp(f, x, f("mul", g, 1 / 6), 0),
    "hardswish_backward": lambda f, g, x: _ramp(f, x, f("mul", g, f("add", f("div", x, 3), 0.5)), g),
}
