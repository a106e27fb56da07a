"""What one kernel has to compute, as plain data with its sizes set apart, so that a class of shapes can share it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Origin, Place, beneath, place_of
from tma_transpose.pytorch.fusing.recording.symbolic import hint

Numbers = Sequence[int]
PARTS = struct.Struct("2d")  # of a complex number


@dataclass(frozen=True, eq=False)
class Write:
    """A new value for an input, or for a view of one."""

    target: Origin
    place: Place
    value: Node


@dataclass(frozen=True)
class Given:
    """Stands for one of an outline's `sources`, with all that a kernel knows of its memory."""

    place: int
    device: torch.device
    rank: int
    dtype: torch.dtype
    alignment: int
    is_input: bool
    is_number: bool


class Forms:
    """An outline's nodes, sources first, without their sizes. It is hashed once, and looked up for each new shape."""

    def __init__(self, forms: tuple[tuple[Any, ...], ...]) -> None:
        self.forms, self._hash = forms, hash(forms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Forms and other.forms == self.forms


class Outline:
    """`numbers` has the sizes of its `forms`, and their steps: strides and starts.

    It ends with a "store" (value, place, any input that it overwrites) for each plain output, and an "amax"
    (value, cell) for each of those.
    """

    def __init__(self, outputs: Sequence[Memory | Write], amaxes: Sequence[tuple[Origin, Node]]) -> None:
        self._sizes, self._steps = _Pieces(), _Pieces()
        self.sources: dict[Origin, int] = {}
        values = [output.value for output in outputs if output.value is not None]
        nodes, self.device = beneath([*values, *(value for _, value in amaxes)]), values[0].device
        self._places = {node: place for place, node in enumerate(nodes)}
        for output, value in zip(outputs, values, strict=True):
            place = (output.place, output.target) if isinstance(output, Write) else (place_of(output.layout),)
            if value.name != "quantize":
                nodes.append(Node("store", value.shape, value.dtype, self.device, (value, *place)))
        nodes += (Node("amax", (), torch.float32, self.device, (value, cell)) for cell, value in amaxes)
        self.forms = Forms(tuple(map(self._form, nodes)))
        self.numbers = tuple(self._sizes.numbers), tuple(self._steps.numbers)

    def _form(self, node: Node) -> tuple[Any, ...]:
        args, kwargs = tuple(map(self._part, node.args)), tuple((k, self._part(v)) for k, v in node.kwargs.items())
        return node.name, self._sizes[node.shape], node.dtype, node.device, args, kwargs, node.operand_dtype

    def _part(self, item: Any) -> tuple[Any, ...]:
        if (kind := type(item)) is Node:
            return Node, self._places[item]
        if kind is Place:
            return Place, self._sizes[item.sizes], self._steps[item.strides], self._steps[item.start,]
        if kind is Memory or kind is Origin:
            memory = (source := Origin(item) if kind is Memory else item).memory
            facts = memory.device, memory.layout.dim(), memory.layout.dtype, memory.alignment
            kinds = memory.position is not None, memory.is_number
            return Given, self.sources.setdefault(source, len(self.sources)), *facts, *kinds
        if kind is float or kind is complex:  # as bits, -0.0 differs from 0.0, and a NaN equals itself
            return kind, PARTS.pack(item.real, item.imag)
        return (int, int(item)) if kind is torch.SymInt else (kind, item)


class _Pieces:
    """Gives the two ends of a piece among `numbers`, where equal pieces lie once."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self._ends: dict[tuple[int, ...], tuple[int, int]] = {}

    def __getitem__(self, piece: tuple[int, ...]) -> tuple[int, int]:
        ends = self._ends.get(key := hint(piece))
        if ends is None or tuple(self.numbers[slice(*ends)]) != piece:  # which guards symbols
            self.numbers += piece
            ends = self._ends[key] = len(self.numbers) - len(piece), len(self.numbers)
        return ends


def nodes_of(forms: Forms, sizes: Numbers, steps: Numbers) -> list[Node]:
    """An outline's nodes, at any sizes."""
    nodes: list[Node] = []

    def piece(numbers: Numbers, ends: tuple[int, int]) -> tuple[int, ...]:
        return tuple(numbers[slice(*ends)])

    def item(kind: type, *fields: Any) -> Any:
        if kind is Place:
            return Place(piece(sizes, fields[0]), piece(steps, fields[1]), *piece(steps, fields[2]))
        if kind is float or kind is complex:
            real, imaginary = PARTS.unpack(fields[0])
            return real if kind is float else complex(real, imaginary)
        return nodes[fields[0]] if kind is Node else Given(*fields) if kind is Given else fields[0]

    for name, shape, dtype, device, args, kwargs, operand_dtype in forms.forms:
        args, kwargs = tuple(item(*part) for part in args), {key: item(*part) for key, part in kwargs}
        nodes.append(Node(name, piece(sizes, shape), dtype, device, args, kwargs, operand_dtype))
    return nodes
