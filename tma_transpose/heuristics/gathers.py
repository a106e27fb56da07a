"""Transposes of 2-byte elements whose loads follow stages. The figures are shares of copy speed on an H200.

Wider elements leave time for their stages, and single bytes need wide sub-tiles, so both lose by these rules.
"""

from tma_transpose.heuristics.memory import is_small
from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.symbols import gcd
from tma_transpose.planning.gpu import VECTOR_BYTES, WARP, Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.sides import is_crossing

SIDE, THREAD_ELEMENTS, LANES = 32, 8, 8


def gathers_each_element(problem: Problem) -> bool:
    """Its stores are then the lesser work, and a trip through shared memory mostly costs a few points."""
    tiled = [operand for operand in problem.inputs if operand.is_tiled]
    return bool(tiled) and all(_is_gathered(o) and problem.vector_of(o, o.axes_inside_out[0], 2) == 1 for o in tiled)


def with_square_tile(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    """For the `registers` method on an arranged problem, where the caller has shaped nothing.

    Many light threads gain up to 30 points over the few that suit plain strides, unless they load vectors from L2.
    """
    is_gathered = any(_is_gathered(operand) and operand.is_tiled and is_crossing(operand) for operand in problem.inputs)
    rows, columns = problem.sizes[-2:]
    if not is_gathered or min(rows, columns) < SIDE or (is_small(problem, gpu) and not gathers_each_element(problem)):
        return params
    width = gcd(rows, 4 if columns % 2 else 2)
    chunk = gcd(columns, THREAD_ELEMENTS // width, VECTOR_BYTES // problem.outputs[0].itemsize)
    shaped = {
        "tile_size1": SIDE,
        "tile_size2": SIDE,
        "elements_per_chunk": chunk,
        "sub_tile_width": width,
        "lanes_along_free_side": WARP if width == 4 else min(LANES, SIDE // chunk),
        "chunks_per_thread": THREAD_ELEMENTS // chunk,
    }
    return params if params.given().keys() & shaped.keys() else params.filled(**shaped)


def _is_gathered(operand: Operand) -> bool:
    return bool(operand.stages) and operand.itemsize == 2
