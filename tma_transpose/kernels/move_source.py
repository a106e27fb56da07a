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
            yield from _window_struct(types["Tensor"], move.window)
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
            "Tests": move.tests,
            "UncutRows": move.uncut[0],
            "UncutColumns": move.uncut[1],
        }
        yield from struct(f"Move{operand}", move.name, types, {**numbers, **more.get(operand, {})})


def _window_struct(name: str, pattern: Pattern) -> Iterator[str]:
    """It takes its numbers in the order of `numbers_of`. With a quotient, its terms may wrap round, and only their sum fits."""
    rank, places = len(pattern.address) - len(pattern.derived), count()

    def number() -> str:
        return f"numbers[{next(places)}]"

    def factors(literals: Literals) -> list[str]:
        """After its start."""
        given = (
            number() if pattern.numbers else f"strides[{n}]" for n, literal in enumerate(literals) if literal is None
        )
        return [next(given) if literal is None else str(literal) for literal in literals]

    def form(start: str, factors: list[str], indices: str, kind: str) -> str:
        variables = [
            *(f"{indices}[{axis}]" for axis in range(rank)),
            *(f"derived{n}" for n in range(len(pattern.derived))),
        ]
        terms = (
            f" + {kind}({variable}) * {factor}"
            for variable, factor in zip(variables, factors, strict=True)
            if factor != "0"
        )
        return f"{kind}({start}){''.join(terms)}"

    def test(literals: Literals) -> str:
        return form(number(), factors(literals), "coarse", "Position")

    divides = not all(is_ramp for _, is_ramp in pattern.derived)
    yield f"struct {name} : Strided {{"
    yield f"  static constexpr bool kDivides = {int(divides)};"
    yield from [f"  Index numbers[{pattern.numbers}];"] * bool(pattern.numbers)
    yield "  __device__ Index find(const Index* at, const Index* coarse, bool& isInside, Index* states = nullptr) const {"
    for place, (literals, is_ramp) in enumerate(pattern.derived):
        text = (
            f"ramp({test(literals)})" if is_ramp else f"quotient({test(literals)}, {number()}, {number()}, {number()})"
        )
        yield f"    Position derived{place} = noted({text}, states, {place});"
    for place, literals in enumerate(pattern.bounds, len(pattern.derived)):
        yield f"    isInside &= isWithin({test(literals)}, {number()}, states, {place});"
    start, steps = number() if pattern.numbers else "0", factors(pattern.address)
    yield from (f"    return {form(start, steps, 'at', 'Position' if divides else 'Index')};", "  }")
    yield f"  __device__ Index step(int axis) const {{ Index all[] = {{{', '.join(steps[:rank])}}}; return all[axis]; }}"
    yield "};"


def tensor_declaration(operand: int, rank: int, move: Move | None = None) -> str:
    """A long parameter is copied to local memory unless it is a grid constant, which slows a short one."""
    numbers = 2 * rank + (move.window.numbers if move and move.window else 0)
    kind = f"Move{operand}::Tensor" if move else "Strided"
    return f"const {'__grid_constant__ ' * (numbers > SHORT_PARAMETER_NUMBERS)}{kind} tensor{operand}"


def move_argument(operand: int, move: Move) -> str:
    kind = "Amax" if move.is_amax else "Output" if move.is_output else "Input"
    return f"{kind}<Move{operand}>{{{{tensor{operand}{f', &map{operand}' * move.by_tma}}}}}"
