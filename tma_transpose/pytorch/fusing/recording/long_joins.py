"""A join of many parts as one value, which loads through tables of tensors. One piece of code then serves all parts."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from tma_transpose.ir.problem import dense_strides, span
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Place, beneath
from tma_transpose.pytorch.fusing.recording.stand_ins import moved
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped


def stacked(parts: Sequence[Node]) -> Node | None:
    """Along a new first axis, if all are computed in the same way from tensors that are laid out alike."""
    stacks = _Stacks(len(parts))
    steps = _side_by_side(parts, lambda node: (_steps_of(node), _layout_of(node)))
    return stacks.of(parts[0]) if steps and all(map(stacks.add, steps)) else None


def laid_end_to_end(parts: Sequence[Node], axis: int) -> Node | None:
    """Along that axis, if all take the same pointwise steps on dense tensors of their size, and on shared numbers."""
    shape = *parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :]
    joined: dict[Node, Node] = {}
    for alike in _side_by_side(parts, _steps_of):
        if all(not node.shape and _is_shared(node, alike[0], joined) for node in alike):
            continue
        if any(prod(node.shape) != prod(part.shape) for node, part in zip(alike, parts, strict=True)):
            return None
        if (first := alike[0]).name == "load":
            value = _table(alike, parts, axis, shape)
        elif first.name == "move":
            value = joined.get(first.args[0]) if all(map(_only_reshapes, alike)) else None
        else:
            args = mapped(Node, lambda source: joined.get(source, source), first.args)
            value = replace(first, shape=shape, args=args) if _is_pointwise(first) else None
        if value is None:
            return None
        joined[first] = value
    return joined.get(parts[0])


def _side_by_side(parts: Sequence[Node], form_of: Callable[[Node], Any]) -> list[tuple[Node, ...]]:
    """Each step of the first part with that of every other, sources first. None at all where the parts differ."""

    def forms(walk: Sequence[Node]) -> list[Any]:
        places = {node: place for place, node in enumerate(walk)}
        return [(form_of(node), [places[source] for source in node.sources]) for node in walk]

    walks = [beneath(parts[:1])]
    wanted = forms(walks[0])
    for part in parts[1:]:
        walks.append(beneath([part]))
        if forms(walks[-1]) != wanted:
            return []
    return list(zip(*walks, strict=True))


def _table(loads: Sequence[Node], parts: Sequence[Node], axis: int, shape: tuple[int, ...]) -> Node | None:
    """A load of another shape than its part's is reshaped on the way, and so has to be row-major."""
    shaped = []
    for load, part in zip(loads, parts, strict=True):
        memory, place = load.args
        if not _is_in_memory(load) or not (load.shape == part.shape or is_dense(place)):
            return None
        args = memory, Place(part.shape, dense_strides(part.shape), place.start)
        shaped.append(load if load.shape == part.shape else replace(load, shape=part.shape, args=args, origin=None))
    longest = max(shaped, key=lambda load: load.shape[axis])
    order = sorted(range(len(shape)), key=lambda dim: -longest.args[1].strides[dim])
    if not all(is_dense(load.args[1], order) for load in shaped):
        return None
    return Node("table", shape, longest.dtype, longest.device, (axis, tuple(order), *shaped))


class _Stacks(dict[Node, Node]):
    """By the first part's nodes. One that all parts share is not here, and broadcasts over the stack."""

    def __init__(self, count: int) -> None:
        self.count = count

    def of(self, node: Node) -> Node:
        return self.get(node) or moved(node, Place((self.count, *node.shape), (0, *dense_strides(node.shape))))

    def add(self, alike: Sequence[Node]) -> bool:
        first = alike[0]
        if all(_is_shared(node, first, self) for node in alike):
            return True
        if first.name == "load":
            args = (None, (), *alike) if all(map(_is_in_memory, alike)) else None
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
        if not _is_pointwise(node):
            return None
        return tuple(self._operand(one, len(node.shape)) if isinstance(one, Node) else one for one in node.args)

    def _operand(self, node: Node, rank: int) -> Node:
        if node not in self:
            return node
        shape = self.count, *[1] * (rank - len(node.shape)), *node.shape
        return moved(self[node], Place(shape, dense_strides(shape))) if len(node.shape) < rank else self[node]


def _steps_of(node: Node) -> Any:
    """All of a node but its sources and its sizes. A repr tells 0.0 from -0.0, and 1 from 1.0."""
    items = (*node.args, *node.kwargs.values())
    numbers = [type(item) if isinstance(item, Node | Memory | Place) else repr(item) for item in items]
    return node.name, node.dtype, node.device, node.operand_dtype, list(node.kwargs), numbers


def _layout_of(node: Node) -> Any:
    """Where in its tensor a load starts is left to the table."""
    places = [item for item in node.args if isinstance(item, Place)]
    return node.shape, _used(places[0]) if node.name == "load" else places


def _is_shared(node: Node, first: Node, joined: Container[Node]) -> bool:
    return node.args == first.args if node.name == "load" else not any(one in joined for one in first.sources)


def _is_pointwise(node: Node) -> bool:
    return (node.name == "cast" or node.name in POINTWISE) and not any(leaves(Node, node.kwargs))


def _only_reshapes(move: Node) -> bool:
    _, read, written, is_partial, _ = move.args
    return not is_partial and all(not place.start and is_dense(place) for place in (read, written or read))


def is_dense(place: Place, order: Sequence[int] | None = None) -> bool:
    return _used(place) == _used(Place(place.sizes, dense_strides(place.sizes, order)))


def _used(place: Place) -> list[int]:
    return [stride for size, stride in zip(place.sizes, place.strides, strict=True) if size > 1]


def _is_in_memory(node: Node) -> bool:
    """A CPU tensor with no axes is passed as a number."""
    return node.name == "load" and (node.args[0].device.type != "cpu" or node.args[0].layout.dim() > 0)
