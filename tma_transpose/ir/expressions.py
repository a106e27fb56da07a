"""Builds a Problem from tensor expressions, by pushing every view down to the loads beneath it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.ir import views
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.operations import operand_dtypes
from tma_transpose.ir.problem import Operand, Problem, Program, Scalar, Step, copy_problem
from tma_transpose.ir.views import Walk


@dataclass(frozen=True)
class TensorInfo:
    """All that planning knows of a tensor."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int = 16


@dataclass(frozen=True)
class Value:
    node: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Node:
    step: Step
    walk: Walk | None = None  # of a load
    alignment: int = 0
    scalar: Scalar | None = None


class Expressions:
    """Equal expressions are one node, and a node's sources precede it."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._numbers: dict[_Node, int] = {}

    def load(self, position: int, tensor: TensorInfo) -> Value:
        walk = views.walk_of(tensor.sizes, tensor.strides)
        return Value(self._add(_Node(Step("load", tensor.dtype, (), position), walk, tensor.alignment)), tensor.sizes)

    def scalar(self, scalar: Scalar, is_cpu_tensor: bool = False) -> Value:
        return Value(self._add(_Node(Step("cpu_scalar" if is_cpu_tensor else "scalar", scalar.dtype), scalar=scalar)))

    def constant(self, number: complex, dtype: str) -> Value:
        return Value(self._add(_Node(Step("constant", dtype, (), repr(number)))))

    def dtype(self, value: Value) -> str:
        return self._nodes[value.node].step.dtype

    def cast(self, value: Value, dtype: str) -> Value:
        if dtype == self.dtype(value):
            return value
        return Value(self._add(_Node(Step("cast", dtype, (value.node,)))), value.shape)

    def apply(self, op: str, sources: Sequence[Value], dtype: str, shape: tuple[int, ...]) -> Value:
        """`op` is in the table of operations, and `dtype` and `shape` are its result's."""
        operand_dtypes(op, dtype, [self.dtype(source) for source in sources])
        nodes = tuple(self.expand(source, shape).node for source in sources)
        return Value(self._add(_Node(Step(op, dtype, nodes))), shape)

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        if list(dims) == sorted(dims):
            return value
        node = self._viewed(value.node, lambda walk: views.permuted(walk, value.shape, dims))
        return Value(node, tuple(value.shape[dim] for dim in dims))

    def expand(self, value: Value, shape: tuple[int, ...]) -> Value:
        """As in PyTorch, missing axes are the leading ones."""
        if shape == value.shape:
            return value
        padded = (1,) * (len(shape) - len(value.shape)) + value.shape
        return Value(self._viewed(value.node, lambda walk: views.expanded(walk, padded, shape)), shape)

    def problem(self, outputs: Sequence[tuple[Value, TensorInfo]]) -> Problem:
        if len({prod(value.shape) for value, _ in outputs}) > 1:
            raise Unsupported("its outputs differ in size, so one loop cannot write them all")
        stores: list[tuple[int, Walk]] = []
        for value, tensor in outputs:
            stores.append(self._in_input_order(value.node, views.walk_of(tensor.sizes, tensor.strides)))
        used = self._beneath(*(node for node, _ in stores))
        loads = {number: walk for number in used if (walk := self._nodes[number].walk) is not None}
        if not loads:
            raise Unsupported("it has no tensor inputs")
        sizes = views.common_sizes([*loads.values(), *(walk for _, walk in stores)])

        operands, scalars, steps = [], [], []
        place = {number: index for index, number in enumerate(used)}
        for node in (self._nodes[number] for number in used):
            step = replace(node.step, sources=tuple(place[source] for source in node.step.sources))
            if node.walk is not None:
                strides = views.strides_over(node.walk, sizes)
                operands.append(Operand(False, int(step.detail), step.dtype, strides, node.alignment))
                step = replace(step, detail=len(operands) - 1)
            elif node.scalar is not None:
                scalars.append(node.scalar)
                step = replace(step, detail=len(scalars) - 1)
            steps.append(step)
        for position, ((_, walk), (_, tensor)) in enumerate(zip(stores, outputs, strict=True)):
            operands.append(Operand(True, position, tensor.dtype, views.strides_over(walk, sizes), tensor.alignment))
        program = Program(tuple(steps), tuple(place[node] for node, _ in stores))
        if program.is_copy:
            return copy_problem(sizes, ITEMSIZES[steps[0].dtype], *operands)
        return Problem(sizes, tuple(operands), program, tuple(scalars)).simplified()

    def _in_input_order(self, node: int, store: Walk) -> tuple[int, Walk]:
        """Visit an output in the memory order of its first whole input, so that outputs share their loads."""
        walks = [walk for number in self._beneath(node) if (walk := self._nodes[number].walk) is not None]
        sizes = views.common_sizes([*walks, store])
        whole = [
            (self._nodes[number].step.detail, number, walk)
            for number in self._beneath(node)
            if (walk := self._nodes[number].walk) and all(stride for _, stride in walk)
        ]
        strides = views.strides_over(min(whole)[2] if whole else store, sizes)
        dims = sorted(range(len(sizes)), key=strides.__getitem__, reverse=True)
        return self.permute(Value(node, sizes), dims).node, views.permuted(store, sizes, dims)

    def _add(self, node: _Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[node]

    def _beneath(self, *roots: int) -> list[int]:
        """Sources first, in an order that depends only on the expression, so that equal programs share a kernel."""
        done: dict[int, None] = {}
        pending = list(reversed(roots))
        while pending:
            if missing := [source for source in self._nodes[pending[-1]].step.sources if source not in done]:
                pending.append(missing[0])
            else:
                done[pending.pop()] = None
        return list(done)

    def _viewed(self, root: int, view: Callable[[Walk], Walk]) -> int:
        copies: dict[int, int] = {}
        for number in self._beneath(root):
            node = self._nodes[number]
            step = replace(node.step, sources=tuple(copies[source] for source in node.step.sources))
            copies[number] = self._add(replace(node, step=step, walk=None if node.walk is None else view(node.walk)))
        return copies[root]
