"""Moves -> the C++ structs that describe how each operand of a program travels."""

from collections.abc import Iterator, Mapping
from functools import reduce

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.problem import Program
from tma_transpose.kernels.program_source import unconverted
from tma_transpose.kernels.source import struct
from tma_transpose.planning.tile_kernel import Move

SHORT_PARAMETER_NUMBERS = 30  # with the pointer, 128 bytes


def move_structs(
    program: Program, moves: Mapping[int, Move], more: Mapping[int | None, Mapping[str, int]]
) -> Iterator[str]:
    """Both mappings are by operand. `more` has the constants that only one family of kernels knows."""
    yield "#include <stages.cuh>"
    results = iter(program.results)
    for operand, move in moves.items():
        types = {"Type": DTYPES[move.dtype].cuda, "Chain": _chain(move)}
        if move.is_output:
            types["Value"] = DTYPES[program.steps[unconverted(program, next(results))].dtype].cuda
        numbers = {
            "IsOutput": move.is_output,
            "ByTma": move.by_tma,
            "IsCrossing": move.is_crossing,
            "Vector": move.vector,
            "HasSwizzledAxis": move.has_swizzled_axis,
            "HasFreeAxis": move.has_free_axis,
            "IsMask": move.role == "mask",
            "IsBackwards": move.is_backwards,
        }
        yield from struct(f"Move{operand}", move.name, types, {**numbers, **more.get(operand, {})})


def _chain(move: Move) -> str:
    stages = [f"Stage<{digits}, {int(is_partial)}>" for digits, is_partial in move.stages]
    return reduce("Then<{}, {}>".format, stages) if stages else "NoStages"


def tensor_declaration(operand: int, rank: int, move: Move | None = None) -> str:
    """A long parameter is copied to local memory unless it is a grid constant, which slows a short one."""
    numbers = 2 * rank + sum(2 + 5 * digits for digits, _ in (move.stages if move else ()))
    kind = f"Tensor<Move{operand}::Chain>" if move else "Strided"
    return f"const {'__grid_constant__ ' * (numbers > SHORT_PARAMETER_NUMBERS)}{kind} tensor{operand}"


def move_argument(operand: int, move: Move) -> str:
    kind = "Amax" if move.is_amax else "Output" if move.is_output else "Input"
    return f"{kind}<Move{operand}>{{{{tensor{operand}{f', &map{operand}' * move.by_tma}}}}}"
