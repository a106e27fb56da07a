"""The operations with which autograd differentiates activations. Each takes the incoming gradient first."""

import math
from typing import Any

from tma_transpose.pytorch.fusing.pointwise import Arithmetic, Spelling


def _times(f: Arithmetic, gradient: Any, slope: Any) -> Any:
    return f("mul", gradient, f("conj", slope) if f.dtype.is_complex else slope)


def _silu(f: Arithmetic, gradient: Any, x: Any) -> Any:
    curve = f("sigmoid", x)
    return f("mul", f("mul", gradient, curve), f("fma", x, f("sub", 1, curve), 1))


def _gelu(f: Arithmetic, gradient: Any, x: Any, approximate: str = "none") -> Any:
    square, root = f("mul", x, x), math.sqrt(2 / math.pi)
    if approximate == "tanh":
        curve = f("tanh", f("mul", x, f("fma", square, 0.044715 * root, root)))
        slope = f("mul", f("sub", 1, f("mul", curve, curve)), f("fma", square, 3 * 0.044715 * root, root))
    else:
        curve, slope = f("erf", f("mul", x, math.sqrt(0.5))), f("mul", f("exp", f("mul", square, -0.5)), root)
    return f("mul", f("mul", gradient, 0.5), f("fma", x, slope, f("add", curve, 1)))


def _elu(f: Arithmetic, gradient: Any, alpha: float, scale: float, inner: float, is_result: bool, x: Any) -> Any:
    above_floor = f("add", x, alpha * scale) if is_result else f("mul", f("exp", f("mul", x, inner)), alpha * scale)
    return f("mul", gradient, f("where", f("le", x, 0), f("mul", above_floor, inner), scale))


def _softplus(f: Arithmetic, gradient: Any, x: Any, beta: float, threshold: float) -> Any:
    scaled = f("mul", x, beta)
    return f("where", f("gt", scaled, threshold), gradient, f("mul", gradient, f("sigmoid", scaled)))


def _mish(f: Arithmetic, gradient: Any, x: Any) -> Any:
    curve = f("tanh", f("log1p", f("exp", x)))
    return f("mul", gradient, f("fma", f("mul", x, f("sigmoid", x)), f("sub", 1, f("mul", curve, curve)), curve))


def _between(f: Arithmetic, x: Any, low: float, high: float, inside: Any, above: Any = 0) -> Any:
    return f("where", f("le", x, low), 0, f("where", f("ge", x, high), above, inside))


DERIVATIVES: dict[str, Spelling] = {
    "threshold_backward": lambda f, g, x, threshold: f("where", f("le", x, threshold), 0, g),
    "leaky_relu_backward": lambda f, g, x, slope, is_result: f("where", f("gt", x, 0), g, f("mul", g, slope)),
    "sigmoid_backward": lambda f, g, y: _times(f, g, f("mul", f("sub", 1, y), y)),
    "tanh_backward": lambda f, g, y: _times(f, g, f("sub", 1, f("mul", y, y))),
    "silu_backward": _silu,
    "gelu_backward": _gelu,
    "elu_backward": _elu,
    "softplus_backward": _softplus,
    "mish_backward": _mish,
    "hardtanh_backward": lambda f, g, x, low, high: _between(f, x, low, high, g),
    "hardsigmoid_backward": lambda f, g, x: _between(f, x, -3, 3, f("mul", g, 1 / 6)),
    "hardswish_backward": lambda f, g, x: _between(f, x, -3, 3, f("mul", g, f("fma", x, 1 / 3, 0.5)), g),
}
