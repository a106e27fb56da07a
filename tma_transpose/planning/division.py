"""Divides a problem between a run kernel's fill and its gathers."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import round_up
from tma_transpose.ir.parts import pruned
from tma_transpose.ir.problem import Operand, Problem, Program, alignment_of, dense_strides
from tma_transpose.planning.fill_moves import lead_of
from tma_transpose.planning.gpu import VECTOR_BYTES, WORD_BYTES

LONG_ROW_BYTES = 512  # shorter rows may be folded, for which they must lie end to end


class Division(NamedTuple):
    filling: Program
    gathering: Program  # its loads are the copied inputs, and then the fill's results
    copied: tuple[int, ...]


def needs_fill(problem: Problem) -> bool:
    return any(o.role == "amax" for o in problem.outputs) or len(_copiable(problem)) < len(problem.inputs)


def _copiable(problem: Problem) -> frozenset[int]:
    """The plain inputs, except those that join a fill, such as a residual. That saves each a buffer and a gather."""
    inputs, plain = problem.inputs, _plain_inputs(problem)
    filled = [operand for place, operand in enumerate(inputs) if place not in plain and operand.is_tiled]
    return frozenset(n for n in plain if not (filled and all(_may_join(problem, inputs[n], one) for one in filled)))


def _plain_inputs(problem: Problem) -> frozenset[int]:
    """Not the reads of a stencil, which would each take a buffer, and a gather, for nearly the same elements."""
    inputs = problem.inputs
    plain = [n for n, o in enumerate(inputs) if not o.window and _has_runs(problem, o)]
    firsts = {inputs[place].position: inputs[place] for place in reversed(plain)}
    stencils = {o.position for o in map(inputs.__getitem__, plain) if _is_shifted(problem, o, firsts[o.position])}
    return frozenset(place for place in plain if inputs[place].position not in stencils)


def _may_join(problem: Problem, plain: Operand, filled: Operand) -> bool:
    """Whether a thread can load the same chunk of both. Elements smaller than a word must keep whole vectors."""
    axis, most = plain.inner_axis, VECTOR_BYTES // plain.itemsize
    if axis is None or not plain.is_tiled or (axis, plain.itemsize) != (filled.inner_axis, filled.itemsize):
        return False
    if problem.vector_of(plain, axis, most) < most or lead_of(problem, filled) is not None:
        return False
    return plain.itemsize >= WORD_BYTES or abs(problem.vector_of(filled, axis, most)) == most


def _has_runs(problem: Problem, operand: Operand) -> bool:
    """A copy takes a whole vector for each piece, such as a pixel of a stepped slice, however short that is."""
    length = 1
    for axis in operand.axes_inside_out:
        if operand.strides[axis] != length:
            return False
        length *= problem.sizes[axis]
        if length * operand.itemsize >= VECTOR_BYTES:
            break
    return True


def _is_shifted(problem: Problem, operand: Operand, other: Operand) -> bool:
    """By less than each axis's length, so that both have most of their elements in common."""
    if operand is other or operand.strides != other.strides or not any(operand.strides):
        return False
    rest = abs(operand.offset - other.offset) // operand.itemsize
    for axis in reversed(operand.axes_inside_out):
        steps = (2 * rest + operand.strides[axis] - 1) // (2 * operand.strides[axis])
        if 2 * steps > problem.sizes[axis]:
            return False
        rest = abs(rest - steps * operand.strides[axis])
    return rest == 0


def division_of(problem: Problem) -> Division:
    return _copying(problem, _copiable(problem))


def has_input_to_copy(problem: Problem) -> bool:
    """A residual counts even where it joins the fill, since the same parameters must suit lengths where it cannot."""
    return any(any(problem.inputs[place].strides) for place in _copying(problem, _plain_inputs(problem)).copied)


def _copying(problem: Problem, plain: frozenset[int]) -> Division:
    amaxes = sum(operand.role == "amax" for operand in problem.outputs)
    return _divided(problem.program, frozenset() if amaxes else plain, masks_of(problem), amaxes)


def masks_of(problem: Problem) -> frozenset[int]:
    return frozenset(place for place, operand in enumerate(problem.operands) if operand.role == "mask")


