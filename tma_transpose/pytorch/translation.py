"""Traced ATen operations -> an Analysis, with eager's dtypes and strides.

Half and fp8 values are held in float32, and rounded only for a result, a cast or a step function.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.dtypes import CARRIERS, DTYPES, widened
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.operations import result_dtype
from tma_transpose.ir.problem import MAX_OPERANDS, MAX_OPERATIONS, Scalar, overlaps_itself
from tma_transpose.pytorch.numbers import check_numbers, converted
from tma_transpose.pytorch.pointwise import CONDITIONS, ROUND_NUMBERS, SPELLINGS, STEP_FUNCTIONS, TESTS
from tma_transpose.runtime.signature import Signature, dtype_name, info_of
from tma_transpose.runtime.torch_private import is_mutating

RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "alias", "detach")
VIEWS = (*RESHAPES, "permute", "transpose", "t", "expand", "slice")
FILLS: dict[str, Callable[..., Any]] = {
    "scalar_tensor": lambda x: x,
    "zeros_like": lambda x: 0,
    "ones_like": lambda x: 1,
    "full_like": lambda x, n: n,
}


@dataclass(frozen=True)
class Node:
    """One traced operation, or an input."""

    tensor: Tensor  # fake
    op: Any = None  # None for an input
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    position: int = 0  # of an input
    signature: Signature | None = None

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__) if self.op else "input"

    @property
    def sources(self) -> list[Tensor]:
        """A fill takes only its shape from its argument."""
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor) and self.name not in FILLS]

    @property
    def is_step_function(self) -> bool:
        is_inexact = self.tensor.is_floating_point() or self.tensor.is_complex()
        return not is_inexact or self.name in STEP_FUNCTIONS or self.kwargs.get("rounding_mode") is not None


def require_fusable(op: Any) -> None:
    name = op.overloadpacket.__name__
    if is_mutating(op):
        raise Unsupported(f"it writes in place, with `{name}`")
    is_ours = op.name() == "tma_transpose::permute"
    if op.namespace != "aten" and not is_ours:
        raise Unsupported(f"it uses the custom op `{op.name()}`")
    if name not in (*VIEWS, *FILLS, *SPELLINGS, "_to_copy") or op.__name__ in ("view.dtype", "round.decimals"):
        raise Unsupported(f"it uses `{op.__name__}`, which is neither a permute, a reshape nor a known pointwise op")


class Translation:
    """`arguments` has, for each argument of the kernel, a traced input's position in a tuple, or else a number.

    Numbers are arguments, so that their values never shape a kernel.
    """

    def __init__(self, nodes: Mapping[int, Node], outputs: Sequence[Tensor]) -> None:
        used = _beneath(nodes, outputs)
        _check_length(used, outputs)
        self.device, self.arguments = _device_of(used, outputs), list[Any]()
        self._expressions, self._values = Expressions(), dict[int, Value]()
        self._is_copy = all(node.name in (*VIEWS, "input") for node in used)
        stepped = (source for node in used if node.is_step_function for source in node.sources)
        exact = {id(node.tensor) for node in _beneath(nodes, stepped)}
        for node in used:
            value = self._translate(node)
            self._values[id(node.tensor)] = self._narrowed(value, node.tensor) if id(node.tensor) in exact else value
        self.analysis = self._analyze(outputs)

    def _analyze(self, outputs: Sequence[Tensor]) -> Analysis:
        if any(overlaps_itself(output.shape, output.stride()) for output in outputs):
            raise Unsupported("a result is an expanded view")
        results = [Result(TensorInfo(tuple(x.shape), x.stride(), dtype_name(x.dtype))) for x in outputs]
        stores = [
            (self._narrowed(self._values[id(x)], x), replace(result.tensor, dtype=self._dtype(x.dtype)))
            for x, result in zip(outputs, results, strict=True)
        ]
        return Analysis(self._expressions.problem(stores), tuple(results))

    def _dtype(self, dtype: torch.dtype) -> str:
        if self._is_copy:
            return CARRIERS[dtype.itemsize]
        if dtype_name(dtype) not in DTYPES:
            raise Unsupported(f"it computes with {dtype}, which can only be copied")
        return dtype_name(dtype)

    def _held(self, dtype: torch.dtype) -> str:
        """For a value that is only passed on. An fp8 infinity would saturate on its way back from float32."""
        return self._dtype(dtype) if dtype.itemsize == 1 else widened(self._dtype(dtype))

    def _narrowed(self, value: Value, like: Tensor) -> Value:
        return self._expressions.cast(value, self._dtype(like.dtype))

    def _translate(self, node: Node) -> Value:
        result = node.tensor
        if node.op is None:
            return self._load(node)
        if node.name in FILLS:
            check_numbers(node.op, node.args, node.kwargs, result.dtype, self.device)
            number = converted(FILLS[node.name](*node.args), result.dtype)
            return replace(self._scalar(number, self._held(result.dtype)), shape=tuple(result.shape))
        if node.name in SPELLINGS:
            return self._compute(node)
        source, value = node.args[0], self._values[id(node.args[0])]
        if source.device != result.device:
            raise Unsupported("it moves a tensor between devices")
        return self._narrowed(value, result) if node.name == "_to_copy" else self._view(node, value)

    def _load(self, node: Node) -> Value:
        assert node.signature is not None
        dtype, position = self._dtype(node.tensor.dtype), len(self.arguments)
        self.arguments.append((node.position,))
        if node.tensor.device != self.device:
            return self._expressions.scalar(Scalar(dtype, position), is_cpu_tensor=True)
        return self._expressions.load(position, replace(info_of(node.signature), dtype=dtype))

    def _scalar(self, number: Any, dtype: str) -> Value:
        self.arguments.append(converted(number, getattr(torch, dtype)))
        return self._expressions.scalar(Scalar(dtype, len(self.arguments) - 1))

    def _view(self, node: Node, value: Value) -> Value:
        dims, wanted = list(range(len(value.shape))), tuple(node.tensor.shape)
        if node.name == "expand":
            return self._expressions.expand(value, wanted)
        if node.name == "permute":
            dims = [dim % len(dims) for dim in node.args[1]]
        elif node.name in ("t", "transpose") and len(dims) > 1:
            first, second = node.args[1:] or (0, 1)
            dims[first], dims[second] = dims[second], dims[first]
        return replace(self._expressions.permute(value, dims), shape=wanted)

    def _compute(self, node: Node) -> Value:
        dtype, expressions = _operand_dtype(node), self._expressions
        narrow, shape = self._dtype(dtype), tuple(node.tensor.shape)
        working = self._held(dtype) if node.name in CONDITIONS else widened(narrow)
        rounds_numbers = node.name in ROUND_NUMBERS
        check_numbers(node.op, node.args, node.kwargs, dtype, self.device)

        def operand(place: int, argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            value = self._values[id(argument)]
            if CONDITIONS.get(node.name) == place:
                return expressions.cast(value, "bool")
            is_number = argument.device != self.device and not rounds_numbers
            value = value if is_number or argument.dtype == dtype else expressions.cast(value, narrow)
            return expressions.cast(value, working)

        def number(given: Any) -> Value:
            return self._scalar(converted(given, dtype) if rounds_numbers else given, working)

        def arithmetic(op: str, *operands: Any) -> Value:
            values = [x if isinstance(x, Value) else number(x) for x in operands]
            if op == "narrow":
                return expressions.cast(expressions.cast(values[0], narrow), working)
            return expressions.apply(op, values, result_dtype(op, working), shape)

        arithmetic.dtype = dtype  # type: ignore[attr-defined]
        keywords = {key: operand(-1, argument) for key, argument in node.kwargs.items()}
        value: Value = SPELLINGS[node.name](arithmetic, *(operand(*pair) for pair in enumerate(node.args)), **keywords)
        return expressions.expand(value, shape)


def _operand_dtype(node: Node) -> torch.dtype:
    """What eager converts the operands to."""
    if node.name in TESTS or node.name == "abs":
        return torch.result_type(node.args[0], node.args[-1])
    return node.tensor.dtype


def _check_length(used: Sequence[Node], outputs: Sequence[Tensor]) -> None:
    inputs = sum(node.op is None for node in used)
    if inputs + len(outputs) > MAX_OPERANDS:
        raise Unsupported(f"it has {inputs + len(outputs)} tensors, and the limit is {MAX_OPERANDS}")
    if len(used) - inputs > MAX_OPERATIONS:
        raise Unsupported(f"it has {len(used) - inputs} operations, and the limit is {MAX_OPERATIONS}")


def _device_of(used: Sequence[Node], outputs: Sequence[Tensor]) -> torch.device:
    """A CPU tensor with no axes goes with any device, as a number does."""
    devices = {node.tensor.device for node in used if node.op is None and (node.tensor.dim() or not node.tensor.is_cpu)}
    if not devices:
        raise Unsupported("its results depend on no tensor of the GPU")
    if len(devices) > 1 or any(output.device not in devices for output in outputs):
        raise Unsupported("its tensors are not all on one device")
    return devices.pop()


def _beneath(nodes: Mapping[int, Node], roots: Iterable[Tensor]) -> list[Node]:
    """Sources first."""
    done: dict[int, Node] = {}
    pending = [id(root) for root in roots][::-1]
    while pending:
        node = nodes[pending[-1]]
        if missing := [id(source) for source in node.sources if id(source) not in done]:
            if missing[0] not in nodes:
                raise Unsupported("it makes a tensor of its own; pass that as an argument instead")
            pending.append(missing[0])
        else:
            done[pending.pop()] = node
    return list(done.values())
