"""An expression and a recipe -> an Analysis, over the axes [batch..., rows, columns]."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from tma_transpose.errors import Unsupported
from tma_transpose.ir import views
from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.expressions import Expressions, TensorInfo, Value
from tma_transpose.ir.problem import Operand, Role, Scalar, dense_strides
from tma_transpose.ir.recipes import Recipe, Shape


def analyze_quantize(
    expressions: Expressions,
    value: Value,
    recipe: Recipe,
    floor_position: int,
    offsets: tuple[int, TensorInfo] | None = None,
    maxima_positions: Sequence[int] = (),
    others: Sequence[tuple[Value, TensorInfo]] = (),
) -> Analysis:
    """Positions are among the call's inputs. `others` are stored as they are, and come first among the results."""
    if any(prod(other.shape) != prod(value.shape) for other, _ in others):
        raise Unsupported("its other outputs differ in size from what it quantizes, so one loop cannot write them all")
    stores = [(other.node, tensor, views.walk_of(tensor.sizes, tensor.strides)) for other, tensor in others]
    loads = expressions.walks(value.node, *(node for node, _, _ in stores))
    sizes = views.matrix_sizes([walk for _, _, walk in stores], loads, value.shape)
    problem = expressions.over_axes(sizes, stores, value.node)
    inputs, outputs = problem.inputs, problem.outputs
    groups = None if offsets is None else offsets[1].sizes[0]

    def stored(role: Role, is_output: bool, position: int, shape: Shape, dtype: str) -> Operand:
        """Over the problem's batch axes. With offsets there is one, which counts groups where scales have them."""
        own = (*(sizes[:-2] if groups is None else (prod(shape[:-2]),)), *shape[-2:])
        strides = tuple(stride * (size > 1) for size, stride in zip(own, dense_strides(own), strict=True))
        operand = Operand(is_output, position, dtype, strides, role=role, sizes=own)
        if role == "scales" and recipe.has_column_major_scales:
            return replace(operand, sizes=(*own[:-2], *own[:-3:-1]), strides=(*strides[:-2], *strides[:-3:-1]))
        return operand

    if offsets is not None:
        position, (size,), (stride,) = offsets[0], offsets[1].sizes, offsets[1].strides
        inputs.append(Operand(False, position, "int32", (stride, 0, 0), 4, role="offsets", sizes=(size, 1, 1)))
    results = [Result(tensor) for _, tensor in others]
    maxima = recipe.maxima(value.shape, groups)
    written: list[tuple[Role, tuple[Shape, str]]] = []
    if recipe.phase != "measure":
        written += (("scales" if n % 2 else "data", one) for n, one in enumerate(recipe.results(value.shape, groups)))
    if recipe.phase == "cast":
        inputs += (stored("maxima", False, at, *one) for at, one in zip(maxima_positions, maxima, strict=True))
    else:
        written += (("maxima", one) for one in maxima)
    for role, (shape, dtype) in written:
        outputs.append(stored(role, True, len(results), shape, dtype))
        is_scratch = role == "maxima" and recipe.phase == "all"
        results.append(Result(TensorInfo(shape, dense_strides(shape), dtype), is_returned=not is_scratch))
    if recipe.gap and recipe.transposed[-1]:
        place = max(place for place, output in enumerate(outputs) if output.role == "data")
        outputs[place] = replace(outputs[place], strides=(recipe.gap, *outputs[place].strides[1:]))
    scalars = (*problem.scalars, Scalar("float32", floor_position))
    return Analysis(replace(problem, operands=(*inputs, *outputs), scalars=scalars, recipe=recipe), tuple(results))
