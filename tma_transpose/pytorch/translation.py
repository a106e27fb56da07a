"""Traced ATen operations -> an Analysis, with eager's dtypes and strides.

Half and fp8 values are held in float32, and rounded only for a result, a cast or a step function.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis, Result, amax_result
from tma_transpose.ir.dtypes import CARRIERS, DTYPES, widened
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.operations import result_dtype
from tma_transpose.ir.problem import MAX_OPERANDS, MAX_OPERATIONS, Scalar, overlaps_itself
from tma_transpose.ir.quantization import analyze_quantize
from tma_transpose.ir.recipes import Recipe
from tma_transpose.pytorch.nodes import FILLS, SLICES, VIEWS, Node, beneath, root_of
from tma_transpose.pytorch.numbers import check_numbers, converted
from tma_transpose.pytorch.pointwise import CONDITIONS, ROUND_NUMBERS, SPELLINGS, TESTS
from tma_transpose.runtime.signature import dtype_name, info_of


class Translation:
    """`arguments` has, for each argument of the kernel, a number, or a tuple: a traced input's position, and
    the fake view to take of it, if any.

    Numbers are arguments, so that their values never shape a kernel.
    """

    def __init__(
        self, nodes: Mapping[int, Node], outputs: Sequence[Tensor], amaxes: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> None:
        """The results of a `quantize` come last among the outputs, all of them."""
        measured = [x for _, x in amaxes]
        used = beneath(nodes, [*outputs, *measured])
        _check_length(used, outputs)
        self.device, self.arguments = _device_of(used, outputs), list[Any]()
        self._expressions, self._values = Expressions(), dict[int, Value]()
        self._is_copy = not amaxes and all(node.name in (*VIEWS, "input") for node in used)
        stepped = (source for node in used if node.is_step_function for source in node.sources)
        exact = {id(node.tensor) for node in beneath(nodes, [*stepped, *measured])}
        quantized = [node for node in used if node.name == "quantize"]
        _check_quantize_is_last(used, quantized, measured)
        for node in (node for node in used if node.name != "quantize"):
            value = self._translate(node)
            self._values[id(node.tensor)] = self._narrowed(value, node.tensor) if id(node.tensor) in exact else value
        outputs = outputs[: len(outputs) - len(quantized)]
        if any(overlaps_itself(output.shape, output.stride()) for output in outputs):
            raise Unsupported("a result is an expanded view")
        results = [Result(TensorInfo(tuple(x.shape), x.stride(), dtype_name(x.dtype))) for x in outputs]
        stores = [
            (self._narrowed(self._values[id(x)], x), replace(result.tensor, dtype=self._dtype(x.dtype)))
            for x, result in zip(outputs, results, strict=True)
        ]
        if quantized:
            self.analysis = self._quantize(nodes, quantized[0], stores)
            return
        results += (amax_result(self._cell(nodes, cell, used)) for cell, _ in amaxes)
        problem = self._expressions.problem(stores, [self._values[id(x)] for x in measured])
        self.analysis = Analysis(problem, tuple(results))

    def _quantize(self, nodes: Mapping[int, Node], node: Node, others: Sequence[tuple[Value, TensorInfo]]) -> Analysis:
        x, floor, offsets, _, *fields = node.args
        groups = None
        if offsets is not None:
            if (key := nodes[id(offsets)].signature) is None:
                raise Unsupported("it computes the offsets of `quantize`; pass them as an argument instead")
            groups = self._argument((nodes[id(offsets)].position,)), info_of(key)
        value = self._values[id(x)]
        return analyze_quantize(self._expressions, value, Recipe(*fields), self._argument(floor), groups, others=others)

    def _cell(self, nodes: Mapping[int, Node], cell: Tensor, used: Sequence[Node]) -> int:
        """A cell may be a view of an input, such as one place in a history."""
        root = root_of(nodes, cell)
        if root.op is not None or any(node is root for node in used):
            raise Unsupported(
                "it computes with the tensor that holds its amax; pass the cell as an argument of its own"
            )
        return self._argument((root.position, cell))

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
        dtype, position = self._dtype(node.tensor.dtype), self._argument((node.position,))
        if node.tensor.device != self.device:
            return self._expressions.scalar(Scalar(dtype, position), is_cpu_tensor=True)
        return self._expressions.load(position, replace(info_of(node.signature), dtype=dtype))

    def _scalar(self, number: Any, dtype: str) -> Value:
        return self._expressions.scalar(Scalar(dtype, self._argument(converted(number, getattr(torch, dtype)))))

    def _view(self, node: Node, value: Value) -> Value:
        dims, wanted = list(range(len(value.shape))), tuple(node.tensor.shape)
        if node.name == "expand":
            return self._expressions.expand(value, wanted)
        if node.name in SLICES:
            value = self._expressions.slice(value, *node.kept())
        elif node.name == "permute":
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


def _check_quantize_is_last(used: Sequence[Node], quantized: Sequence[Node], measured: Sequence[Tensor]) -> None:
    results = {id(node.tensor) for node in quantized}
    if any(id(source) in results for node in used for source in node.sources):
        raise Unsupported("it computes with a result of `quantize`, which can only end a fused function")
    if len({id(node.results) for node in quantized}) + bool(measured) > 1:
        raise Unsupported("it quantizes more than once, and one kernel does so once")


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
