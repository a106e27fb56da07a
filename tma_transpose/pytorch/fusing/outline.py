"""What one kernel has to compute, as plain data with its sizes set apart, so that a class of shapes can share it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tma_transpose.pytorch.fusing.nodes import Memory, Node, Place, Source, Views, beneath, place_of

Numbers = Sequence[int]
PARTS = struct.Struct("2d")  # of a complex number


@dataclass(frozen=True, eq=False)
class Amax:
    cell: Source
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
    views: Views = ()  # that follow the source's own
    is_constant = False  # which only a recording asks


class Outline:
    """`forms` has the nodes, sources first. `numbers` has their sizes, and their steps: strides and starts.

    It ends with a "store" (value, place) for each plain output, and an "amax" (value, cell) for each of those.
    """

    def __init__(self, outputs: Sequence[Memory], amaxes: Sequence[Amax]) -> None:
        self.device = outputs[0].device
        self._sizes, self._steps = _Pieces(), _Pieces()
        self._sources: dict[Source, int] = {}
        values = [(memory.value, memory.layout) for memory in outputs if memory.value is not None]
        nodes = beneath([*(value for value, _ in values), *(amax.value for amax in amaxes)])
        self._places = {node: place for place, node in enumerate(nodes)}
        for value, layout in values:
            if value.name != "quantize":
                nodes.append(Node("store", value.shape, layout.dtype, self.device, (value, place_of(layout))))
        nodes += (Node("amax", (), torch.float32, self.device, (amax.value, amax.cell)) for amax in amaxes)
        self.forms = tuple(map(self._form, nodes))
        self.numbers = self._sizes.numbers, self._steps.numbers

    def arguments(self, wanted: Sequence[Any]) -> list[Any]:
        """With a Source for each Given."""
        sources = list(self._sources)
        return [
            Source(sources[one.place].memory, sources[one.place].views + one.views) if type(one) is Given else one
            for one in wanted
        ]

    def _form(self, node: Node) -> tuple[Any, ...]:
        args, kwargs = tuple(map(self._part, node.args)), tuple((k, self._part(v)) for k, v in node.kwargs.items())
        return node.name, self._sizes[node.shape], node.dtype, node.device, args, kwargs, node.operand_dtype

    def _part(self, item: Any) -> tuple[Any, ...]:
        if (kind := type(item)) is Node:
            return Node, self._places[item]
        if kind is Place:
            return Place, self._sizes[item.sizes], self._steps[item.strides], self._steps[item.start,]
        if kind is Memory or kind is Source:
            memory, _ = source = Source(item) if kind is Memory else item
            facts = memory.device, memory.layout.dim(), memory.layout.dtype, memory.alignment
            return Given, self._sources.setdefault(source, len(self._sources)), *facts, memory.position is not None
        if kind is float or kind is complex:  # as bits, -0.0 differs from 0.0, and a NaN equals itself
            return kind, PARTS.pack(item.real, item.imag)
        return kind, item


class _Pieces(dict[tuple[int, ...], tuple[int, int]]):
    """Gives the two ends of a piece among `numbers`, where equal pieces lie once."""

    def __init__(self) -> None:
        self.numbers: list[int] = []

    def __missing__(self, piece: tuple[int, ...]) -> tuple[int, int]:
        self.numbers += piece
        return self.setdefault(piece, (len(self.numbers) - len(piece), len(self.numbers)))


def nodes_of(forms: Sequence[tuple[Any, ...]], sizes: Numbers, steps: Numbers) -> list[Node]:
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

    for name, shape, dtype, device, args, kwargs, operand_dtype in forms:
        args, kwargs = tuple(item(*part) for part in args), {key: item(*part) for key, part in kwargs}
        nodes.append(Node(name, piece(sizes, shape), dtype, device, args, kwargs, operand_dtype))
    return nodes
