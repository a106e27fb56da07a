"""A fusion's graph and one call's arguments -> the Problem, and the outputs to allocate."""

from collections.abc import Sequence
from math import prod
from numbers import Complex, Integral, Real
from string import digits
from typing import Any

from tma_transpose.errors import InputMismatch, Unsupported
from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Problem, Scalar, dense_strides, overlaps_itself
from tma_transpose.ir.views import NOT_A_RELABELLING
from tma_transpose.nvfuser.formulas import evaluate
from tma_transpose.nvfuser.graph import Graph, Input, Operation
from tma_transpose.nvfuser.layouts import output_orders
from tma_transpose.planning.sides import is_transpose

Argument = TensorInfo | complex
SCALAR_KINDS: dict[str, type] = {"bool": bool, "int": Integral, "uint": Integral, "complex": Complex}


def analyze_fusion(graph: Graph, arguments: Sequence[Argument]) -> Analysis:
    """It stands in for stock `execute`: the same layouts, and transposes only."""
    if len(arguments) != len(graph.inputs):
        raise InputMismatch(f"the fusion takes {len(graph.inputs)} inputs, and got {len(arguments)}")
    expressions, numbers = Expressions(), dict[str, Any]()
    values = {name: expressions.constant(*constant) for name, constant in graph.constants.items()}
    for position, (declared, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
        values[declared.name] = _bind(expressions, position, declared, argument, numbers)
    for name in numbers.keys() - values.keys():
        values[name] = expressions.scalar(Scalar("int64", None, numbers[name]))
    if any(isinstance(argument, TensorInfo) and 0 in argument.sizes for argument in arguments):
        raise Unsupported("a tensor is empty, so there is nothing to launch")
    for operation in graph.operations:
        values[operation.result] = _evaluate(expressions, operation, values, numbers)

    stored = [values[output.name] for output in graph.outputs]
    if not all(expressions.walks(value.node) for value in stored):
        raise Unsupported("an output depends on no tensor input")
    layouts = [dense_strides(v.shape, o) for v, o in zip(stored, output_orders(graph, arguments), strict=True)]
    results = []
    for output, value, layout in zip(graph.outputs, stored, layouts, strict=True):
        tensor = TensorInfo(value.shape, layout, output.dtype)
        if output.overwrites is not None:
            tensor = _overwritten(arguments[output.overwrites], value, output.dtype)
        results.append(Result(tensor, output.overwrites, output.is_returned))
    problem = expressions.problem([(value, result.tensor) for value, result in zip(stored, results, strict=True)])
    if any(operand.stages for operand in problem.operands):
        raise Unsupported(NOT_A_RELABELLING)
    _refuse_views(problem, graph)
    # Stock nvFuser races on any reordering in place, so those are ours even when the innermost axis stays.
    in_place = [operand for operand in problem.outputs if results[operand.position].overwrites is not None]
    reorders = any(i.is_tiled and i.axes_inside_out != o.axes_inside_out for i in problem.inputs for o in in_place)
    if not is_transpose(problem) and not reorders:
        raise Unsupported("it is not a transpose: all its tiled tensors have the same innermost axis")
    return Analysis(problem, tuple(results))


def _bind(
    expressions: Expressions, position: int, declared: Input, argument: Argument, numbers: dict[str, Any]
) -> Value:
    if not declared.is_tensor:
        if not isinstance(argument, SCALAR_KINDS.get(declared.dtype.rstrip(digits), Real)):
            raise InputMismatch(f"input {position} is declared as a {declared.dtype} scalar, and got {argument!r}")
        numbers[declared.name] = argument
        return expressions.scalar(Scalar(declared.dtype, position))
    if not isinstance(argument, TensorInfo):
        raise InputMismatch(f"input {position} is declared as a tensor, and got {argument!r}")
    if (argument.dtype, len(argument.sizes)) != (declared.dtype, len(declared.sizes)):
        raise InputMismatch(
            f"input {position} is declared as {declared.dtype} with {len(declared.sizes)} axes, "
            f"and got {argument.dtype} with {len(argument.sizes)}"
        )
    for axis, (size, actual) in enumerate(zip(declared.sizes, argument.sizes, strict=True)):
        expected = numbers.setdefault(size[1], actual) if isinstance(size, list) else size
        if expected != actual:
            raise InputMismatch(f"axis {axis} of input {position} is declared with size {expected}, and has {actual}")
    _check_strides(position, declared, argument)
    if declared.is_cpu:
        return expressions.scalar(Scalar(declared.dtype, position), is_cpu_tensor=True)
    return expressions.load(position, argument)


def _check_strides(position: int, declared: Input, tensor: TensorInfo) -> None:
    expected = dict.fromkeys(declared.expanded_axes, 0)
    inside = 1
    for axis, is_contiguous in reversed(declared.contiguity):
        if is_contiguous:
            expected[axis] = inside
        inside = expected.get(axis, tensor.strides[axis]) * tensor.sizes[axis]
    for axis, stride in expected.items():
        if tensor.sizes[axis] > 1 and tensor.strides[axis] != stride and 0 not in tensor.sizes:
            raise InputMismatch(
                f"input {position} has strides {tensor.strides}, and its declared contiguity needs {stride} "
                f"on axis {axis}"
            )


def _evaluate(expressions: Expressions, op: Operation, values: dict[str, Value], numbers: dict[str, Any]) -> Value:
    if missing := [name for name in op.sources if name not in values]:
        raise Unsupported(f"it uses {missing[0]}, which is not computed from its inputs")
    sources = [values[name] for name in op.sources]
    value, shape = sources[0], sources[0].shape
    if op.op == "cast":
        return expressions.cast(value, op.dtype)
    if op.kind == "pointwise":
        return expressions.apply(op.op, sources, op.dtype, _broadcast_shape(op, sources))
    if op.kind == "permute":
        return expressions.permute(value, op.detail)
    if op.kind == "broadcast":
        kept = iter(shape)
        wanted = tuple(1 if is_added else next(kept) for is_added in op.detail)
    elif op.kind == "squeeze":
        wanted = tuple(size for size, is_removed in zip(shape, op.detail, strict=True) if not is_removed)
    else:
        wanted = tuple(evaluate(size, numbers) for size in op.detail)
    if op.kind == "expand":
        if min(wanted) > 0 and all(size in (1, wider) for size, wider in zip(shape, wanted, strict=True)):
            return expressions.expand(value, wanted)
    elif prod(wanted) == prod(shape) and min(wanted, default=1) > 0:
        return Value(value.node, wanted)
    raise InputMismatch(f"a tensor of shape {shape} cannot {op.kind} to {wanted}")


def _broadcast_shape(op: Operation, sources: list[Value]) -> tuple[int, ...]:
    shapes = [source.shape for source in sources if source.shape]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    for source, stretchy in zip(sources, op.broadcastable, strict=True):
        for size, wanted, may_stretch in zip(source.shape, shape, stretchy, strict=False):
            if size != wanted and not (size == 1 and may_stretch):
                raise InputMismatch(f"`{op.op}` gets shapes that do not match: {', '.join(map(str, shapes))}")
    return shape


def _overwritten(target: Argument, value: Value, dtype: str) -> TensorInfo:
    assert isinstance(target, TensorInfo)
    if (target.sizes, target.dtype) != (value.shape, dtype):
        raise InputMismatch(f"a {dtype} result of shape {value.shape} overwrites a {target.dtype} of {target.sizes}")
    if overlaps_itself(target.sizes, target.strides):
        raise InputMismatch(f"a result overwrites an input whose strides {target.strides} overlap")
    return target


def _refuse_views(problem: Problem, graph: Graph) -> None:
    """Stock nvFuser returns these with no kernel."""
    steps = problem.program.steps
    held = {(index, problem.inputs[int(s.detail)].strides) for index, s in enumerate(steps) if s.op == "load"}
    for result, operand in zip(problem.program.results, problem.outputs, strict=True):
        if graph.outputs[operand.position].overwrites is None and (result, operand.strides) in held:
            raise Unsupported(f"{operand.name} is a view of an input or of another output, and needs no kernel")
        held.add((result, operand.strides))
