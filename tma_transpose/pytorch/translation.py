"""Traced ATen operations -> a Recipe, with eager's dtypes and strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.problem import CARRIERS, overlaps_itself
from tma_transpose.pytorch.pointwise import COMPARISONS, CONDITIONS, FORMULAS, LOGICAL, Formula
from tma_transpose.pytorch.recipe import Recipe
from tma_transpose.runtime.signature import dtype_name, info_of

if TYPE_CHECKING:
    from tma_transpose.pytorch.tracing import Node

RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "alias", "detach")
VIEWS = (*RESHAPES, "permute", "transpose", "t", "expand", "slice")
ROUNDINGS = ("floor", "ceil", "round", "trunc")  # of integers, they are copies
FILLS: dict[str, Formula] = {
    "scalar_tensor": lambda x: x,
    "zeros_like": lambda x: 0,
    "ones_like": lambda x: 1,
    "full_like": lambda x, n: n,
}


def require_fusable(op: Any) -> None:
    name = op.overloadpacket.__name__
    if op._schema.is_mutable:
        raise Unsupported(f"it writes in place, with `{name}`")
    is_ours = op.name() == "tma_transpose::permute"
    if op.namespace != "aten" and not is_ours:
        raise Unsupported(f"it uses the custom op `{op.name()}`")
    if name not in (*VIEWS, *FILLS, *FORMULAS, "_to_copy") or op.__name__ in ("view.dtype", "round.decimals"):
        raise Unsupported(f"it uses `{op.__name__}`, which is neither a permute, a reshape nor a known pointwise op")


@dataclass(frozen=True)
class Value:
    step: int


class Translation:
    """`arguments` has, for each input of the recipe, a traced input's position in a tuple, or else a number."""

    def __init__(self, nodes: Mapping[int, "Node"], outputs: Sequence[Tensor]) -> None:
        self.recipe, self.arguments = Recipe(), list[Any]()
        used = _beneath(nodes, outputs)
        devices = {
            node.tensor.device for node in used if node.op is None and (node.tensor.dim() or node.tensor.is_cuda)
        }
        if len(devices) != 1 or any(output.device not in devices for output in outputs):
            raise Unsupported("its tensors are not all on one device")
        self.device = devices.pop()
        self._is_copy = all(node.op is None or node.op.overloadpacket.__name__ in VIEWS for node in used)
        self._values: dict[int, Any] = {}  # a Value, or the number that fills the tensor
        for node in used:
            self._values[id(node.tensor)] = self._load(node) if node.op is None else self._translate(node)
        for output in outputs:
            if not isinstance(value := self._values[id(output)], Value):
                raise Unsupported("a result depends on no tensor")
            if overlaps_itself(output.shape, output.stride()):
                raise Unsupported("a result is an expanded view")
            self.recipe.output(self.recipe.cast(value.step, self._dtype(output.dtype)), output.stride())

    def _dtype(self, dtype: torch.dtype) -> str:
        return CARRIERS[dtype.itemsize] if self._is_copy else dtype_name(dtype)

    def _load(self, node: "Node") -> Value:
        assert node.signature is not None
        self.arguments.append((node.position,))
        info = replace(info_of(node.signature), dtype=self._dtype(node.tensor.dtype))
        return Value(self.recipe.tensor(info, is_cpu_scalar=node.tensor.device != self.device))

    def _translate(self, node: "Node") -> Any:
        name, result = node.op.overloadpacket.__name__, node.tensor
        if name in FILLS:
            return _rounded(FILLS[name](*node.args), result.dtype)
        if name in FORMULAS and (name not in ROUNDINGS or result.is_floating_point()):
            return self._compute(name, node)
        source, value = node.args[0], self._values[id(node.args[0])]
        if source.device != result.device:
            raise Unsupported("it moves a tensor between devices")
        if not isinstance(value, Value):
            return _rounded(value, result.dtype)
        if name != "_to_copy":
            return Value(self._view(name, node, value.step))
        if not result.is_floating_point():  # which integer it becomes depends on the rounding before
            value = Value(self.recipe.cast(value.step, dtype_name(source.dtype)))
        return Value(self.recipe.cast(value.step, dtype_name(result.dtype)))

    def _view(self, name: str, node: "Node", step: int) -> int:
        shape, wanted = tuple(node.args[0].shape), tuple(node.tensor.shape)
        dims = list(range(len(shape)))
        if name == "expand":
            return self.recipe.broadcast(step, shape, wanted)
        if name == "permute":
            dims = [dim % len(shape) for dim in node.args[1]]
        elif name in ("t", "transpose") and len(shape) > 1:
            first, second = node.args[1:] or (0, 1)
            dims[first], dims[second] = dims[second], dims[first]
        elif shape != wanted:
            return self.recipe.apply("reshape", step, detail=wanted)
        return step if dims == sorted(dims) else self.recipe.apply("permute", step, detail=tuple(dims))

    def _compute(self, name: str, node: "Node") -> Value:
        """Half and fp8 values are computed in float32, and rounded only where a result or a cast needs it."""
        dtype, is_comparison = node.tensor.dtype, name in COMPARISONS
        if is_comparison:
            dtype = torch.result_type(node.args[0], node.args[-1])
        if any(isinstance(x, Tensor) and x.is_complex() for x in (*node.args, node.tensor)):
            raise Unsupported("it computes with complex numbers")
        if (
            name == "pow"
            and not dtype.is_floating_point
            and (isinstance(node.args[1], Tensor) or node.args[1] not in (2, 3))
        ):
            raise Unsupported("it raises integers to a power")
        working = dtype_name(torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype)

        def operand(place: int, argument: Any) -> Any:
            value = self._values[id(argument)] if isinstance(argument, Tensor) else argument
            if not isinstance(value, Value):
                return _rounded(value, dtype) if is_comparison else value
            step = self.recipe.cast(value.step, dtype_name(dtype)) if is_comparison else value.step
            step = self.recipe.cast(step, "bool" if name in LOGICAL or CONDITIONS.get(name) == place else working)
            return Value(self.recipe.broadcast(step, tuple(argument.shape), tuple(node.tensor.shape)))

        def apply(op: str, *operands: Any) -> Value:
            if not any(isinstance(x, Value) for x in operands) or (
                op == "where" and not isinstance(operands[0], Value)
            ):
                raise Unsupported(f"`{name}` has a constant where it needs a tensor")
            steps = [x.step if isinstance(x, Value) else self._scalar(x, working) for x in operands]
            return Value(self.recipe.apply(op, *steps))

        keywords = {key: operand(-1, argument) for key, argument in node.kwargs.items()}
        value: Value = FORMULAS[name](apply, *(operand(*pair) for pair in enumerate(node.args)), **keywords)
        return value

    def _scalar(self, number: Any, dtype: str) -> int:
        self.arguments.append(_rounded(number, getattr(torch, dtype)))
        return self.recipe.scalar(dtype)


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    wide = torch.float64 if isinstance(number, float) or dtype.is_floating_point else None
    return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()


def _beneath(nodes: Mapping[int, "Node"], outputs: Sequence[Tensor]) -> list["Node"]:
    """Sources first."""
    done: dict[int, Node] = {}
    pending = [id(output) for output in reversed(outputs)]
    while pending:
        node = nodes[pending[-1]]
        sources = (id(x) for x in (*node.args, *(node.kwargs or {}).values()) if isinstance(x, Tensor))
        if missing := [source for source in sources if source not in done]:
            if missing[0] not in nodes:
                raise Unsupported("it makes a tensor of its own; pass that as an argument instead")
            pending.append(missing[0])
        else:
            done[pending.pop()] = node
    return list(done.values())
