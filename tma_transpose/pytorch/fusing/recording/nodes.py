"""What a recorded function computes: values that never change, and the real tensors that hold some of them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tma_transpose.ir.operations import OPERATIONS
from tma_transpose.pytorch.fusing.recording.symbolic import hint
from tma_transpose.pytorch.fusing.recording.trees import leaves

USUAL_COST = 5  # instructions, of an operation that the table spells with others


@dataclass(frozen=True, eq=False)
class TorchCall:
    """One that PyTorch makes. A tensor among its arguments is a Origin; a view's own tensor is not among them."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    has_gradient: bool = False


@dataclass(frozen=True, eq=False)
class Memory:
    """An input of the call; or a tensor that a kernel computes; or one that PyTorch makes."""

    layout: Tensor  # on the meta device
    device: torch.device
    position: int | None = None
    alignment: int = 16
    value: "Node | None" = None
    made_by: TorchCall | None = None
    is_number: bool = False  # a Python number that changes, recorded as a float64 on the CPU
    is_constant: bool = field(init=False)  # it depends on no tensor among the inputs

    def __post_init__(self) -> None:
        beneath = [self.value] if self.value else [source.memory for source in self.sources]
        is_given = self.position is not None and not self.is_number
        object.__setattr__(self, "is_constant", not is_given and all(one.is_constant for one in beneath))

    @property
    def sources(self) -> list["Origin"]:
        return list(leaves(Origin, (self.made_by.args, self.made_by.kwargs))) if self.made_by else []


@dataclass(frozen=True)
class Origin:
    memory: Memory
    views: tuple[TorchCall, ...] = ()  # that lead from the whole tensor to this one


class Place(NamedTuple):
    """Where a view's elements lie in its memory."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0


def place_of(layout: Tensor) -> Place:
    start: Any = layout.storage_offset()
    return Place(tuple(layout.shape), layout.stride(), start)


class Effort(NamedTuple):
    """What a kernel would take for a value. It decides only where a kernel ends, and so needs no guard on a size."""

    loads: frozenset[tuple[Memory | None, int]] = frozenset()  # each move of each tensor. A mask has no memory.
    depth: int = 0  # operations in a row
    cost: int = 0  # their instructions
    rework: int = 0  # operations that moves push down to the loads, counted once for each move


@dataclass(frozen=True, eq=False)
class Node:
    """Its name is that of a pointwise operation of ATen, or one of these, with its arguments:

    - load (memory, place), fill (number), cast (value), quantize (value, floor, recipe, the offsets' source and place).
    - move (value, read, written, is_partial, around): what lies at the place `read`, once the value is at `written`,
      or row-major if that is None. With `is_partial` it fills only some of `read`, and `around`, if any, the rest.
    - fold (value, place, axis, slope): the value padded from its own elements, with `place.start` before it.
    - choice (value, read, written, around): the value wherever `read` lies within `written`, and `around` elsewhere.
    - table (axis, order, loads...): those joined along the axis, all dense in that order; or with no axis, stacked.
    - gather (rows, index, wraps): two loads. With `wraps` a negative index counts from the end.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    operand_dtype: torch.dtype | None = None  # what eager converts a pointwise operation's operands to
    results: Sequence[Memory] = ()  # of a quantize
    origin: Origin | None = None  # the tensor that it reads, if it does no more than that

    @cached_property
    def sources(self) -> list["Node"]:
        return [one for one in (*self.args, *self.kwargs.values()) if isinstance(one, Node)]

    @cached_property
    def effort(self) -> Effort:
        """Each read asks for it, so it never goes deep."""
        return _effort_of(self)

    @property
    def is_constant(self) -> bool:
        """Whether it depends on no input."""
        return all(memory.is_constant for memory, _ in self.effort.loads if memory)


def _effort_of(node: Node) -> Effort:
    if node.name == "load":
        return Effort(frozenset({(node.args[0], hash(hint(node.args[1])))}))
    if node.name == "table":  # one operand, and constant only if all its tensors are
        return min(node.sources, key=lambda load: load.is_constant).effort
    efforts = [source.effort for source in node.sources] or [Effort()]
    loads, (depth, cost, rework) = [e.loads for e in efforts], map(max, zip(*(e[1:] for e in efforts), strict=True))
    if node.name not in ("move", "fold"):
        own = OPERATIONS[node.name].cost if node.name in OPERATIONS else USUAL_COST * (node.name != "cast")
        return Effort(frozenset().union(*loads), depth + 1, cost + own, rework)
    way = hash(hint(node.args[1:3]))
    loads[0] = frozenset((memory, hash((way, path))) for memory, path in loads[0])
    return Effort(frozenset([(None, way)] * (len(loads) - 1)).union(*loads), depth, cost, rework + efforts[0].depth)


def beneath(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Sources first. It stops at those that are `known`, and leaves them out."""
    done: dict[Node, None] = {}
    pending = [root for root in roots if root not in known][::-1]
    while pending:
        if missing := [source for source in pending[-1].sources if source not in done and source not in known]:
            pending.append(missing[0])
        else:
            done[pending.pop()] = None
    return list(done)
