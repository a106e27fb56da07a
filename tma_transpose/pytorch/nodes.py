"""The ATen operations of a traced function, as a graph over fake tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.pointwise import SPELLINGS, STEP_FUNCTIONS
from tma_transpose.runtime.signature import Signature
from tma_transpose.runtime.torch_private import is_mutating, storage_identity

RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "alias", "detach")
SLICES = ("slice", "select", "split", "split_with_sizes", "unbind")
VIEWS = (*RESHAPES, *SLICES, "permute", "transpose", "t", "expand")
FILLS: dict[str, Callable[..., Any]] = {
    "scalar_tensor": lambda x: x,
    "zeros_like": lambda x: 0,
    "ones_like": lambda x: 1,
    "full_like": lambda x, n: n,
}
OWN_OPS = ("tma_transpose::permute", "tma_transpose::quantize")


@dataclass(frozen=True)
class Node:
    """One result of a traced operation, or an input."""

    tensor: Tensor  # fake
    op: Any = None  # None for an input
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: tuple[Tensor, ...] = ()  # all of the operation's
    position: int = 0  # of an input
    signature: Signature | None = None

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__) if self.op else "input"

    @property
    def sources(self) -> list[Tensor]:
        """A fill takes only its shape from its argument, and the offsets of `quantize` are no values."""
        arguments = self.args[:1] if self.name == "quantize" else (*self.args, *self.kwargs.values())
        return [x for x in arguments if isinstance(x, Tensor) and self.name not in FILLS]

    @property
    def is_step_function(self) -> bool:
        is_inexact = self.tensor.is_floating_point() or self.tensor.is_complex()
        rounds = self.name in (*STEP_FUNCTIONS, "quantize") or self.kwargs.get("rounding_mode") is not None
        return rounds or not is_inexact

    def kept(self) -> tuple[int, range]:
        """The axis that one of SLICES cuts, and the places along it that this result has."""
        if not self.tensor.numel():
            raise Unsupported("it computes with an empty slice")
        x, *rest = self.args
        axis = [*rest[self.name.startswith("split") :], 0][0] % x.dim()
        places, index = range(x.shape[axis]), next(n for n, one in enumerate(self.results) if one is self.tensor)
        if self.name == "slice":
            return axis, places[slice(*[*rest[1:], None, None][:3])]
        if self.name in ("select", "unbind"):
            start = places[rest[1]] if self.name == "select" else index
            return axis, places[start : start + 1]
        start = sum(one.shape[axis] for one in self.results[:index])
        return axis, places[start : start + self.tensor.shape[axis]]


def require_fusable(op: Any) -> None:
    name = op.overloadpacket.__name__
    if is_mutating(op):
        raise Unsupported(f"it writes in place, with `{name}`")
    if op.name() in OWN_OPS:
        return
    if op.namespace != "aten":
        raise Unsupported(f"it uses the custom op `{op.name()}`")
    if name not in (*VIEWS, *FILLS, *SPELLINGS, "_to_copy") or op.__name__ in ("view.dtype", "round.decimals"):
        raise Unsupported(f"it uses `{op.__name__}`, which is no permute, reshape, slice or known pointwise op")


def root_of(nodes: Mapping[int, Node], tensor: Tensor) -> Node:
    """The node that owns the memory of which this tensor is a view."""
    node = nodes[id(tensor)]
    while node.name in VIEWS and storage_identity(node.args[0]) == storage_identity(tensor):
        node = _node(nodes, id(node.args[0]))
    return node


def beneath(nodes: Mapping[int, Node], roots: Iterable[Tensor]) -> list[Node]:
    """Sources first."""
    done: dict[int, Node] = {}
    pending = [id(root) for root in roots][::-1]
    while pending:
        node = _node(nodes, pending[-1])
        if missing := [id(source) for source in node.sources if id(source) not in done]:
            pending.append(missing[0])
        else:
            done[pending.pop()] = node
    return list(done.values())


def _node(nodes: Mapping[int, Node], identity: int) -> Node:
    if identity not in nodes:
        raise Unsupported("it makes a tensor of its own; pass that as an argument instead")
    return nodes[identity]
