"""What a recorded function computes: values that never change, and the real tensors that hold some of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The view operations that lead from a whole tensor to a view of it.
Views = tuple[Callable[[Tensor], Tensor], ...]


@dataclass(frozen=True, eq=False)
class Memory:
    """An input of the call; or a tensor that a kernel computes; or one that PyTorch makes from `sources`."""

    layout: Tensor  # on the meta device
    device: torch.device
    position: int | None = None
    alignment: int = 16
    value: "Node | None" = None
    make: Callable[..., Tensor] | None = None
    sources: tuple["Source", ...] = ()
    is_kept: bool = False  # `make` gives the same tensor on every call

    @property
    def is_constant(self) -> bool:
        if self.value is not None:
            return self.value.is_constant
        return self.position is None and all(source.memory.is_constant for source in self.sources)


class Source(NamedTuple):
    memory: Memory
    views: Views = ()


class Place(NamedTuple):
    """Where a view's elements lie in its memory."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0


def place_of(layout: Tensor) -> Place:
    return Place(tuple(layout.shape), layout.stride(), int(layout.storage_offset()))


@dataclass(frozen=True, eq=False)
class Node:
    """Its name is that of a pointwise operation of ATen, or one of these, with its arguments:

    - load (memory, place), fill (number), cast (value), quantize (value, floor, recipe, the offsets' source and place).
    - move (value, read, written, is_partial, around): what lies at the place `read`, once the value is at `written`,
      or row-major if that is None. With `is_partial` it fills only some of `read`, and `around`, if any, the rest.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    operand_dtype: torch.dtype | None = None  # what eager converts a pointwise operation's operands to
    results: Sequence[Memory] = ()  # of a quantize
    is_constant: bool = field(init=False)  # it depends on no input

    def __post_init__(self) -> None:
        beneath = self.args[:1] if self.name == "load" else self.sources
        object.__setattr__(self, "is_constant", all(one.is_constant for one in beneath))

    @property
    def sources(self) -> list["Node"]:
        return [one for one in (*self.args, *self.kwargs.values()) if isinstance(one, Node)]


def beneath(roots: Iterable[Node]) -> list[Node]:
    """Sources first."""
    done: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [source for source in pending[-1].sources if source not in done]:
            pending.append(missing[0])
        else:
            done[pending.pop()] = None
    return list(done)


def viewed(tensor: Tensor, views: Views) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor
