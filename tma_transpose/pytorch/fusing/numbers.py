"""Python numbers as eager reads them beside a tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.trees import mapped

CPU = torch.device("cpu")
ARITHMETIC = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
# Beside a floating-point tensor with axes, these read a float64 on the CPU as they read a number. Each is given with
# the call that then takes it: a GPU divides by a number through its reciprocal.
TAKING_A_TENSOR: dict[Any, Any] = {
    **{call: call for name in ARITHMETIC for call in (getattr(Tensor, name), getattr(torch, name))},
    **{call: call for call in (Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.__eq__, Tensor.__rsub__, Tensor.__rdiv__)},
    **{Tensor.div: Tensor.mul, torch.div: torch.mul, Tensor.div_: Tensor.mul_},
}


def may_become_a_tensor(function: Any, args: Sequence[Any]) -> bool:
    """Whether this is one of those calls, with a number as the second of two arguments."""
    if function not in TAKING_A_TENSOR or len(args) != 2:
        return False
    x, number = args
    is_exact = type(number) is float or (type(number) is int and abs(number) <= 2**53)
    is_defined = is_exact and (number != 0 or TAKING_A_TENSOR[function] is function)
    return is_defined and isinstance(x, Tensor) and x.dim() > 0 and x.is_floating_point()


def with_a_tensor(function: Any, x: Tensor, number: float) -> tuple[Any, tuple[Tensor, Tensor]]:
    """The same call, with its number as an input that may change."""
    taking = TAKING_A_TENSOR[function]
    operand = number if taking is function else 1 / number
    return taking, (x, torch.scalar_tensor(operand, dtype=torch.float64, device=CPU))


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
