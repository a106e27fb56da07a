"""Builds a Problem from tensor expressions, by pushing every move down to the loads beneath it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.ir import views
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.following import pitch_of, window_of
from tma_transpose.ir.operations import operand_dtypes
from tma_transpose.ir.problem import (
    MAX_OPERANDS,
    MAX_STEPS,
    NO_TENSOR,
    Operand,
    Problem,
    Program,
    Role,
    Scalar,
    Step,
    copy_problem,
    dense_strides,
    span,
)
from tma_transpose.ir.stages import Chain, Stage, joined, only_testing, reading, steps_of
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.views import Walk
from tma_transpose.ir.windows import Lookup, Member, Table

# A later slice may drop some loads, so a value on the way may have more than a kernel takes. Joins of joins multiply
# them, and would take minutes to reach the kernel's own limit.
MAX_LOADS = 8 * MAX_OPERANDS
ZEROS = "0", "0.0", "False"  # as constants are spelt. No bit of them is set, unlike -0.0.


@dataclass(frozen=True)
class TensorInfo:
    """All that planning knows of a tensor."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int = 16


Load = tuple[int, TensorInfo, int]  # an argument's position, a tensor in it, and the element at which that starts


@dataclass(frozen=True)
class Value:
    node: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Node:
    step: Step
    # Of a load: from the row-major order of the value's elements, to its tensor's memory. A hash would fix symbols.
    chain: Chain = field(default=(), hash=False)
    alignment: int = 0  # of its tensor
    scalar: Scalar | None = None
    table: Table | None = field(default=None, hash=False)


