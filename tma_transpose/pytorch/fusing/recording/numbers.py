"""Python numbers as eager reads them beside a tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording.trees import mapped

# Beside a floating-point tensor with axes, these read a float64 on the CPU as they read a number.
ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Late:
    """A number that only the launch knows. It comes from this source of an outline, through these functions."""

    source: Any
    functions: tuple[Callable[[Any], Any], ...] = ()


def then(number: Any, function: Callable[[Any], Any]) -> Any:
    """`function(number)`, now or at the launch."""
    return Late(number.source, (*number.functions, function)) if type(number) is Late else function(number)


def reciprocal(number: complex) -> complex:
    if number.imag:
        return complex(torch.tensor(number, dtype=torch.cdouble, device="cpu").reciprocal())
    return 1 / number.real if number else math.copysign(math.inf, number.real)


def converted(number: Any, dtype: torch.dtype) -> Any:
    """Integers wrap, and floats round."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        if isinstance(number, int) and -(2**63) <= number < 2**64:  # a float64 would round it a first time
            wide = torch.int64 if number < 2**63 else torch.uint64
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % 2**limits.bits + limits.min


def fits(number: Any, dtype: torch.dtype) -> bool:
    if not isinstance(number, int | float) or dtype == torch.bool:
        return True
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def check_numbers(op: Any, args: Any, kwargs: Any, dtype: torch.dtype, device: torch.device) -> None:
    """For a number beyond the dtype's range, eager raises, wraps it or ignores it, by operation and by version.

    So eager is asked, on a few elements. Its error reaches the caller.
    """
    if all(fits(number, dtype) for number in (*args, *kwargs.values())):
        return
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    # Integers behave alike everywhere, and on the CPU their results can be read without waiting for a GPU.
    place = device if device.type == "cuda" and not is_integer else "cpu"

    def sample(x: Tensor) -> Tensor:
        if x.dtype != dtype or not is_integer:
            return torch.ones((4,) * bool(x.dim()), dtype=x.dtype, device=place)
        return torch.tensor([torch.iinfo(dtype).min or 2, 1, 77, torch.iinfo(dtype).max], dtype=dtype, device=place)

    args, kwargs = mapped(Tensor, sample, (args, kwargs))
    found = op(*args, **kwargs)
    if is_integer:
        args, kwargs = mapped(int, lambda n: n if fits(n, dtype) else converted(n, dtype), (args, kwargs))
        if not torch.equal(found, op(*args, **kwargs)):
            raise Unsupported(f"`{op.overloadpacket.__name__}` gets a number that does not fit {dtype}")