@lru_cache(maxsize=256)
def _divided(program: Program, plain: frozenset[int], masks: frozenset[int], amaxes: int) -> Division:
    """The fill computes all that needs no copied input. A plain input is copied unless a mask chooses it."""
    steps, stored = program.steps, program.results[: len(program.results) - amaxes]
    loads = Program(steps, tuple(range(len(steps)))).loads_of_results
    chosen = (loads[n] for n, s in enumerate(steps) if s.op == "where" and masks & loads[s.sources[0]])
    copied = plain.difference(*chosen)
    is_gathered = [bool(own & copied) for own in loads]
    handed = {*stored, *(source for n, step in enumerate(steps) if is_gathered[n] for source in step.sources)}

    def narrowest(place: int) -> int:
        """Before any cast that widens it."""
        step = steps[place]
        is_wider = step.op == "cast" and ITEMSIZES[steps[step.sources[0]].dtype] < ITEMSIZES[step.dtype]
        return narrowest(step.sources[0]) if is_wider else place

    filled = sorted({narrowest(place) for place in handed if loads[place] and not is_gathered[place]})
    sources = [*(n for n, step in enumerate(steps) if step.op == "load" and step.detail in copied), *filled]
    gathering = pruned(steps, stored, {place: load for load, place in enumerate(sources)})
    return Division(
        pruned(steps, [*filled, *program.results[len(stored) :]]), _loads_first(gathering), tuple(sorted(copied))
    )


def _loads_first(program: Program) -> Program:
    """And in the order of their operands, in which a kernel passes them."""
    steps = program.steps
    order = sorted(range(len(steps)), key=lambda n: int(steps[n].detail) if steps[n].op == "load" else len(steps))
    places = {old: new for new, old in enumerate(order)}
    moved = (replace(steps[old], sources=tuple(places[source] for source in steps[old].sources)) for old in order)
    return Program(tuple(moved), tuple(places[result] for result in program.results))


def fill_leader(problem: Problem) -> Operand:
    """The largest of the fill's inputs, in the layout that has the most bytes."""
    inputs = [problem.operands[place] for place in division_of(problem).filling.loads]
    weights: dict[int | None, int] = {}
    for operand in (inputs := [o for o in inputs if o.role == "values" and any(o.strides)]):
        weights[operand.inner_axis] = weights.get(operand.inner_axis, 0) + problem.bytes_of(operand)
    heaviest = [operand for operand in inputs if weights[operand.inner_axis] == max(weights.values())]
    return max(heaviest, key=problem.bytes_of, default=problem.outputs[0])


def gathered(problem: Problem) -> Problem:
    """The problem that is left for the gathers. Each of the fill's results is a dense input in the leader's order."""
    if not needs_fill(problem):
        return problem
    filling, gathering, copied = division_of(problem)
    inputs, outputs = problem.inputs, [operand for operand in problem.outputs if operand.role != "amax"]
    leader, axes = fill_leader(problem), range(len(problem.sizes))
    order, lead = (
        [*dict.fromkeys([*leader.axes_inside_out, *outputs[0].axes_inside_out, *axes])],
        lead_of(problem, leader),
    )
    has_axis = [any(inputs[place].strides[axis] for place in filling.loads) for axis in axes]
    # Padded rows lie alike in shared memory, whatever their length.
    is_padded = lead is not None or _would_crowd_banks(problem, order[0], leader.itemsize, outputs[0])
    padded = problem.changing_axis, order[0] if is_padded else None
    pitches = (round_up(size, VECTOR_BYTES) if axis in padded else size for axis, size in enumerate(problem.sizes))
    dense = dense_strides([size if has else 1 for size, has in zip(pitches, has_axis, strict=True)], order[::-1])
    strides = tuple(stride * has for stride, has in zip(dense, has_axis, strict=True))
    filled = []
    for place, result in enumerate(filling.results[: len(gathering.loads) - len(copied)]):
        offset = (lead or 0) * ITEMSIZES[dtype := filling.steps[result].dtype]
        filled.append(Operand(False, place, dtype, strides, alignment_of(offset), offset, "filled"))
    return replace(problem, operands=(*(inputs[place] for place in copied), *filled, *outputs), program=gathering)


def _would_crowd_banks(problem: Problem, axis: int, itemsize: int, output: Operand) -> bool:
    """Whether long filled rows are transposed. A gather across them keeps to separate banks only if they are padded.

    With elements of a word or more, shared memory has time to spare for the conflicts.
    """
    is_transposed = output.inner_axis not in (None, axis)
    return is_transposed and itemsize < WORD_BYTES and problem.sizes[axis] * itemsize > LONG_ROW_BYTES
