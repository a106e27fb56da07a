"""An outline -> the Analysis of one kernel. Each operation's result is rounded to its dtype, as eager's is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis, Result, amax_result
from tma_transpose.ir.dtypes import CARRIERS, DTYPES, widened
from tma_transpose.ir.expressions import ZEROS, Expressions, Load, TensorInfo, Value
from tma_transpose.ir.operations import result_dtype
from tma_transpose.ir.problem import MAX_OPERATIONS, Scalar, overlaps_itself
from tma_transpose.ir.quantization import analyze_quantize
from tma_transpose.ir.recipes import Recipe
from tma_transpose.ir.stages import folding, reading, writing
from tma_transpose.ir.symbols import gcd
from tma_transpose.ir.windows import MAX_ALIGNMENT
from tma_transpose.pytorch.fusing.recording.derivatives import DERIVATIVES
from tma_transpose.pytorch.fusing.recording.nodes import Node
from tma_transpose.pytorch.fusing.recording.numbers import ARITHMETIC, Late, converted, then
from tma_transpose.pytorch.fusing.recording.outline import Forms, Given, Numbers, nodes_of
from tma_transpose.pytorch.fusing.recording.pointwise import CONDITIONS, DIVISIONS, ROUND_NUMBERS, SPELLINGS
from tma_transpose.runtime.signature import dtype_name

POINTWISE = SPELLINGS | DERIVATIVES
MOST_EXACT_IN_HALVES = 256
FROM_MEMORY = "table", "gather"  # their sources are loads, of which they take the addresses


def translate(numbers: tuple[Numbers, Numbers], forms: Forms) -> Analysis:
    """Of an outline, from its sizes and steps. Its `arguments` are numbers, Givens and Lates, whatever the sizes."""
    return Translation(nodes_of(forms, *numbers)).analysis


class Translation:
    """Numbers are arguments, so that their values never shape a kernel. Only a pad of zeros has its own."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        plain, amaxes, quantized = ([n for n in nodes if n.name == name] for name in ("store", "amax", "quantize"))
        used, measured = nodes[: len(nodes) - len(plain) - len(amaxes)], [amax.args[0] for amax in amaxes]
        if quantized and (quantized[1:] or measured or any(store.args[2:] for store in plain)):
            raise Unsupported("beside `quantize`, a kernel takes no amax and writes no input")
        if (operations := sum(node.name in POINTWISE for node in used)) > MAX_OPERATIONS:
            raise Unsupported(f"it has {operations} operations, and the limit is {MAX_OPERATIONS}")
        self.device, self._arguments = (plain or quantized)[0].device, list[Any]()
        self._expressions, self._values, self._positions = Expressions(), dict[Node, Value](), dict[Given, int]()
        self._is_copy = not amaxes and all(node.name == "load" or _is_plain_move(node) for node in used)
        self._only_adds = all(node.name in ("load", *FROM_MEMORY, "move", "store", "add", "gelu") for node in nodes)
        in_tables = {load for node in used if node.name in FROM_MEMORY for load in node.sources}
        for node in (n for n in used if n.name != "quantize" and not _holds_a_number(n) and n not in in_tables):
            self._value(node)  # sources first, so that it never goes deep
        results, stores = list[Result](), list[tuple[Value, TensorInfo]]()
        for store in plain:
            node, (sizes, strides, start), *target = store.args
            if overlaps_itself(sizes, strides):
                raise Unsupported("a result overlaps itself")
            alignment = gcd(target[0].alignment, start * store.dtype.itemsize) if target else MAX_ALIGNMENT
            tensor = TensorInfo(sizes, strides, dtype_name(store.dtype), alignment)
            results.append(Result(tensor, self._argument(target[0]), is_returned=False) if target else Result(tensor))
            stores.append((self._value(node), replace(tensor, dtype=self._dtype(node.dtype))))
        if quantized:
            analysis = self._quantize(stores, *quantized[0].args)
        else:
            results += (amax_result(self._argument(amax.args[1])) for amax in amaxes)
            analysis = Analysis(self._expressions.problem(stores, list(map(self._value, measured))), tuple(results))
        self.analysis = replace(analysis, arguments=tuple(self._arguments))

    def _quantize(
        self, others: Sequence[tuple[Value, TensorInfo]], x: Node, floor: float, recipe: Recipe, *offsets: Any
    ) -> Analysis:
        groups = (
            (self._argument(offsets[0]), TensorInfo(offsets[1].sizes, offsets[1].strides, "int32")) if offsets else None
        )
        return analyze_quantize(self._expressions, self._value(x), recipe, self._argument(floor), groups, others=others)

    def _argument(self, item: Any) -> int:
        self._arguments.append(item)
        return len(self._arguments) - 1

    def _dtype(self, dtype: torch.dtype) -> str:
        if self._is_copy:
            return CARRIERS[dtype.itemsize]
        if dtype_name(dtype) not in DTYPES:
            raise Unsupported(f"it computes with {dtype}, which can only be copied")
        return dtype_name(dtype)

    def _held(self, dtype: torch.dtype) -> str:
        """For a value that is only passed on. An fp8 infinity would saturate on its way back from float32."""
        return self._dtype(dtype) if dtype.itemsize == 1 else widened(self._dtype(dtype))

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._expressions.cast(self._translate(node), self._dtype(node.dtype))
        return self._values[node]

    def _translate(self, node: Node) -> Value:
        if node.name == "load":
            return self._load(node)
        if node.name == "fill":
            return replace(self._scalar(node.args[0], self._held(node.dtype)), shape=node.shape)
        if node.name in POINTWISE:
            return self._compute(node)
        if node.name == "table":
            axis, order, *loads = node.args
            return self._expressions.table(list(map(self._tensor, loads)), axis, order)
        if node.name == "gather":
            return self._expressions.gather(self._tensor(node.args[0]), self._tensor(node.args[1]), node.args[2])
        value = self._value(node.args[0])
        if node.name == "cast":
            return value
        if node.name == "fold":
            (_, _, before), axis, slope = node.args[1:]
            after = node.shape[axis] - value.shape[axis] - before
            return self._expressions.move(value, [folding(value.shape, axis, before, after, slope)], node.shape)
        if node.name == "choice":
            stages = [reading(*node.args[1]), writing(*node.args[2])]
            return self._expressions.choose(stages, value, self._value(node.args[3]))
        _, read, written, is_partial, around = node.args
        stages = [reading(*read), *([replace(writing(*written), is_partial=is_partial)] if written else [])]
        if around is None:
            return self._expressions.move(value, stages, node.shape)
        if around.name == "fill" and repr(around.args[0]) in ZEROS:
            zero = self._expressions.constant(0, self._dtype(around.dtype))
            return self._expressions.place(value, stages, replace(zero, shape=around.shape))
        return self._expressions.place(value, stages, self._value(around))

    def _load(self, node: Node) -> Value:
        memory = node.args[0]
        if (memory.device != self.device or memory.is_number) and not memory.rank and memory.dtype == node.dtype:
            scalar = self._expressions.scalar(Scalar(self._dtype(node.dtype), self._position(memory)), True)
            return replace(scalar, shape=node.shape)
        return self._expressions.load(*self._tensor(node))

    def _tensor(self, load: Node) -> Load:
        if load.name != "load":
            raise Unsupported("it takes the address of a lazily negated or conjugated view")
        memory, (_, strides, start) = load.args
        if memory.device != self.device or memory.is_number:
            raise Unsupported("its tensors are not all on one device")
        if memory.alignment < load.dtype.itemsize:
            raise Unsupported(f"it views a tensor as {load.dtype}, for which that is not aligned")
        return self._position(memory), TensorInfo(load.shape, strides, self._dtype(load.dtype), memory.alignment), start

    def _position(self, memory: Given) -> int:
        if memory not in self._positions:
            self._positions[memory] = self._argument(memory)
        return self._positions[memory]

    def _scalar(self, number: Any, dtype: str) -> Value:
        if type(number) is not Late or dtype not in ("float32", "float64"):  # a launch rounds to those by itself
            number = then(number, partial(converted, dtype=getattr(torch, dtype)))
        return self._expressions.scalar(Scalar(dtype, self._argument(number)))

    def _compute(self, node: Node) -> Value:
        dtype, expressions = node.operand_dtype or node.dtype, self._expressions
        narrow, shape = self._dtype(dtype), node.shape
        working = self._held(dtype) if node.name in CONDITIONS else widened(narrow)
        rounds_numbers = node.name in ROUND_NUMBERS
        takes_numbers = node.name in ARITHMETIC and shape and dtype.is_floating_point

        def operand(place: int, argument: Any) -> Any:
            if not isinstance(argument, Node):
                return argument
            is_on_host = argument.device != node.device
            if is_on_host and argument.name == "fill":
                return argument.args[0]
            if (takes_numbers and _holds_a_number(argument)) or (is_on_host and node.name in DIVISIONS):
                return Late(argument.args[0], (_number_in,))
            value = self._value(argument)
            if CONDITIONS.get(node.name) == place:
                return expressions.cast(value, "bool")
            is_number = argument.device != self.device and not rounds_numbers
            value = value if is_number or argument.dtype == dtype else expressions.cast(value, narrow)
            return expressions.cast(value, working)

        def number(given: Any) -> Value:
            if type(given) is int and abs(given) <= MOST_EXACT_IN_HALVES and narrow in ("float16", "bfloat16"):
                return expressions.cast(self._scalar(given, narrow), working)  # one instruction may then take a pair
            return self._scalar(then(given, partial(converted, dtype=dtype)) if rounds_numbers else given, working)

        def arithmetic(op: str, *operands: Any) -> Value:
            values = [x if isinstance(x, Value) else number(x) for x in operands]
            if op == "narrow":
                return expressions.cast(expressions.cast(values[0], narrow), working)
            return expressions.apply(op, values, result_dtype(op, working), shape)

        vars(arithmetic).update(dtype=dtype, only_adds=self._only_adds)
        keywords = {key: operand(-1, argument) for key, argument in node.kwargs.items()}
        value: Value = POINTWISE[node.name](arithmetic, *(operand(*pair) for pair in enumerate(node.args)), **keywords)
        return expressions.expand(value, shape)


def _holds_a_number(node: Node) -> bool:
    """The host converts it as it does a number, so that both make the same kernel."""
    if node.name != "load" or not (memory := node.args[0]).is_input:
        return False
    return node.device.type == "cpu" and not memory.rank and memory.dtype == node.dtype == torch.float64


def _is_plain_move(node: Node) -> bool:
    return node.name in ("fold", *FROM_MEMORY) or (node.name == "move" and node.args[-1] is None)


def _number_in(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x
