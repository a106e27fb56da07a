"""Holds a call's arguments to what the fusion declares."""

from numbers import Complex, Integral, Real
from string import digits
from typing import Any

from tma_transpose.errors import InputMismatch
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Scalar
from tma_transpose.nvfuser.graph import Input

Argument = TensorInfo | complex
SCALAR_KINDS: dict[str, type] = {"bool": bool, "int": Integral, "uint": Integral, "complex": Complex}


def bind(
    expressions: Expressions, position: int, declared: Input, argument: Argument, numbers: dict[str, Any]
) -> Value:
    """Also gives `numbers` the argument's sizes, or its value."""
    if not declared.is_tensor:
        if not isinstance(argument, SCALAR_KINDS.get(declared.dtype.rstrip(digits), Real)):
            raise InputMismatch(f"input {position} is declared as a {declared.dtype} scalar, and got {argument!r}")
        numbers[declared.name] = argument
        return expressions.scalar(Scalar(declared.dtype, position))
    if not isinstance(argument, TensorInfo):
        raise InputMismatch(f"input {position} is declared as a tensor, and got {argument!r}")
    if (argument.dtype, len(argument.sizes)) != (declared.dtype, len(declared.sizes)):
        raise InputMismatch(
            f"input {position} is declared as {declared.dtype} with {len(declared.sizes)} axes, "
            f"and got {argument.dtype} with {len(argument.sizes)}"
        )
    for axis, (size, actual) in enumerate(zip(declared.sizes, argument.sizes, strict=True)):
        expected = numbers.setdefault(size[1], actual) if isinstance(size, list) else size
        if expected != actual:
            raise InputMismatch(f"axis {axis} of input {position} is declared with size {expected}, and has {actual}")
    _check_strides(position, declared, argument)
    if declared.is_cpu:
        return expressions.scalar(Scalar(declared.dtype, position), is_cpu_tensor=True)
    return expressions.load(position, argument)


def _check_strides(position: int, declared: Input, tensor: TensorInfo) -> None:
    expected = dict.fromkeys(declared.expanded_axes, 0)
    inside = 1
    for axis, is_contiguous in reversed(declared.contiguity):
        if is_contiguous:
            expected[axis] = inside
        inside = expected.get(axis, tensor.strides[axis]) * tensor.sizes[axis]
    for axis, stride in expected.items():
        if tensor.sizes[axis] > 1 and tensor.strides[axis] != stride and 0 not in tensor.sizes:
            raise InputMismatch(
                f"input {position} has strides {tensor.strides}, and its declared contiguity needs {stride} "
                f"on axis {axis}"
            )
