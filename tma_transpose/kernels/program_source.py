"""Program -> a C++ struct, whose members are the scalars and whose `apply` computes one element of every output."""

import struct
from collections.abc import Callable, Iterator, Sequence

from tma_transpose.ir.dtypes import DTYPES, widened
from tma_transpose.ir.operations import OPERATIONS, operand_dtypes, result_dtype
from tma_transpose.ir.parts import Part
from tma_transpose.ir.problem import Program, Step

# A kernel holds up to 256 copies of an inlined program, and compiling takes the square of its length.
# Past this many instructions, a call costs little beside the program.
MAX_INLINED_COST = 200
IN_HALVES = "add", "sub", "mul", "max", "min", "relu", "neg"
HALVES, EXACT_IN_HALVES = ("float16", "bfloat16"), ("bool", "int8", "uint8")


def program_source(program: Program, name: str = "Program", whole: Program | None = None) -> Iterator[str]:
    """A part hands its results over as the `whole` program would."""
    steps, whole = program.steps, whole or program
    yield f"#include <{'complex' if any(DTYPES[s.dtype].kind == 'complex' for s in steps) else 'arithmetic'}.cuh>"
    yield f"struct {name} {{"
    yield from (f"  {declaration};" for declaration in scalar_declarations(program).values())
    pairs = zip(program.results, whole.results, strict=True)
    held = [own if unconverted(whole, result) == result else steps[own].sources[0] for own, result in pairs]
    # An e4m3 that is widened at once may come as one of a pair.
    widened_now = {step.sources[0] for step in steps if step.op == "cast"}
    paired = {n: f"In{n}" for n in widened_now if (steps[n].op, steps[n].dtype) == ("load", "float8_e4m3fn")}
    operands = [f"{paired.get(n) or _type(step)} in{step.detail}" for n, step in enumerate(steps) if step.op == "load"]
    operands += [f"{_type(steps[value])}& out{place}" for place, value in enumerate(held)]
    inlining = "__forceinline__" if sum(program.costs) <= MAX_INLINED_COST else "__noinline__"
    yield from [f"  template <{', '.join(f'class {paired[n]}' for n in sorted(paired))}>"] * bool(paired)
    yield f"  __device__ {inlining} void apply({', '.join(operands)}) const {{"
    used = {*held, *(source for step in steps for source in step.sources)}
    yield from (f"    {_type(s)} x{place} = {_expression(s, steps)};" for place, s in enumerate(steps) if place in used)
    yield from (f"    out{place} = x{value};" for place, value in enumerate(held))
    yield from ("  }", "};")


def part_structs(parts: Sequence[Part], whole: Program) -> Iterator[str]:
    for place, part in enumerate(parts):
        yield from program_source(part.program, f"Part{place}", whole)


def parts_lambda(parts: Sequence[Part], input_of: Callable[[int], str]) -> Iterator[str]:
    """`parts` offers each to a kernel's `take`, with its test, program and operands, until that returns true."""
    yield "  auto parts = [&](auto take, auto&... results) {"
    for place, (masks, program) in enumerate(parts):
        tests = " & ".join(f"Lines<Move{mask}>::holds(tensor{mask}, place, row, column)" for mask in masks)
        holds = f"[&](const auto& place, int row, int column) {{ return {tests or 'true'}; }}"
        operands = ", ".join([program_argument(program, f"Part{place}"), *map(input_of, program.loads)])
        yield f"    if (take({holds}, {operands}, results...)) return;"
    yield "  };"


def scalar_declarations(*programs: Program) -> dict[int, str]:
    """By their places among the problem's scalars."""
    scalars = (step for program in programs for step in program.steps if step.op in ("scalar", "cpu_scalar"))
    return dict(sorted((int(step.detail), f"{_type(step)} scalar{step.detail}") for step in scalars))


def program_argument(program: Program, name: str = "Program") -> str:
    return f"{name}{{{', '.join(f'scalar{place}' for place in scalar_declarations(program))}}}"


def held_types(program: Program) -> list[str]:
    return [_type(program.steps[unconverted(program, result)]) for result in program.results]


def unconverted(program: Program, result: int) -> int:
    """The step that `apply` hands to an output. A last cast is left to the store, which rounds floats in pairs."""
    step = program.steps[result]
    is_packed = step.op == "cast" and program.steps[step.sources[0]].dtype == widened(step.dtype) == "float32"
    return step.sources[0] if is_packed and _in_halves(step, program.steps) is None else result


def _in_halves(cast: Step, steps: Sequence[Step]) -> str | None:
    """For a float32 operation between two casts. One instruction on the halves themselves gives the same bits."""
    step = steps[cast.sources[0]]
    if cast.dtype not in HALVES or step.op not in IN_HALVES or step.dtype != "float32":
        return None
    halves = [steps[source].sources[0] for source in step.sources if steps[source].op == "cast"]
    if [steps[half].dtype for half in halves] != [cast.dtype] * len(step.sources):
        return None
    return OPERATIONS[step.op].cuda["float"].format(*(f"x{half}" for half in halves))


def _type(step: Step) -> str:
    return DTYPES[step.dtype].cuda


def _converted(text: str, source: str, target: str) -> str:
    return text if source == target else f"convert<{DTYPES[target].cuda}>({text})"


def _expression(step: Step, steps: Sequence[Step]) -> str:
    if step.op == "load":
        return f"in{step.detail}"
    if step.op in ("scalar", "cpu_scalar"):
        return f"scalar{step.detail}"
    if step.op == "constant":
        return _converted(*_literal(step.number), step.dtype)
    found = [steps[source].dtype for source in step.sources]
    if step.op == "cast":
        rounding = steps[step.sources[0]]
        if rounding.op == "load" and rounding.dtype == "float8_e4m3fn":
            return _converted(f"in{rounding.detail}", rounding.dtype, step.dtype)
        if step.dtype == "float32" and rounding.op == "cast" and rounding.dtype in HALVES:
            unrounded = f"convert<float>(x{rounding.sources[0]})"
            if steps[rounding.sources[0]].dtype in EXACT_IN_HALVES:
                return unrounded
            if rounding.dtype == "bfloat16" and not _in_halves(rounding, steps):
                return f"roundedToBFloat({unrounded})"
        return _in_halves(step, steps) or _converted(f"x{step.sources[0]}", found[0], step.dtype)
    wanted = operand_dtypes(step.op, step.dtype, found)
    operands = map(_converted, (f"x{source}" for source in step.sources), found, wanted)
    text = OPERATIONS[step.op].cuda[DTYPES[wanted[-1]].kind].format(*operands)
    return _converted(text, result_dtype(step.op, wanted[-1]), step.dtype)


def _literal(number: complex) -> tuple[str, str]:
    """Its text and its dtype. C++ has no literal for an infinity or a NaN, so floats are given by their bits."""
    if isinstance(number, int):
        return f"(long long){number % 2**64}ULL", "int64"
    if isinstance(number, float):
        return f"bitCast<double>(0x{struct.pack('>d', number).hex()}ULL /* {number} */)", "float64"
    return f"complexOf({_literal(number.real)[0]}, {_literal(number.imag)[0]})", "complex128"
