"""A join of many parts as one value, which loads through tables of tensors. One piece of code then serves all parts."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tma_transpose.ir.problem import dense_strides, span
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Place, beneath
from tma_transpose.pytorch.fusing.recording.stand_ins import moved
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE


def stacked(parts: Sequence[Node]) -> Node | None:
    """Along a new first axis, if all are computed in the same way from tensors that are laid out alike."""
    walks = [beneath(parts[:1])]
    forms = _forms(walks[0])
    for part in parts[1:]:
        walks.append(beneath([part]))
        if _forms(walks[-1]) != forms:
            return None
    stacks = _Stacks(len(parts))
    for alike in zip(*walks, strict=True):
        if not stacks.add(alike):
            return None
    return stacks.of(parts[0])


def laid_end_to_end(parts: Sequence[Node], axis: int) -> Node | None:
    """Along that axis, if all are tensors with no gaps, whose axes lie in the same order."""
    if not all(map(_is_in_memory, parts)):
        return None
    longest = max(parts, key=lambda part: part.shape[axis])
    order = sorted(range(len(longest.shape)), key=lambda dim: -longest.args[1].strides[dim])
    if any(_used(part.args[1]) != _used(Place(part.shape, dense_strides(part.shape, order))) for part in parts):
        return None
    shape = *longest.shape[:axis], sum(part.shape[axis] for part in parts), *longest.shape[axis + 1 :]
    return Node("table", shape, longest.dtype, longest.device, (axis, tuple(order), *parts))


class _Stacks(dict[Node, Node]):
    """By the first part's nodes. One that all parts share is not here, and broadcasts over the stack."""

    def __init__(self, count: int) -> None:
        self.count = count

    def of(self, node: Node) -> Node:
        return self.get(node) or moved(node, Place((self.count, *node.shape), (0, *dense_strides(node.shape))))

    def add(self, alike: Sequence[Node]) -> bool:
        first = alike[0]
        if first.name == "load":
            if all(node.args == first.args for node in alike):
                return True
            args = (None, (), *alike) if all(map(_is_in_memory, alike)) else None
        elif not any(source in self for source in first.sources):
            return True
        else:
            args = self._arguments(first)
        if args is not None:
            name = "table" if first.name == "load" else first.name
            self[first] = replace(first, name=name, shape=(self.count, *first.shape), args=args, origin=None)
        return args is not None

    def _arguments(self, node: Node) -> tuple[Any, ...] | None:
        if node.name == "move":
            value, read, written, is_partial, around = node.args
            pitch = max(span(*place[:2]) + place.start for place in (read, written)) if written else prod(value.shape)
            read, written = (
                place and Place((self.count, *place.sizes), (pitch, *place.strides), place.start)
                for place in (read, written)
            )
            return self.of(value), read, written, is_partial, around and self.of(around)
        is_pointwise = node.name == "cast" or node.name in POINTWISE
        if not is_pointwise or any(isinstance(one, Node) for one in node.kwargs.values()):
            return None
        return tuple(self._operand(one, len(node.shape)) if isinstance(one, Node) else one for one in node.args)

    def _operand(self, node: Node, rank: int) -> Node:
        if node not in self:
            return node
        shape = self.count, *[1] * (rank - len(node.shape)), *node.shape
        return moved(self[node], Place(shape, dense_strides(shape))) if len(node.shape) < rank else self[node]


def _forms(walk: Sequence[Node]) -> list[Any]:
    """All of each node but the tensor that it loads, and where in that it starts."""
    places = {node: place for place, node in enumerate(walk)}

    def form(item: Any) -> Any:
        if isinstance(item, Node):
            return places[item]
        return item if isinstance(item, tuple | Memory) else repr(item)  # which tells 0.0 from -0.0, and 1 from 1.0

    def arguments(node: Node) -> Any:
        if node.name == "load":
            return _used(node.args[1])
        return [*map(form, node.args)], {key: form(item) for key, item in node.kwargs.items()}

    return [(node.name, node.shape, node.dtype, node.device, node.operand_dtype, arguments(node)) for node in walk]


def _used(place: Place) -> list[int]:
    return [stride for size, stride in zip(place.sizes, place.strides, strict=True) if size > 1]


def _is_in_memory(node: Node) -> bool:
    """A CPU tensor with no axes is passed as a number."""
    return node.name == "load" and (node.args[0].device.type != "cpu" or node.args[0].layout.dim() > 0)
