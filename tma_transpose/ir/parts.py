"""A program's parts: what is left of it where some masks are known, so that a join computes one part for an element."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tma_transpose.ir.problem import Program, Step

# Each part repeats what follows its join, and joins side by side multiply. Past these, parts keep some of their masks.
SPARE_PARTS, MOST_GROWTH, SPARE_STEPS = 8, 3, 1024


class Part(NamedTuple):
    """It serves the elements for which its masks hold, and those of no earlier part."""

    masks: tuple[int, ...]  # operands
    program: Program


@lru_cache(maxsize=256)
def parts_of(program: Program, masks: frozenset[int], known: frozenset[int]) -> tuple[Part, ...]:
    """`masks` are all that are among the operands. It divides only by those that a kernel can tell in advance."""
    done, pending = list[Part](), [Part((), program)]
    steps = len(program.steps)
    while pending:
        part = pending.pop()
        halves = _halves(part, masks, known) if len(done) + len(pending) <= len(known) + SPARE_PARTS else []
        more = sum(len(half.program.steps) for half in halves) - len(part.program.steps)
        if halves and steps + more <= MOST_GROWTH * len(program.steps) + SPARE_STEPS:
            pending += halves[::-1]
            steps += more
        else:
            done.append(part)
    return tuple(done)


def _halves(part: Part, masks: Collection[int], known: Collection[int]) -> list[Part]:
    """By the outermost mask that has a tensor on either side. A pad costs less than a branch."""
    steps, reads = part.program.steps, list[bool]()
    for step in steps:
        reads.append(step.detail not in masks if step.op == "load" else any(reads[one] for one in step.sources))
    for step in reversed(steps):
        if step.op == "where" and all(reads[one] for one in step.sources[1:]):
            condition = steps[step.sources[0]]
            if condition.op == "load" and condition.detail in known:
                holding, failing = (_given(part.program, step.sources[0], side) for side in (1, 2))
                return [Part((*part.masks, int(condition.detail)), holding), Part(part.masks, failing)]
    return []


def _given(program: Program, condition: int, side: int) -> Program:
    chosen = {n: s.sources[side] for n, s in enumerate(program.steps) if s.op == "where" and s.sources[0] == condition}
    steps = [Step("cast", step.dtype, (chosen[n],)) if n in chosen else step for n, step in enumerate(program.steps)]
    return pruned(steps, program.results)


def pruned(steps: Sequence[Step], results: Sequence[int], loads: Mapping[int, int] | None = None) -> Program:
    """Only the steps that those results need. Each step among `loads` becomes a load of that operand."""
    steps = [Step("load", s.dtype, (), loads[n]) if loads and n in loads else s for n, s in enumerate(steps)]
    needed = set(results)
    for place in reversed(range(len(steps))):
        needed.update(steps[place].sources if place in needed else ())
    kept, places = list[Step](), dict[int, int]()
    for place in sorted(needed):
        step = replace(steps[place], sources=tuple(places[source] for source in steps[place].sources))
        is_idle = step.op == "cast" and kept[step.sources[0]].dtype == step.dtype
        places[place] = step.sources[0] if is_idle else len(kept)
        kept += [step] * (not is_idle)
    return Program(tuple(kept), tuple(places[result] for result in results))
