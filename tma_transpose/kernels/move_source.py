"""Moves -> the C++ structs that describe how each operand of a program travels, and that find a window's elements."""

from collections.abc import Iterator, Mapping
from itertools import count

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.ir.problem import Program
from tma_transpose.kernels.program_source import held_types
from tma_transpose.kernels.source import struct
from tma_transpose.planning.moves import Literals, Move, Pattern

SHORT_PARAMETER_NUMBERS = 30  # with the pointer, 128 bytes


def move_structs(
    program: Program, moves: Mapping[int, Move], more: Mapping[int | None, Mapping[str, int]], row_axis: int = -2
) -> Iterator[str]:
    """Both mappings are by operand. `more` has the constants that only one family of kernels knows."""
    yield "#include <tensors.cuh>"
    values = iter(held_types(program))
    for operand, move in moves.items():
        types = {"Type": DTYPES[move.dtype].cuda, "Tensor": f"Window{operand}" if move.window else "Strided"}
        if move.is_output:
            types["Value"] = next(values)
        if move.window:
            yield from _window_struct(types["Tensor"], move.window, row_axis)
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
            "UncutRows": move.uncut[0],
            "UncutColumns": move.uncut[1],
        }
        yield from struct(f"Move{operand}", move.name, types, {**numbers, **more.get(operand, {})})


def _window_struct(name: str, pattern: Pattern, row_axis: int) -> Iterator[str]:
    """It takes its numbers in the order of `numbers_of`. Only the address is signed, since it is unused outside."""
    rank, places = len(pattern.address) - len(pattern.derived), count()

    def number() -> str:
        return f"numbers[{next(places)}]"

    def form(literals: Literals, indices: str, kind: str) -> str:
        text = f"{kind}({number() if pattern.numbers else 0})"
        for index, literal in enumerate(literals):
            variable = f"{kind}({f'{indices}[{index}]' if index < rank else f'derived{index - rank}'})"
            if literal is None:
                text += f" + {variable} * {number() if pattern.numbers else f'strides[{index}]'}"
            elif literal:
                text += f" {'+' if literal > 0 else '-'} {variable}"
        return text

    yield f"struct {name} : Strided {{"
    yield from [f"  Index numbers[{pattern.numbers}];"] * bool(pattern.numbers)
    yield "  __device__ Index find(const Index* at, const Index* coarse, bool& isInside) const {"
    for place, (literals, is_ramp) in enumerate(pattern.derived):
        text = form(literals, "coarse", "Position")
        text = f"ramp({text})" if is_ramp else f"quotient({text}, &{[number() for _ in range(3)][0]})"  # noqa: RUF015
        yield f"    Position derived{place} = {text};"
    tests = [(one, f"{form(one, 'coarse', 'Position')} < Position({number()})") for one in pattern.bounds]
    tests.sort(key=lambda test: any(literal != 0 for literal in (test[0][row_axis % rank], *test[0][rank:])))
    yield from (f"    isInside &= {text};" for _, text in tests)
    yield from (f"    return {form(pattern.address, 'at', 'Index')};", "  }", "};")


def tensor_declaration(operand: int, rank: int, move: Move | None = None) -> str:
    """A long parameter is copied to local memory unless it is a grid constant, which slows a short one."""
    numbers = 2 * rank + (move.window.numbers if move and move.window else 0)
    kind = f"Move{operand}::Tensor" if move else "Strided"
    return f"const {'__grid_constant__ ' * (numbers > SHORT_PARAMETER_NUMBERS)}{kind} tensor{operand}"


def move_argument(operand: int, move: Move) -> str:
    kind = "Amax" if move.is_amax else "Output" if move.is_output else "Input"
    return f"{kind}<Move{operand}>{{{{tensor{operand}{f', &map{operand}' * move.by_tma}}}}}"
