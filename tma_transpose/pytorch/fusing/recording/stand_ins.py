"""Tensors with no memory, which know the value that they would hold.

A view is only its sizes, strides and offset, so reading and writing through those serves every view operation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import MAX_OPERANDS, dense_strides, overlaps_itself
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Origin, Place, TorchCall, place_of
from tma_transpose.pytorch.fusing.recording.symbolic import hint, meta
from tma_transpose.runtime.dispatcher_private import Hollow

# Past these a value goes through memory, and the next kernel starts from there. Stencils multiply the moves of a
# tensor, and both planning and compiling take the square of a program's length.
MOST_MOVES, MOST_MOVES_OF_EACH, MOST_DEPTH, MOST_REWORK = 24, 4, 1024, 8192
# So does a costly value that a large result would compute again for each of many elements.
MOST_REPEATED_COST, MANY_REPEATS, MANY_ELEMENTS = 24, 8, 2**20


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share. With neither a value nor a memory, it is still unwritten."""

    layout: Tensor  # the whole tensor's, on the meta device
    device: torch.device
    value: Node | None = None
    memory: Memory | None = None  # that holds the present value
    written: "tuple[StandIn, Node] | None" = None  # of an input: the one view that is written, and with what
    is_dirty: bool = False  # an input that is written, also with no elements, which autograd counts all the same
    is_saved: bool = False  # by autograd

    @property
    def is_input(self) -> bool:
        return self.memory is not None and self.memory.position is not None

    @property
    def is_constant(self) -> bool:
        held = self.value or self.memory
        return held is None or held.is_constant

    def in_memory(self) -> Memory:
        if self.memory is None:
            layout, value = self.layout, self.value if self.layout.numel() else None
            if value is None or value.name == "fill":
                place = tuple(layout.shape), layout.stride(), layout.dtype, self.device
                made_by = TorchCall(_new_tensor, (*place, *(value.args if value else ())))
                self.memory = Memory(layout, self.device, made_by=made_by)
            else:
                self.memory = Memory(layout, self.device, value=value)
        return self.memory

    def store(self) -> None:
        """Ends a kernel here."""
        self.memory, self.value = self.in_memory(), None


def store_if_too_many(parts: Sequence[Storage]) -> None:
    """In a join each part is computed by itself. The steps of a recurrence would each repeat all those before."""
    computed = [home for home in parts if home.value is not None and len(home.value.effort.loads) > 1]
    if sum(len(home.value.effort.loads) for home in parts if home.value is not None) >= MAX_OPERANDS:
        for home in computed:
            home.store()


def _new_tensor(sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device, fill: Any = None) -> Tensor:
    new = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return new if fill is None else new.fill_(fill)


class StandIn(Hollow):
    home: Storage
    layout_: Tensor  # on the meta device
    views: tuple[TorchCall, ...]
    _last_read: tuple[Any, Node] | None = None

    @classmethod
    def of(cls, home: Storage, layout: Tensor | None = None, views: tuple[TorchCall, ...] = ()) -> "StandIn":
        layout = home.layout if layout is None else layout
        new = cls.like(layout, home.device)
        new.home, new.layout_, new.views = home, layout, views
        return new

    def source(self) -> Origin:
        return Origin(self.home.in_memory(), self.views)

    def stored(self, layout: Tensor | None = None) -> "StandIn":
        """One that reads as a plain load. With a layout it is a copy."""
        x = self
        if layout is not None or self.home.written or self.is_conj() or self.is_neg():
            layout = meta(self.shape, dense_strides(self.shape), self.dtype) if layout is None else layout
            (x := StandIn.of(Storage(layout, self.device))).copy_(self)
        x.home.store()
        return x

    def read(self, elements: int = 0) -> Node:
        """For a result of that many elements. It gives the same node until the tensor is written."""
        home = self.home
        if home.written is not None:
            return self._as_written()
        if home.value is not None and _ends_a_kernel(home.value, max(hint(elements), hint(self.layout_.numel()))):
            home.store()
        if self._last_read is None or self._last_read[0] is not (home.value or home.memory):
            node = self._signed(_read(home, self.layout_))
            is_loaded = home.value is None and home.memory is not None
            self._last_read = home.value or home.memory, replace(node, origin=self.source()) if is_loaded else node
        return self._last_read[1]

    def write(self, value: Node) -> None:
        """`value` has this tensor's shape and dtype."""
        home, own = self.home, self.layout_
        if home.is_saved:
            raise Unsupported("it writes into a tensor that autograd has saved")
        home.is_dirty = home.is_input
        if not own.numel():
            return
        if overlaps_itself(own.shape, own.stride()):
            raise Unsupported("it writes through a view that overlaps itself")
        if home.is_input:
            self._write_input(value)
            return
        value, is_whole = self._signed(value), own.numel() == home.layout.numel()
        if own.dtype != home.layout.dtype:
            _write_reinterpreted(home, own, value)
            return
        if (written := place_of(own)) != (whole := place_of(home.layout)):
            is_alone = is_whole or (home.value is None and home.memory is None)
            around = None if is_alone else _around(home)
            value = _like(home.layout, home, "move", value, whole, written, not is_whole, around)
        home.value, home.memory = value, None

    def _write_input(self, value: Node) -> None:
        if self.is_conj() or self.is_neg():
            raise Unsupported("it writes into an input through a conjugate or negated view")
        if self.home.written is not None:
            self._as_written()
        self.home.written = self, value

    def _as_written(self) -> Node:
        assert self.home.written is not None
        target, value = self.home.written
        if (place_of(self.layout_), self.dtype) != (place_of(target.layout_), target.dtype):
            raise Unsupported("it uses an input that it has written through another view")
        return self._signed(value)

    def _signed(self, value: Node) -> Node:
        """A lazy view's memory holds the conjugate, or the negative, of its values."""
        for name, is_lazy in (("_conj_physical", self.is_conj()), ("neg", self.is_neg())):
            value = Node(name, value.shape, value.dtype, value.device, (value,)) if is_lazy else value
        return value


