"""Numbers among Dynamo's variables, where its arithmetic is not Python's or NumPy's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tma_transpose.pytorch.cast import cast_transpose
from tma_transpose.pytorch.fusing.recording.symbolic import hint
from tma_transpose.pytorch.permute import transpose
from tma_transpose.pytorch.quantize import quantize
from tma_transpose.runtime import dynamo_private as dynamo

LIKE_PYTHONS = np.float64, np.int64  # in an operation on a tensor
OURS_WITH_NUMBERS = cast_transpose, quantize, transpose
OPERATORS = "BINARY_", "INPLACE_", "COMPARE_OP"
READING_A_SIGN = math.copysign, math.atan2


def convert_operands(tracer: Any, instruction: Any) -> None:
    """Of an operator between a tensor and a NumPy number. Python runs any other step that uses such a number."""
    if instruction.opname.startswith(OPERATORS):
        operands = tracer.stack[-2:]
        if any(map(_is_numpys, operands)) and any(map(_is_tensor, operands)):
            tracer.stack[-2:] = [_as_pythons(tracer, one) for one in operands]


def converted_arguments(tracer: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    given = [*args, *kwargs.values()]
    if not (any(map(_is_numpys, given)) and _takes_both_alike(function.realize(), given)):
        return args, kwargs
    return [_as_pythons(tracer, one) for one in args], {key: _as_pythons(tracer, one) for key, one in kwargs.items()}


def _takes_both_alike(function: Any, given: list[Any]) -> bool:
    """With no tensor among its arguments, a function of PyTorch's may take its dtype from the number."""
    is_ours = any(getattr(function, "fn", None) is one for one in OURS_WITH_NUMBERS)
    if is_ours or type(function).__name__ == "TorchInGraphFunctionVariable":
        return any(map(_is_tensor, given))
    return hasattr(function, "obj") and _is_tensor(function.obj)


def _is_numpys(variable: Any) -> bool:
    return type(dynamo.unread_object(variable)) in LIKE_PYTHONS


def _is_tensor(variable: Any) -> bool:
    return not _is_numpys(variable) and type(variable.realize()).__name__ == "TensorVariable"


def _as_pythons(tracer: Any, variable: Any) -> Any:
    if not _is_numpys(variable):
        return variable
    return dynamo.read_as(tracer, variable, dynamo.unread_object(variable).item())


def reads_the_sign_of_a_zero(callee: Any, args: Any) -> bool:
    """In a number that changes. It may be computed, and so have no object to guard."""
    return any(callee is one for one in READING_A_SIGN) and any(
        type(one.realize()).__name__ == "SymNodeVariable" and example_of(one) == 0 for one in args
    )


def choice_for(choose: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """Of integers and floats, of which some change, Dynamo would take `min` or `max` for a float."""
    values = [one.realize() for one in args]
    changing = {type(one).__name__ for one in values if not one.is_python_constant()}
    if "key" in kwargs or not (changing or kwargs) or "TensorVariable" in changing:
        return None
    if len(values) == 1:
        return lambda items, **default: _of_items(choose, list(items), default)
    if changing == {"SymNodeVariable"} and len({type(example_of(one)) for one in values}) > 1:
        return lambda *numbers: _compared(choose, *numbers)
    return None


def _of_items(choose: Callable[..., Any], items: list[Any], default: dict[str, Any]) -> Any:
    if len(items) > 1:
        return choose(*items)
    return items[0] if items else default["default"] if default else choose(())


def _compared(choose: Callable[..., Any], best: Any, *others: Any) -> Any:
    for number in others:
        best = number if (number < best if choose is min else number > best) else best
    return best


def example_of(variable: Any) -> Any:
    if variable.is_python_constant():
        return variable.as_python_constant()
    example = variable.as_proxy().node.meta["example_value"]
    is_tensor = isinstance(example, torch.Tensor)
    return torch.empty([1] * example.dim(), dtype=example.dtype, device="meta") if is_tensor else hint(example)
