"""Pattern -> a C++ struct that finds a window's elements. It takes its numbers in the order of `numbers_of`."""

from collections.abc import Iterator
from itertools import count

from tma_transpose.ir.dtypes import DTYPES
from tma_transpose.planning.moves import Literals, Pattern


def window_struct(name: str, element: str, pattern: Pattern) -> Iterator[str]:
    """`find` tests the bounds and derives its indices at `coarse`, and gives the address at `at`."""
    rank, places = len(pattern.address) - len(pattern.derived), count()
    has_rows = pattern.is_searched and any(factor != 0 for factor in pattern.outer)
    divides = has_rows or not all(is_ramp for _, is_ramp in pattern.derived)

    def number() -> str:
        return f"numbers[{next(places)}]"

    def factors(literals: Literals) -> list[str]:
        given = (number() if pattern.numbers else f"strides[{n}]" for n, one in enumerate(literals) if one is None)
        return [next(given) if one is None else str(one) for one in literals]

    def form(start: str, factors: list[str], indices: str, kind: str) -> str:
        names = (f"{indices}[{n}]" if n < rank else f"derived{n - rank}" for n in range(len(factors)))
        terms = (f"{kind}({name}) * {factor}" for name, factor in zip(names, factors, strict=True) if factor != "0")
        return " + ".join([f"{kind}({start})", *terms])

    def test(literals: Literals) -> str:
        return form(number(), factors(literals), "coarse", "Position")

    yield f"struct {name} : Strided {{"
    yield f"  static constexpr bool kDivides = {int(divides)};"
    yield from [f"  Index numbers[{pattern.numbers}];"] * bool(pattern.numbers)
    yield from [f"  const {element}* members[{pattern.members}];"] * bool(pattern.members)
    yield "  __device__ auto find(const Index* at, const Index* coarse, bool& isInside, Index* states = 0) const {"
    for place, (literals, is_ramp) in enumerate(pattern.derived):
        arguments = ", ".join([test(literals), *(number() for _ in range(0 if is_ramp else 3))])
        yield f"    Position derived{place} = noted({'ramp' if is_ramp else 'quotient'}({arguments}), states, {place});"
    for place, literals in enumerate(pattern.bounds, len(pattern.derived)):
        yield f"    isInside &= isWithin({test(literals)}, {number()}, states, {place});"
    start, steps = number() if pattern.numbers else "0", factors(pattern.address)
    # Beside a quotient the terms may wrap round, and only their sum fits.
    address, first = form(start, steps, "at", "Position" if divides else "Index"), f"(const {element}*)data"
    if pattern.members:
        outer, place = (number(), factors(pattern.outer)), len(pattern.derived) + len(pattern.bounds)
        member, first = form(*outer, "coarse", "Position"), f"members[member % {pattern.members}]"
        if pattern.is_searched:
            yield f"    const Index* starts = numbers + {next(places)};"
            member = f"memberAt<{pattern.members}>(starts, {form(start, steps, 'coarse', 'Position')})"
            address += f" - starts[member] + ({form(*outer, 'at', 'Position')}) * (starts[member + 1] - starts[member])"
        yield f"    Position member = noted({member}, states, {place});"
        first = "members[0] + lookup().offset(member, isInside)" if pattern.lookup else first
    yield from (f"    return {first} + Index({address});", "  }")
    if pattern.lookup:
        kind = f"Lookup<{DTYPES[pattern.lookup[0]].cuda}, {int(pattern.lookup[1])}>"
        fields = ", ".join(["members[1]", *(number() for _ in range(4))])
        yield f"  __device__ {kind} lookup() const {{ return {{{fields}}}; }}"
    table = f"Index all[] = {{{', '.join(steps[:rank])}}};"
    yield from (f"  __device__ Index step(int axis) const {{ {table} return all[axis]; }}", "};")
