"""Moves -> the C++ structs that describe how each operand of a program travels."""

from collections.abc import Iterator, Mapping

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.problem import Program
from tma_transpose.kernels.program_source import held_types
from tma_transpose.kernels.source import struct
from tma_transpose.kernels.window_source import window_struct
from tma_transpose.planning.moves import Move

SHORT_PARAMETER_NUMBERS = 30  # with the pointer, 128 bytes


def move_structs(
    program: Program, moves: Mapping[int, Move], more: Mapping[int | None, Mapping[str, int]]
) -> Iterator[str]:
    """Both mappings are by operand. `more` has the constants that only one family of kernels knows."""
    yield "#include <tensors.cuh>"
    values = iter(held_types(program))
    for operand, move in moves.items():
        types = {"Type": DTYPES[move.dtype].cuda, "Tensor": f"Window{operand}" if move.window else "Strided"}
        if move.is_output:
            types["Value"] = next(values)
        if move.window:
            yield from window_struct(types["Tensor"], types["Type"], move.window)
        numbers = {
            "IsOutput": move.is_output,
            "ByTma": move.by_tma,
            "IsCrossing": move.is_crossing,
            "Vector": move.vector,
            "HasSwizzledAxis": move.has_swizzled_axis,
            "HasFreeAxis": move.has_free_axis,
            "IsMask": move.role == "mask",
            "HasWindow": bool(move.window),
            "IsBackwards": move.is_backwards,
            "Spacing": move.spacing,
            "Phase": move.vector - 1 if move.is_backwards else move.phase,
            "IsEnclosed": move.is_enclosed,
            "Tests": move.tests,
            "UncutRows": move.uncut[0],
            "UncutColumns": move.uncut[1],
        }
        yield from struct(f"Move{operand}", move.name, types, {**numbers, **more.get(operand, {})})


def tensor_declaration(operand: int, rank: int, move: Move | None = None) -> str:
    """A long parameter is copied to local memory unless it is a grid constant, which slows a short one."""
    numbers = 2 * rank + (move.window.numbers + 2 * move.window.members if move and move.window else 0)
    kind = f"Move{operand}::Tensor" if move else "Strided"
    return f"const {'__grid_constant__ ' * (numbers > SHORT_PARAMETER_NUMBERS)}{kind} tensor{operand}"


def index_checks(moves: Mapping[int, Move]) -> list[str]:
    return [f"  tensor{n}.lookup().check();" for n, move in moves.items() if move.window and move.window.lookup]


def move_argument(operand: int, move: Move) -> str:
    kind = "Amax" if move.is_amax else "Output" if move.is_output else "Input"
    return f"{kind}<Move{operand}>{{{{tensor{operand}{f', &map{operand}' * move.by_tma}}}}}"