class Expressions:
    """Equal expressions are one node, and a node's sources precede it."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._numbers: dict[_Node, int] = {}

    def load(self, position: int, tensor: TensorInfo, start: int = 0) -> Value:
        """The tensor lies `start` elements into the argument, whose alignment it names."""
        chain = (reading(tensor.sizes, tensor.strides, start),)
        return Value(self._add(_Node(Step("load", tensor.dtype, (), position), chain, tensor.alignment)), tensor.sizes)

    def table(self, loads: Sequence[Load], axis: int | None, order: Sequence[int]) -> Value:
        """Loads with equal strides, stacked; or with an axis, ones that are dense in that order, joined along it."""
        members, first = tuple(_member(*load) for load in loads), loads[0][1]
        if axis is None:
            table, shape = Table(members), (len(loads), *first.sizes)
            strides = [pitch_of(table), *first.strides]
        else:
            shape = *first.sizes[:axis], sum(one.sizes[axis] for _, one, _ in loads), *first.sizes[axis + 1 :]
            strides = list(dense_strides(shape, order))
            table = Table(members, (0, *accumulate(one.sizes[axis] * strides[axis] for _, one, _ in loads)))
            for dim in order[: order.index(axis)]:
                strides[dim] = strides[dim] // table.starts[-1] * pitch_of(table)
        starts = *table.starts, *(member.start for member in members)
        return self._through(table, shape, strides, gcd(*{one.alignment for _, one, _ in loads}), starts)

    def gather(self, rows: Load, index: Load, wraps: bool) -> Value:
        """The rows that a vector names."""
        (_, x, start), (_, vector, _) = rows, index
        row_span = span(x.sizes[1:], x.strides[1:])
        lookup = Lookup(vector.sizes[0], vector.strides[0], x.sizes[0], x.strides[0], row_span, wraps)
        table = Table((_member(*rows), _member(*index)), lookup=lookup)
        shape, strides = (lookup.indices, *x.sizes[1:]), (pitch_of(table), *x.strides[1:])
        return self._through(table, shape, strides, x.alignment, (start, lookup.row_stride))

    def _through(
        self, table: Table, shape: tuple[int, ...], strides: Sequence[int], alignment: int, starts: Sequence[int]
    ) -> Value:
        first = table.members[0]
        alignment = gcd(alignment, *(start * ITEMSIZES[first.dtype] for start in starts))
        step = Step("load", first.dtype, (), first.position)
        return Value(self._add(_Node(step, (reading(shape, strides),), alignment, table=table)), shape)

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

    def move(self, value: Value, stages: Sequence[Stage], shape: tuple[int, ...]) -> Value:
        """The stages lead from the new value's row-major order to the old one's. What lies outside is undefined."""
        copies: dict[int, int] = {}
        beneath = self._beneath(value.node)
        if (loads := sum(bool(self._nodes[number].chain) for number in beneath)) > MAX_LOADS:
            raise Unsupported(f"it reads its tensors in {loads} or more ways, and the limit is {MAX_OPERANDS}")
        for number in beneath:
            node = self._nodes[number]
            step = replace(node.step, sources=tuple(copies[source] for source in node.step.sources))
            copies[number] = (
                self._loaded(node, (*stages, *node.chain)) if node.chain else self._add(replace(node, step=step))
            )
        return Value(copies[value.node], shape)

    def place(self, value: Value, stages: Sequence[Stage], around: Value) -> Value:
        """As `move`, with `around` for what lies outside. Both have one dtype."""
        moved, outside = self.move(value, stages, around.shape), self._nodes[around.node].step
        if outside.op == "cast" and (number := self._nodes[outside.sources[0]].step).dtype in ("float64", "int64"):
            outside = number
        # A load gives zeros outside its window, so those need no mask.
        is_zero = outside.op == "constant" and outside.detail in ZEROS
        return moved if is_zero and self._nodes[moved.node].chain else self.choose(stages, moved, around)

    def choose(self, stages: Sequence[Stage], inside: Value, outside: Value) -> Value:
        """By whether the stages lead inside."""
        *first, last = stages
        mask = self._loaded(_Node(Step("load", "bool", (), NO_TENSOR), alignment=1), (*first, only_testing(last)))
        sources = mask, inside.node, outside.node
        return Value(self._add(_Node(Step("where", self.dtype(inside), sources))), inside.shape)

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        if list(dims) == sorted(dims):
            return value
        strides, shape = dense_strides(value.shape), tuple(value.shape[dim] for dim in dims)
        return self.move(value, [reading(shape, [strides[dim] for dim in dims])], shape)

    def expand(self, value: Value, shape: tuple[int, ...]) -> Value:
        """As in PyTorch, missing axes are the leading ones."""
        if shape == value.shape:
            return value
        padded = (1,) * (len(shape) - len(value.shape)) + value.shape
        strides = [stride * (size > 1) for size, stride in zip(padded, dense_strides(padded), strict=True)]
        return self.move(value, [reading(shape, strides)], shape)

    def walks(self, *roots: int) -> list[Walk]:
        """Of the loads beneath these nodes. Then come finer ones, which end a factor wherever a later stage wraps."""
        chains = [chain for number in self._beneath(*roots) if (chain := self._nodes[number].chain)]
        finer = (steps_of(chain) for chain in chains if len(chain) > 1)
        return [views.walk_along(digits) for digits in (*(chain[0].digits for chain in chains), *finer)]

    def problem(self, outputs: Sequence[tuple[Value, TensorInfo]], measured: Sequence[Value] = ()) -> Problem:
        """After the outputs comes an amax for each value of `measured`."""
        stored = len(outputs)
        for value in measured:
            size = self.apply("abs", [self.cast(value, "float32")], "float32", value.shape)
            outputs = [*outputs, (size, TensorInfo(value.shape, (0,) * len(value.shape), "float32", 4))]
        if any(prod(value.shape) != prod(outputs[0][0].shape) for value, _ in outputs):
            raise Unsupported("its outputs differ in size, so one loop cannot write them all")
        stores = []
        for value, tensor in outputs:
            node, walk = self._in_input_order(value.node, views.walk_of(tensor.sizes, tensor.strides))
            stores.append((node, tensor, walk))
        sizes = views.common_sizes([walk for _, _, walk in stores], self.walks(*(node for node, _, _ in stores)))
        problem = self.over_axes(sizes, stores)
        if problem.program.is_copy and problem.inputs and not problem.inputs[0].window:
            return copy_problem(sizes, problem.operands[0].itemsize, *problem.operands)
        operands = (replace(o, role="amax") if o.is_output and o.position >= stored else o for o in problem.operands)
        return replace(problem, operands=tuple(operands)).simplified()

    def over_axes(self, sizes: tuple[int, ...], stores: Sequence[tuple[int, TensorInfo, Walk]], *kept: int) -> Problem:
        """The nodes of `kept` are the program's last results, and have no output."""
        roots = [*(node for node, _, _ in stores), *kept]
        operands, scalars, steps = [], [], []
        place = {number: index for index, number in enumerate(self._beneath(*roots))}
        for node in (self._nodes[number] for number in place):
            step = replace(node.step, sources=tuple(place[source] for source in node.step.sources))
            if node.chain:
                if isinstance(found := _input(node, sizes), bool):
                    step = Step("constant", step.dtype, (), repr(found))
                else:
                    operands.append(found)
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
        sizes = views.common_sizes([store], self.walks(node))
        whole = [
            (load.step.detail, number, walk)
            for number in self._beneath(node)
            if (load := self._nodes[number]).chain and load.step.detail != NO_TENSOR
            if views.fits(walk := views.walk_along(load.chain[0].digits), sizes) and all(stride for _, stride in walk)
        ]
        strides, stored = (views.strides_over(walk, sizes) for walk in (min(whole)[2] if whole else store, store))
        dims = sorted(range(len(sizes)), key=lambda dim: -abs(strides[dim]))
        store = views.walk_of([sizes[dim] for dim in dims], [stored[dim] for dim in dims])
        return self.permute(Value(node, sizes), dims).node, store

    def _loaded(self, node: _Node, stages: Sequence[Stage]) -> int:
        chain = joined(stages)
        if chain is None or (node.step.detail == NO_TENSOR and not chain[-1].is_partial):
            return self.constant(chain is not None, node.step.dtype).node
        return self._add(replace(node, chain=chain))

    def _add(self, node: _Node) -> int:
        if node.step.op == "where" and (condition := self._nodes[node.step.sources[0]].step).op == "constant":
            chosen = node.step.sources[1 if condition.number else 2]
            if self._nodes[chosen].step.dtype == node.step.dtype:
                return chosen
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
        if len(done) > MAX_STEPS:
            raise Unsupported(f"it computes values for several places, in more than the {MAX_STEPS} steps of a kernel")
        return list(done)