def _ends_a_kernel(value: Node, elements: int) -> bool:
    loads, depth, cost, rework = value.effort
    moves = [memory for memory, _ in loads if memory]
    is_repeated = elements >= max(MANY_ELEMENTS, MANY_REPEATS * prod(hint(value.shape)))
    return (
        value.name == "quantize"
        or len(loads) + 1 >= MAX_OPERANDS  # with its result
        or len(moves) > max(MOST_MOVES, MOST_MOVES_OF_EACH * len(set(moves)))
        or depth > MOST_DEPTH
        or rework > MOST_REWORK
        or (is_repeated and cost > MOST_REPEATED_COST)
    )


def _around(home: Storage) -> Node:
    """A join stays in one kernel, or else each part would copy all those before it."""
    if home.value is None or home.value.name == "quantize" or home.value.effort.depth > MOST_DEPTH:
        return StandIn.of(home).read()
    return home.value


def moved(value: Node, read: Place, written: Place | None = None) -> Node:
    if value.name == "fill":
        return Node("fill", read.sizes, value.dtype, value.device, value.args)
    return Node("move", read.sizes, value.dtype, value.device, (value, read, written, False, None))


def _like(layout: Tensor, home: Storage, name: str, *args: Any, **keywords: Any) -> Node:
    return Node(name, tuple(layout.shape), layout.dtype, home.device, args, **keywords)


def _read(home: Storage, view: Tensor) -> Node:
    whole, value = home.layout, home.value
    if value is None:
        if home.memory is None:
            return _like(view, home, "fill", 0)
        return _like(view, home, "load", home.memory, place_of(view))
    if view.dtype != whole.dtype:
        return _reinterpreted(home, view)
    read, written = place_of(view), place_of(whole)
    return value if read == written else moved(value, read, written)


def _reinterpreted(home: Storage, view: Tensor) -> Node:
    """Complex numbers as pairs of real ones, and back."""
    if _is_complex_of(view, home.layout):
        parts = (_read(home, places) for places in _parts(view))
        return _like(view, home, "complex", *parts, operand_dtype=home.layout.dtype)
    return _read(_as_pairs(home, view), view)


def _write_reinterpreted(home: Storage, view: Tensor, value: Node) -> None:
    if _is_complex_of(view, home.layout):
        for name, places in zip(("real", "imag"), _parts(view), strict=True):
            StandIn.of(home, places).write(_like(places, home, name, value, operand_dtype=view.dtype))
    else:
        StandIn.of(pairs := _as_pairs(home, view), view).write(value)
        StandIn.of(home).write(_read(pairs, home.layout))


def _is_complex_of(numbers: Tensor, parts: Tensor) -> bool:
    return numbers.is_complex() and numbers.dtype.to_real() == parts.dtype


def _parts(numbers: Tensor) -> list[Tensor]:
    sizes, strides, start = place_of(numbers)
    return [meta(sizes, [2 * step for step in strides], numbers.dtype.to_real(), 2 * start + part) for part in (0, 1)]


def _as_pairs(home: Storage, view: Tensor) -> Storage:
    whole = home.layout
    if not _is_complex_of(whole, view):
        raise Unsupported(f"it takes the bits of a {whole.dtype} that it has computed as {view.dtype}")
    pairs = Storage(meta((*whole.shape, 2), (*_parts(whole)[0].stride(), 1), view.dtype), home.device)
    _write_reinterpreted(pairs, whole, _read(home, whole))
    return pairs
