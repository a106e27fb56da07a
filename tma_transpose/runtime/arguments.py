"""A kernel's arguments, laid out once. A shape changes only their geometry, and a call addresses and scalars."""

import ctypes
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from tma_transpose.ir.dtypes import DTYPES, ITEMSIZES
from tma_transpose.ir.integers import round_up
from tma_transpose.kernels.source import Parameter
from tma_transpose.planning.moves import numbers_of
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime.driver import LaunchConfig, MapEncoder

TENSOR_MAP_BYTES = 128
SCALAR_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    **{name: getattr(ctypes, f"c_{name}") for name, dtype in DTYPES.items() if dtype.kind == "int"},
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}
Numbers = tuple[int, ...]
# All that a launch takes from a shape: each address's offset and its span, in bytes, and the numbers of each field.
Geometry = tuple[Numbers, Numbers, tuple[Numbers, ...]]


class Arguments:
    """`table` points at each parameter, as cuLaunchKernel wants. The caller runs the encoders."""

    def __init__(self, plan: Plan, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._offsets, _, fields = self.planned = self.geometry_of(plan)
        index = ctypes.c_int64 if plan.kernel.wide_indices else ctypes.c_int32
        members = len(plan.problem.members)  # a table has room for less than twice its own
        slot = round_up(8 + ctypes.sizeof(index) * max(map(len, fields)) + 16 * members, TENSOR_MAP_BYTES)
        self._memory = ctypes.create_string_buffer(slot * len(parameters) + TENSOR_MAP_BYTES)
        start = round_up(ctypes.addressof(self._memory), TENSOR_MAP_BYTES)
        places = range(start, start + slot * len(parameters), slot)
        self.table = (ctypes.c_void_p * len(places))(*places)
        self.config = LaunchConfig(plan.grid, (plan.kernel.threads, 1, 1), plan.shared_bytes)
        self.encoders: list[MapEncoder] = []
        self._fields: list[Any] = [self.config.grid]
        self._scalars: list[tuple[int, int, str]] = []
        placed = list(zip(places, parameters, strict=True))
        pointers = {one.index: ctypes.c_void_p.from_address(place) for place, one in placed if one.kind == "tensor"}
        self._pointers = [(members + operand, pointer) for operand, pointer in pointers.items()]
        taken = count()
        for place, parameter in placed:
            if parameter.kind == "tensor":
                self._fields.append((index * len(fields[len(self._fields)])).from_address(place + 8))
                if (window := plan.problem.operands[parameter.index].window) and window.table:
                    first = round_up(place + 8 + ctypes.sizeof(self._fields[-1]), 8)
                    entries = range(first, first + 8 * len(window.table.members), 8)
                    self._pointers += ((next(taken), ctypes.c_void_p.from_address(entry)) for entry in entries)
            elif parameter.kind == "tensor_map":
                tensor_map = plan.tensor_maps[parameter.index]
                assert tensor_map is not None
                encoder = MapEncoder(ctypes.c_void_p(place), pointers[parameter.index], tensor_map)
                self.encoders.append(encoder)
                self._fields += (encoder.sizes, encoder.pitches)
            elif (scalar := plan.problem.scalars[parameter.index]).position is None:
                self._fields.append((SCALAR_TYPES[scalar.dtype] * 1).from_address(place))
            else:
                self._scalars.append((place, scalar.position, scalar.dtype))

    def geometry_of(self, plan: Plan) -> Geometry:
        """Of any plan with the same kernel."""
        problem, fields = plan.problem, list[Numbers]([plan.grid])
        for parameter in self._parameters:
            if parameter.kind == "tensor":
                operand = problem.operands[parameter.index]
                strides = (operand.strides[axis] for axis in parameter.stride_order)
                window = numbers_of(operand.window) if operand.window else ()
                fields.append((*problem.sizes_of(operand), *strides, *window))
            elif parameter.kind == "tensor_map":
                tensor_map = plan.tensor_maps[parameter.index]
                assert tensor_map is not None
                fields += tensor_map.extents
            elif (scalar := problem.scalars[parameter.index]).position is None:
                fields.append((scalar.value,))
        reaches = [(one.start * ITEMSIZES[one.dtype], one.span * ITEMSIZES[one.dtype]) for one in problem.members]
        for operand in problem.operands:
            is_read = not (operand.window and operand.window.table)
            reaches.append((operand.offset, problem.span_of(operand) * operand.itemsize * is_read))
        offsets, spans = zip(*reaches, strict=True)
        return offsets, spans, tuple(fields)

    def reshape(self, geometry: Geometry) -> None:
        self._offsets, _, fields = geometry
        for field, numbers in zip(self._fields, fields, strict=True):
            field[:] = numbers

    def fill(self, addresses: Sequence[int], inputs: Sequence[Any]) -> None:
        for place, pointer in self._pointers:
            pointer.value = addresses[place] + self._offsets[place]
        for place, position, dtype in self._scalars:
            _write_scalar(place, dtype, inputs[position])


def _write_scalar(place: int, dtype: str, value: Any) -> None:
    if dtype in SCALAR_TYPES and not isinstance(value, torch.Tensor):
        SCALAR_TYPES[dtype].from_address(place).value = value
    else:
        held = torch.as_tensor(value, dtype=getattr(torch, dtype), device="cpu")
        ctypes.memmove(place, held.data_ptr(), held.element_size())
