"""Tensors with no memory, which know the value that they would hold.

A view is only its sizes, strides and offset, so reading and writing through those serves every view operation.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import overlaps_itself, span
from tma_transpose.pytorch.fusing.nodes import Memory, Node, Place, Source, Views, place_of
from tma_transpose.runtime.torch_private import Hollow, without_modes

META = torch.device("meta")


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share. With neither a value nor a memory, it is still unwritten."""

    layout: Tensor  # the whole tensor's, on the meta device
    device: torch.device
    value: Node | None = None
    memory: Memory | None = None  # that holds the present value

    @property
    def is_input(self) -> bool:
        return self.memory is not None and self.memory.position is not None

    @property
    def is_constant(self) -> bool:
        held = self.value or self.memory
        return held is None or held.is_constant

    def in_memory(self) -> Memory:
        if self.memory is None:
            layout, device, value = self.layout, self.device, self.value if self.layout.numel() else None

            def make() -> Tensor:
                new = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)
                return new if value is None else new.fill_(value.args[0])

            is_plain = value is None or value.name == "fill"
            self.memory = Memory(layout, device, make=make) if is_plain else Memory(layout, device, value=value)
        return self.memory


class StandIn(Hollow):
    home: Storage
    layout_: Tensor  # on the meta device
    views: Views

    @classmethod
    def of(cls, home: Storage, layout: Tensor | None = None, views: Views = ()) -> "StandIn":
        layout = home.layout if layout is None else layout
        new = cls.like(layout, home.device)
        new.home, new.layout_, new.views = home, layout, views
        return new

    def source(self) -> Source:
        return Source(self.home.in_memory(), self.views)

    def frozen(self) -> "StandIn":
        """Later writes do not reach it."""
        return StandIn.of(replace(self.home), self.layout_, self.views)

    def read(self) -> Node:
        if self.home.value is not None and self.home.value.name == "quantize":
            raise Unsupported("it computes with a result of `quantize`, which can only end a fused function")
        return self._signed(_read(self.home, self.layout_))

    def write(self, value: Node) -> None:
        """`value` has this tensor's shape and dtype."""
        home, own = self.home, self.layout_
        if home.is_input:
            raise Unsupported("it writes into an input. Clone that first, or return a new tensor")
        if not own.numel():
            return
        if overlaps_itself(own.shape, own.stride()):
            raise Unsupported("it writes through a view that overlaps itself")
        value, is_whole = self._signed(value), own.numel() == home.layout.numel()
        if own.dtype != home.layout.dtype:
            _write_reinterpreted(home, own, value)
            return
        if (written := place_of(own)) != (whole := place_of(home.layout)):
            is_alone = is_whole or (home.value is None and home.memory is None)
            around = None if is_alone else StandIn.of(home).read()
            value = _like(home.layout, home, "move", value, whole, written, not is_whole, around)
        home.value, home.memory = value, None

    def _signed(self, value: Node) -> Node:
        """A lazy view's memory holds the conjugate, or the negative, of its values."""
        for name, is_lazy in (("_conj_physical", self.is_conj()), ("neg", self.is_neg())):
            value = Node(name, value.shape, value.dtype, value.device, (value,)) if is_lazy else value
        return value


def meta(sizes: Any, strides: Any, dtype: torch.dtype, start: int = 0) -> Tensor:
    with without_modes():
        if not start:
            return torch.empty_strided(sizes, strides, dtype=dtype, device=META)
        whole = torch.empty(start + max(span(sizes, strides), 0), dtype=dtype, device=META)
        return whole.as_strided(sizes, strides, start)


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
