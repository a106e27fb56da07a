"""Recorded values -> the Analysis of one kernel.

Half and fp8 values are held in float32, and rounded only for a result, a cast, a join or a step function.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis, Result, amax_result
from tma_transpose.ir.dtypes import CARRIERS, DTYPES, widened
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.operations import result_dtype
from tma_transpose.ir.problem import MAX_OPERATIONS, Scalar, overlaps_itself
from tma_transpose.ir.quantization import analyze_quantize
from tma_transpose.pytorch.fusing.derivatives import DERIVATIVES
from tma_transpose.pytorch.fusing.nodes import Memory, Node, Source, beneath
from tma_transpose.pytorch.fusing.numbers import ARITHMETIC, converted
from tma_transpose.pytorch.fusing.pointwise import CONDITIONS, ROUND_NUMBERS, SPELLINGS, STEP_FUNCTIONS
from tma_transpose.runtime.signature import dtype_name

POINTWISE = SPELLINGS | DERIVATIVES


@dataclass(frozen=True, eq=False)
class Amax:
    cell: Source
    value: Node


class Translation:
    """`arguments` has a number or a Source for each argument of the kernel.

    Numbers are arguments, so that their values never shape a kernel.
    """

    def __init__(self, outputs: Sequence[Memory], amaxes: Sequence[Amax] = ()) -> None:
        """The results of a `quantize` come last among the outputs, all of them."""
        plain = [(m.value, m.layout) for m in outputs if m.value is not None and m.value.name != "quantize"]
        measured = [amax.value for amax in amaxes]
        used = beneath([*(memory.value for memory in outputs if memory.value), *measured])
        quantized = [node for node in used if node.name == "quantize"]
        if len(quantized) + bool(measured) > 1:
            raise Unsupported("it takes an amax beside `quantize`, and one kernel does one of them")
        if (operations := sum(node.name in POINTWISE for node in used)) > MAX_OPERATIONS:
            raise Unsupported(f"it has {operations} operations, and the limit is {MAX_OPERATIONS}")
        self.device, self.arguments = outputs[0].device, list[Any]()
        self._expressions, self._values, self._positions = Expressions(), dict[Node, Value](), dict[Memory, int]()
        self._is_copy = not amaxes and all(node.name in ("load", "move") for node in used)
        self._exact = set(
            beneath([*(source for node in used if _is_step_function(node) for source in node.sources), *measured])
        )
        for node in (node for node in used if node.name != "quantize" and not _holds_a_number(node)):
            self._value(node)  # sources first, so that it never goes deep
        if any(overlaps_itself(layout.shape, layout.stride()) for _, layout in plain):
            raise Unsupported("a result overlaps itself")
        results = [Result(_info(layout)) for _, layout in plain]
        stores = [
            (self._narrowed(self._value(node), node), replace(result.tensor, dtype=self._dtype(node.dtype)))
            for (node, _), result in zip(plain, results, strict=True)
        ]
        if quantized:
            self.analysis = self._quantize(quantized[0], stores)
        else:
            results += (amax_result(self._argument(amax.cell)) for amax in amaxes)
            problem = self._expressions.problem(stores, [self._value(node) for node in measured])
            self.analysis = Analysis(problem, tuple(results))

    def _quantize(self, node: Node, others: Sequence[tuple[Value, TensorInfo]]) -> Analysis:
        x, floor, offsets, recipe, _ = node.args
        groups = None if offsets is None else (self._argument(offsets[0]), _info(offsets[1]))
        return analyze_quantize(self._expressions, self._value(x), recipe, self._argument(floor), groups, others=others)

    def _argument(self, item: Any) -> int:
        self.arguments.append(item)
        return len(self.arguments) - 1

    def _dtype(self, dtype: torch.dtype) -> str:
        if self._is_copy:
            return CARRIERS[dtype.itemsize]
        if dtype_name(dtype) not in DTYPES:
            raise Unsupported(f"it computes with {dtype}, which can only be copied")
        return dtype_name(dtype)

    def _held(self, dtype: torch.dtype) -> str:
        """For a value that is only passed on. An fp8 infinity would saturate on its way back from float32."""
        return self._dtype(dtype) if dtype.itemsize == 1 else widened(self._dtype(dtype))

    def _narrowed(self, value: Value, like: Node) -> Value:
        return self._expressions.cast(value, self._dtype(like.dtype))

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            value = self._translate(node)
            self._values[node] = self._narrowed(value, node) if node in self._exact else value
        return self._values[node]

    def _translate(self, node: Node) -> Value:
        if node.name == "load":
            return self._load(node)
        if node.name == "fill":
            return replace(self._scalar(node.args[0], self._held(node.dtype)), shape=node.shape)
        if node.name in POINTWISE:
            return self._compute(node)
        value = self._value(node.args[0])
        if node.name == "cast":
            return self._narrowed(value, node)
        if node.name == "move":
            return self._expressions.move(value, node.args[1], node.shape)
        around = self._narrowed(self._value(node.args[2]), node)
        return self._expressions.place(self._narrowed(value, node), node.args[1], around)

    def _load(self, node: Node) -> Value:
        (memory, strides, start), dtype = node.args, self._dtype(node.dtype)
        if memory not in self._positions:
            self._positions[memory] = self._argument(Source(memory))
        if memory.device != self.device:
            if memory.layout.dim() or memory.layout.dtype != node.dtype:
                raise Unsupported("its tensors are not all on one device")
            scalar = self._expressions.scalar(Scalar(dtype, self._positions[memory]), is_cpu_tensor=True)
            return replace(scalar, shape=node.shape)
        if memory.alignment < node.dtype.itemsize:
            raise Unsupported(f"it views a tensor as {node.dtype}, for which that is not aligned")
        tensor = TensorInfo(node.shape, strides, dtype, memory.alignment)
        return self._expressions.load(self._positions[memory], tensor, start)

    def _scalar(self, number: Any, dtype: str) -> Value:
        return self._expressions.scalar(Scalar(dtype, self._argument(converted(number, getattr(torch, dtype)))))

    def _compute(self, node: Node) -> Value:
        dtype, expressions = node.operand_dtype or node.dtype, self._expressions
        narrow, shape = self._dtype(dtype), node.shape
        working = self._held(dtype) if node.name in CONDITIONS else widened(narrow)
        rounds_numbers = node.name in ROUND_NUMBERS
        takes_numbers = node.name in (*ARITHMETIC, "rsub") and shape and dtype.is_floating_point

        def operand(place: int, argument: Any) -> Any:
            if not isinstance(argument, Node):
                return argument
            if takes_numbers and _holds_a_number(argument):
                views: Any = *[partial(Tensor.to, dtype=dtype)] * rounds_numbers, Tensor.item
                return expressions.scalar(Scalar(working, self._argument(Source(argument.args[0], views))))
            value = self._value(argument)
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
        value: Value = POINTWISE[node.name](arithmetic, *(operand(*pair) for pair in enumerate(node.args)), **keywords)
        return expressions.expand(value, shape)


def _holds_a_number(node: Node) -> bool:
    """The host converts it as it does a number, so that both make the same kernel."""
    if node.name != "load" or (memory := node.args[0]).position is None:
        return False
    return node.device.type == "cpu" and not memory.layout.dim() and memory.layout.dtype == node.dtype == torch.float64


def _info(layout: Tensor) -> TensorInfo:
    return TensorInfo(tuple(layout.shape), layout.stride(), dtype_name(layout.dtype))


def _is_step_function(node: Node) -> bool:
    rounds = node.name in (*STEP_FUNCTIONS, "quantize") or node.kwargs.get("rounding_mode") is not None
    return rounds or not (node.dtype.is_floating_point or node.dtype.is_complex)
