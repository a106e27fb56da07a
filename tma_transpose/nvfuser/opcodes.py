"""nvFuser's numbers for the operations of our table: its UnaryOpType, BinaryOpType and TernaryOpType."""

UNARY = {
    **{0: "cast", 3: "abs", 4: "acos", 5: "acosh", 7: "asin", 8: "asinh", 9: "atan", 10: "atanh", 11: "ceil"},
    **{12: "cos", 13: "cosh", 15: "exp", 16: "exp2", 17: "expm1", 18: "erf", 19: "erfc", 20: "erfinv", 21: "erfcinv"},
    **{22: "floor", 23: "frac", 25: "imag", 26: "silu", 27: "lgamma", 28: "log", 29: "log10", 30: "log1p", 31: "log2"},
    **{32: "neg", 33: "real", 34: "reciprocal", 35: "relu", 36: "rsqrt", 37: "round", 38: "sigmoid", 39: "signbit"},
    **{40: "sin", 41: "sinh", 42: "sqrt", 43: "tan", 44: "tanh", 45: "trunc", 48: "logical_not", 49: "bitwise_not"},
    **{50: "isfinite", 51: "isinf", 52: "isnan", 53: "isneginf", 54: "isposinf", 55: "isreal"},
}
BINARY = {
    **{0: "add", 1: "atan2", 2: "div", 13: "fmod", 3: "fmod", 4: "max", 5: "fmax", 6: "min", 7: "fmin", 8: "mul"},
    **{9: "nextafter", 10: "pow", 11: "remainder", 12: "sub", 15: "lshift", 16: "rshift", 17: "gcd"},
    **{18: "bitwise_and", 19: "bitwise_or", 20: "bitwise_xor", 21: "eq", 22: "ge", 23: "gt", 24: "le", 25: "lt"},
    **{26: "ne", 27: "logical_and", 28: "logical_or", 29: "complex"},
}
TERNARY = {0: "clamp", 1: "lerp", 2: "threshold", 3: "where"}

NAMES = {"UnaryOp": UNARY, "BinaryOp": BINARY, "TernaryOp": TERNARY}
# Where two numbers mean one operation, the later one takes every dtype.
CODES = {name: code for names in NAMES.values() for code, name in names.items()}
CODES["bfloat_silu"] = CODES["silu"]
