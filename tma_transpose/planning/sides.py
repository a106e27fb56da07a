"""Which two axes a transpose tiles, and which operands lie along each."""

from collections.abc import Sequence
from dataclasses import dataclass

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.planning.gpu import VECTOR_BYTES, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.tensor_map import map_of, violations


@dataclass(frozen=True)
class Group:
    """The operands that share an innermost axis."""

    axis: int
    inputs: int
    outputs: int


def layout_groups(problem: Problem) -> list[Group]:
    """The one or two groups that shape the tile, the smaller first. Of equals, the one with fewer outputs."""
    counted = [operand for operand in problem.operands if operand.is_tiled]
    first = problem.outputs[0].axes_inside_out[0]
    if all(operand.inner_axis == first for operand in counted):
        # A matrix that is only broadcast over a batch still has to be transposed.
        counted = [operand for operand in problem.operands if operand.strides[first] and operand.role != "mask"]
    groups = []
    for axis in sorted({operand.axes_inside_out[0] for operand in counted}):
        outputs = [operand.is_output for operand in counted if operand.inner_axis == axis]
        groups.append(Group(axis, outputs.count(False), outputs.count(True)))
    groups.sort(key=lambda group: (group.axis != first, -group.inputs - group.outputs))
    return sorted(groups[:2], key=lambda group: (group.inputs + group.outputs, group.outputs))


def is_transpose(problem: Problem) -> bool:
    return len(layout_groups(problem)) == 2


def arranged(problem: Problem, params: TransposeParams) -> Problem:
    """The problem over [batch axes..., swizzled axis, free axis]."""
    if len(problem.sizes) == 1:
        return problem.with_axes([(0, 1, problem.sizes[0]), (0, problem.sizes[0], 1)])
    groups = layout_groups(problem)
    if len(groups) == 1 or params.method == "registers":
        free, swizzled = problem.outputs[0].axes_inside_out[:2]
        swizzled = next((group.axis for group in groups if group.axis != free), swizzled)
    else:
        crossing = [group for group in groups if (group.outputs if params.is_output_smem_transpose else group.inputs)]
        if not crossing:
            raise InvalidParams("is_output_smem_transpose=False, but no input is tiled. Set it to True.")
        swizzled = crossing[0].axis
        (free,) = (group.axis for group in groups if group.axis != swizzled)
    return problem.reordered([*(a for a in range(len(problem.sizes)) if a not in (swizzled, free)), swizzled, free])


def along_output(problem: Problem) -> Problem:
    """Arranged with the first output's innermost axis as the free one, whatever the method will be."""
    return arranged(problem, TransposeParams(method="registers"))


def repeats_first(problem: Problem, gpu: Gpu, axes: Sequence[int]) -> list[int]:
    """An order for the blocks. Those that read the same part of a large input run together, while L2 has it."""
    largest = max(problem.inputs, key=problem.bytes_of, default=problem.outputs[0])
    steps = largest.window.usual_steps() if largest.window else largest.strides
    is_large = problem.bytes_of(largest) > gpu.l2_bytes // 4
    return sorted(axes, key=lambda axis: not (is_large and steps[axis] == 0))


def matrices_of(problem: Problem) -> list[Operand]:
    """The tensors of an arranged problem that span both axes of a tile, even if they repeat along others."""
    return [operand for operand in problem.operands if all(operand.strides[-2:]) and operand.role != "mask"]


def is_crossing(operand: Operand) -> bool:
    """Whether an operand of an arranged problem lies along the swizzled axis."""
    swizzled, free = operand.strides[-2:]
    return swizzled != 0 and (free == 0 or swizzled < free)


def map_axes(operand: Operand) -> list[int]:
    """An arranged operand's axes in its tensor map's order: its own tile axis, the other, then the batch."""
    free, swizzled, *batch = reversed(range(len(operand.strides)))
    return [swizzled, free, *batch] if is_crossing(operand) else [free, swizzled, *batch]


def tma_obstacle(problem: Problem, operand: Operand, gpu: Gpu) -> str | None:
    """Why TMA cannot move an operand of an arranged problem, whatever the tile."""
    if operand.window:
        return f"{operand.name}: it is padded or rearranged in a way that strides cannot describe"
    if not operand.is_tiled:
        return f"{operand.name}: it is broadcast, and a TMA box would fill the repeats with zeros"
    narrowest = map_of(operand, problem.sizes, map_axes(operand), [max(VECTOR_BYTES // operand.itemsize, 1)])
    return next(iter(violations(narrowest, gpu)), None)


def moves_by_tma(problem: Problem, operand: Operand, params: TransposeParams, gpu: Gpu) -> bool:
    if not operand.is_output:
        wanted = params.use_tma_load
    else:
        # Beside a transposed output, the others gain nothing from a trip through shared memory.
        wanted = params.use_tma_store and (is_crossing(operand) or not params.is_output_smem_transpose)
    return bool(wanted) and tma_obstacle(problem, operand, gpu) is None


def transposing_operands(problem: Problem, params: TransposeParams) -> list[Operand]:
    """The store list of an output-side transpose, or the load list of an input-side one."""
    side = problem.outputs if params.is_output_smem_transpose else problem.inputs
    return [operand for operand in side if is_crossing(operand)]
