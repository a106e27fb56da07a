"""A fusion's graph and one call's arguments -> the Problem, and the outputs to allocate."""

from collections.abc import Sequence
from typing import Any

from tma_transpose.errors import InputMismatch, Unsupported
from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Scalar, dense_strides, overlaps_itself
from tma_transpose.nvfuser.formulas import evaluate
from tma_transpose.nvfuser.graph import FusionGraph, FusionOp, Output
from tma_transpose.nvfuser.inputs import Argument, bind
from tma_transpose.nvfuser.layouts import output_orders
from tma_transpose.nvfuser.moves import EMPTY, moved
from tma_transpose.planning.sides import is_transpose


def analyze_fusion(graph: FusionGraph, arguments: Sequence[Argument]) -> Analysis:
    """It stands in for stock `execute`: the same layouts, and transposes only."""
    if len(arguments) != len(graph.inputs):
        raise InputMismatch(f"the fusion takes {len(graph.inputs)} inputs, and got {len(arguments)}")
    expressions, numbers = Expressions(), dict[str, Any]()
    values = {name: expressions.constant(*constant) for name, constant in graph.constants.items()}
    for position, (declared, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
        values[declared.name] = bind(expressions, position, declared, argument, numbers)
    for name in numbers.keys() - values.keys():
        values[name] = expressions.scalar(Scalar("int64", None, numbers[name]))
    if any(isinstance(argument, TensorInfo) and 0 in argument.sizes for argument in arguments):
        raise Unsupported(EMPTY)
    for operation in graph.operations:
        values[operation.result] = _evaluate(expressions, operation, values, numbers)

    computed = [values[output.name] for output in graph.outputs]
    if not all(expressions.walks(value.node) for value in computed):
        raise Unsupported("an output depends on no tensor input")
    outputs = zip(graph.outputs, computed, output_orders(graph, arguments), strict=True)
    results = [_result(output, value, order, arguments) for output, value, order in outputs]
    stores = [place for place, result in enumerate(results) if not result.amax_dtype]
    amaxes = [place for place, result in enumerate(results) if result.amax_dtype]
    if not stores:
        raise Unsupported("it has a reduction, and no transposed output beside it")
    stored = [(computed[place], results[place].tensor) for place in stores]
    measured = [computed[place] for place in amaxes]
    problem = expressions.problem(stored, measured)
    places = stores + amaxes  # as the problem has them
    analysis = Analysis(problem, tuple(results[p] for p in places), tuple(map(places.index, range(len(places)))))
    _refuse_views(analysis)
    _require_a_transpose(analysis)
    return analysis


def _result(output: Output, value: Value, order: list[int] | None, arguments: Sequence[Argument]) -> Result:
    if output.amax_shape is not None:
        return Result(TensorInfo(output.amax_shape, output.amax_shape, "float32"), amax_dtype=output.dtype)
    if output.overwrites is not None:
        tensor = _overwritten(arguments[output.overwrites], value, output.dtype)
    else:
        tensor = TensorInfo(value.shape, dense_strides(value.shape, order), output.dtype)
    return Result(tensor, output.overwrites, output.is_returned)


def _require_a_transpose(analysis: Analysis) -> None:
    """Stock nvFuser races on any reordering in place, so those are ours even when the innermost axis stays."""
    problem = analysis.problem
    in_place = [operand for operand in problem.outputs if analysis.results[operand.position].overwrites is not None]
    reorders = any(i.is_tiled and i.axes_inside_out != o.axes_inside_out for i in problem.inputs for o in in_place)
    if not is_transpose(problem) and not reorders:
        raise Unsupported("it is not a transpose: all its tensors have one innermost axis. Is a stride_order missing?")


def _evaluate(expressions: Expressions, op: FusionOp, values: dict[str, Value], numbers: dict[str, Any]) -> Value:
    if missing := [name for name in op.sources if name not in values]:
        raise Unsupported(f"it uses {missing[0]}, which is not computed from its inputs")
    sources = [values[name] for name in op.sources]
    if op.op == "cast":
        return expressions.cast(sources[0], op.dtype)
    if op.kind == "pointwise":
        return expressions.apply(op.op, sources, op.dtype, _broadcast_shape(op, sources))
    return moved(expressions, op, sources, [evaluate(formula, numbers) for formula in op.detail])


def _broadcast_shape(op: FusionOp, sources: list[Value]) -> tuple[int, ...]:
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


def _refuse_views(analysis: Analysis) -> None:
    """Stock nvFuser returns these with no kernel."""
    problem = analysis.problem
    loads = [(index, problem.inputs[int(s.detail)]) for index, s in enumerate(problem.program.steps) if s.op == "load"]
    held = [(index, operand.strides) for index, operand in loads if not operand.window]  # a set would fix symbols
    for step, operand in zip(problem.program.results, problem.outputs, strict=True):
        is_new = analysis.results[operand.position].overwrites is None and operand.role != "amax"
        if is_new and (step, operand.strides) in held:
            raise Unsupported("an output is a view of an input or of another output, and needs no kernel")
        held.append((step, operand.strides))
