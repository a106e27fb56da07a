"""A kernel's arguments, packed once for a plan. A call changes only addresses and scalars."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.integers import ceil_div, round_up
from tma_transpose.ir.stages import Stage
from tma_transpose.kernels.source import Parameter
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.tensor_map import TensorMap

TENSOR_MAP_BYTES = 128
SCALAR_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    **{name: getattr(ctypes, f"c_{name}") for name, dtype in DTYPES.items() if dtype.kind == "int"},
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}


class Arguments:
    """`table` points at each parameter, as cuLaunchKernel wants. The caller encodes the tensor maps."""

    def __init__(self, plan: Plan, parameters: Sequence[Parameter]) -> None:
        problem, index = plan.problem, ctypes.c_int64 if plan.kernel.wide_indices else ctypes.c_int32
        staged = [[number for stage in operand.stages for number in _numbers(stage)] for operand in problem.operands]
        longest = 8 + ctypes.sizeof(index) * (2 * len(problem.sizes) + max(map(len, staged)))
        slot = round_up(max(longest, TENSOR_MAP_BYTES), TENSOR_MAP_BYTES)
        self._memory = ctypes.create_string_buffer(slot * len(parameters) + TENSOR_MAP_BYTES)
        start = round_up(ctypes.addressof(self._memory), TENSOR_MAP_BYTES)
        places = range(start, start + slot * len(parameters), slot)
        self.table = (ctypes.c_void_p * len(places))(*places)
        self.pointers: list[tuple[ctypes.c_void_p, int, int]] = []  # with the operand and its offset
        self.tensor_maps: list[tuple[ctypes.c_void_p, int, TensorMap]] = []
        self._scalars: list[tuple[int, int, str]] = []
        for place, parameter in zip(places, parameters, strict=True):
            if parameter.kind == "tensor":
                operand = problem.operands[parameter.index]
                strides = (operand.strides[axis] for axis in parameter.stride_order)
                numbers = [*problem.sizes_of(operand), *strides, *staged[parameter.index]]
                (index * len(numbers)).from_address(place + 8)[:] = numbers
                self.pointers.append((ctypes.c_void_p.from_address(place), parameter.index, operand.offset))
            elif parameter.kind == "tensor_map":
                tensor_map = plan.tensor_maps[parameter.index]
                assert tensor_map is not None
                self.tensor_maps.append((ctypes.c_void_p(place), parameter.index, tensor_map))
            elif (scalar := problem.scalars[parameter.index]).position is None:
                _write_scalar(place, scalar.dtype, scalar.value)
            else:
                self._scalars.append((place, scalar.position, scalar.dtype))

    def fill(self, addresses: Sequence[int], inputs: Sequence[Any]) -> None:
        for pointer, operand, offset in self.pointers:
            pointer.value = addresses[operand] + offset
        for place, position, dtype in self._scalars:
            _write_scalar(place, dtype, inputs[position])


def _numbers(stage: Stage) -> Iterator[int]:
    """A Stage of kernels/stages.cuh. Its quotients are exact for positions below 2^31."""
    yield from (stage.origin, stage.start)
    for size, weight, stride in stage.digits:
        bits = (weight - 1).bit_length()
        yield from (size, weight, stride, ceil_div(2 ** (31 + bits), weight), bits - 1)


def _write_scalar(place: int, dtype: str, value: Any) -> None:
    if dtype in SCALAR_TYPES and not isinstance(value, torch.Tensor):
        SCALAR_TYPES[dtype].from_address(place).value = value
    else:
        held = torch.as_tensor(value, dtype=getattr(torch, dtype), device="cpu")
        ctypes.memmove(place, held.data_ptr(), held.element_size())
