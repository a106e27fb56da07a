"""Numbers that a function turns into text, where Dynamo's text is not Python's."""

from collections.abc import Sequence
from typing import Any

from tma_transpose.pytorch.fusing.capture.scalars import example_of
from tma_transpose.runtime.dynamo_private import GraphBreak

COMPARING = "CONTAINS_OP", "COMPARE_OP", "BUILD_SET", "BUILD_MAP", "SET_ADD", "MAP_ADD", "STORE_SUBSCR"
HAS_SPEC = 4  # among the flags of FORMAT_VALUE


def fix_operands(tracer: Any, instruction: Any) -> None:
    """In an f-string, Dynamo would apply the format to a changing number's text, or give the number for its text."""
    if (name := instruction.opname) in COMPARING:
        refuse_deferred(tracer.stack)
    elif name.startswith("FORMAT_"):
        place = -2 if name == "FORMAT_WITH_SPEC" or (instruction.arg or 0) & HAS_SPEC else -1
        if type(number := tracer.stack[place].realize()).__name__ == "SymNodeVariable":
            if type(example_of(number)) is float:
                raise GraphBreak("it formats a float that changes, and each value would be a new graph")
            tracer.stack[place] = number.build(tracer, number.evaluate_expr(tracer.output))


def refuse_deferred(variables: Sequence[Any]) -> None:
    """Dynamo calls `str.format` only after its graph, and until then takes that text for unlike any other."""
    for variable in variables:
        if (kind := type(variable).__name__) == "StringFormatVariable":
            raise GraphBreak("Dynamo does not know the text of a number that changes")
        if kind in ("ListVariable", "TupleVariable"):
            refuse_deferred(variable.items)


def formatted(value: Any, spec: str = "") -> str:
    """For `format`, whose second argument Dynamo would drop."""
    return f"{value:{spec}}"
