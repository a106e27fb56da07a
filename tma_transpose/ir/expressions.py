"""Builds a Problem from tensor expressions, by pushing every view down to the loads beneath it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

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
    alignment: int = 0  # of its tensor
    start: int = 0  # elements into its tensor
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
        node = self._viewed(value.node, lambda walk: (views.permuted(walk, value.shape, dims), 0))
        return Value(node, tuple(value.shape[dim] for dim in dims))

    def expand(self, value: Value, shape: tuple[int, ...]) -> Value:
        """As in PyTorch, missing axes are the leading ones."""
        if shape == value.shape:
            return value
        padded = (1,) * (len(shape) - len(value.shape)) + value.shape
        return Value(self._viewed(value.node, lambda walk: (views.expanded(walk, padded, shape), 0)), shape)

    def slice(self, value: Value, axis: int, kept: range) -> Value:
        if len(kept) == value.shape[axis]:
            return value
        node = self._viewed(value.node, lambda walk: views.sliced(walk, value.shape, axis, kept))
        return Value(node, (*value.shape[:axis], len(kept), *value.shape[axis + 1 :]))

    def walks(self, *roots: int) -> list[Walk]:
        """Of the loads beneath these nodes."""
        return [walk for number in self._beneath(*roots) if (walk := self._nodes[number].walk) is not None]

    def problem(self, outputs: Sequence[tuple[Value, TensorInfo]], measured: Sequence[Value] = ()) -> Problem:
        """After the outputs comes an amax for each value of `measured`."""
        stored = len(outputs)
        for value in measured:
            size = self.apply("abs", [self.cast(value, "float32")], "float32", value.shape)
            outputs = [*outputs, (size, TensorInfo(value.shape, (0,) * len(value.shape), "float32", 4))]
        if len({prod(value.shape) for value, _ in outputs}) > 1:
            raise Unsupported("its outputs differ in size, so one loop cannot write them all")
        stores = []
        for value, tensor in outputs:
            node, walk = self._in_input_order(value.node, views.walk_of(tensor.sizes, tensor.strides))
            stores.append((node, tensor, walk))
        sizes = views.common_sizes([*self.walks(*(node for node, _, _ in stores)), *(walk for _, _, walk in stores)])
        problem = self.over_axes(sizes, stores)
        if problem.program.is_copy:
            return copy_problem(sizes, problem.operands[0].itemsize, *problem.operands)
        operands = (replace(o, role="amax") if o.is_output and o.position >= stored else o for o in problem.operands)
        return replace(problem, operands=tuple(operands)).simplified()

    def over_axes(self, sizes: tuple[int, ...], stores: Sequence[tuple[int, TensorInfo, Walk]], *kept: int) -> Problem:
        """The nodes of `kept` are the program's last results, and have no output."""
        roots = [*(node for node, _, _ in stores), *kept]
        if not self.walks(*roots):
            raise Unsupported("it has no tensor inputs")
        operands, scalars, steps = [], [], []
        place = {number: index for index, number in enumerate(self._beneath(*roots))}
        for node in (self._nodes[number] for number in place):
            step = replace(node.step, sources=tuple(place[source] for source in node.step.sources))
            if node.walk is not None:
                strides, start = views.strides_over(node.walk, sizes), node.start * ITEMSIZES[step.dtype]
                operands.append(
                    Operand(False, int(step.detail), step.dtype, strides, gcd(node.alignment, start), start)
                )
                step = replace(step, detail=len(operands) - 1)
            elif node.scalar is not None:
                scalars.append(node.scalar)
                step = replace(step, detail=len(scalars) - 1)
            steps.append(step)
        for position, (_, tensor, walk) in enumerate(stores):
            operands.append(Operand(True, position, tensor.dtype, views.strides_over(walk, sizes), tensor.alignment))
        return Problem(
            sizes, tuple(operands), Program(tuple(steps), tuple(map(place.__getitem__, roots))), tuple(scalars)
        )

    def _in_input_order(self, node: int, store: Walk) -> tuple[int, Walk]:
        """Visit an output in the memory order of its first whole input, so that outputs share their loads."""
        sizes = views.common_sizes([*self.walks(node), store])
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

    def _viewed(self, root: int, view: Callable[[Walk], tuple[Walk, int]]) -> int:
        copies: dict[int, int] = {}
        for number in self._beneath(root):
            node = self._nodes[number]
            step = replace(node.step, sources=tuple(copies[source] for source in node.step.sources))
            walk, skipped = (None, 0) if node.walk is None else view(node.walk)
            copies[number] = self._add(replace(node, step=step, walk=walk, start=node.start + skipped))
        return copies[root]