def _member(position: int, tensor: TensorInfo, start: int) -> Member:
    return Member(position, start, span(tensor.sizes, tensor.strides), tensor.dtype)


def _input(node: _Node, sizes: tuple[int, ...]) -> Operand | bool:
    """Or the constant that it comes to: whether all its elements are inside."""
    (first, *later), position, dtype = node.chain, int(node.step.detail), node.step.dtype
    walk, is_mask = views.walk_along(first.digits), position == NO_TENSOR
    if not later and not node.table and views.fits(walk, sizes) and all(stride >= 0 for _, stride in walk):
        strides, start = views.strides_over(walk, sizes), first.start
    elif (window := window_of(node.chain, sizes, is_mask, node.table)) is None or (is_mask and not window.bounds):
        return window is not None
    elif window.bounds or window.choices or any(stride < 0 for stride in window.address.factors):
        # An axis that only its bounds have, as that of a stack, counts as the outermost.
        steps = enumerate(zip(window.usual_steps(), dense_strides(sizes), strict=True))
        strides = tuple(step or dense * window.span * bool(window.tests_along(axis)) for axis, (step, dense) in steps)
        role: Role = "mask" if is_mask else "values"
        return Operand(False, position, dtype, strides, node.alignment, role=role, window=window)
    else:
        strides, start = window.address
    offset = start * ITEMSIZES[dtype]
    return Operand(False, position, dtype, strides, gcd(node.alignment, offset), offset)
