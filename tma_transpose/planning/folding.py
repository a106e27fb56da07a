"""Lets a fill take short axes that lie end to end, such as an image's channels and pixels, as one.

Its threads can then load whole vectors. The kernel keeps the problem's own axes and windows.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tma_transpose.ir.problem import Operand, Problem
from tma_transpose.ir.windows import Bound, Derived, Form
from tma_transpose.planning.division import division_of, fill_leader
from tma_transpose.planning.fill_moves import fill_move
from tma_transpose.planning.gpu import VECTOR_BYTES

Axes = tuple[int, ...]  # innermost first


def foldings(problem: Problem, lead: int | None) -> Iterator[Axes]:
    """The leader's two innermost axes, and then one more each time, until together they hold whole vectors."""
    if lead is not None:  # it has vectors already
        return
    leader, loads = fill_leader(problem), division_of(problem).filling.loads
    order = tuple(leader.axes_inside_out)
    for count, axis in enumerate(order[1:], 1):
        length = prod(problem.sizes[inner] for inner in order[:count])
        if problem.changing_axis in (order[0], axis) or length * leader.itemsize % VECTOR_BYTES == 0:
            return
        operands = folded(problem, order[:count]).operands
        if not all(_can_fold(operands[n], order[0], axis, length) for n in loads):
            return
        yield order[: count + 1]


def widest_folding(problem: Problem, units: dict[Axes, int]) -> Axes:
    """The first that gives the leader its widest loads. Each comes with the most elements that a load may have."""

    def vector(axes: Axes) -> int:
        place, merged = problem.operands.index(fill_leader(problem)), folded(problem, axes)
        return fill_move(merged, merged.operands[place], (axes[0], axes[0]), units[axes], None).vector

    return max(units, key=vector) if len(units) > 1 else next(iter(units))


def folded(problem: Problem, axes: Axes) -> Problem:
    """The first axis has the elements of all. It is only for planning and pricing the fill's accesses."""
    inner, *outer = axes
    for axis in outer:
        length, sizes = problem.sizes[inner], list(problem.sizes)
        sizes[inner], sizes[axis] = length * sizes[axis], 1
        operands = (_folded(operand, inner, axis, length) for operand in problem.operands)
        problem = replace(problem, sizes=tuple(sizes), operands=tuple(operands))
    return problem


def _can_fold(operand: Operand, inner: int, axis: int, length: int) -> bool:
    """Its addresses must run on by ones, or stand still. A bound or a derived index may also ignore `inner`."""
    window = operand.window
    address = window.address.factors if window else operand.strides
    tests = [form.factors for form, _ in (*window.derived, *window.bounds)] if window else []
    if abs(address[inner]) > 1 or address[axis] != address[inner] * length:
        return False
    if window and window.table and (window.table.outer.factors[inner] or window.table.outer.factors[axis]):
        return False
    return all(not factors[inner] or factors[axis] == factors[inner] * length for factors in tests)


def _folded(operand: Operand, inner: int, axis: int, length: int) -> Operand:
    def moved(factors: tuple[int, ...], step: int) -> tuple[int, ...]:
        return tuple(step if index == inner else 0 if index == axis else one for index, one in enumerate(factors))

    def of_test(form: Form, limit: int) -> tuple[Form, int]:
        """`0 <= i < n` is `0 <= i * length + j < n * length`, and quotients scale alike."""
        step = form.factors[axis]
        if form.factors[inner] or not step:
            return Form(moved(form.factors, form.factors[inner]), form.start), limit
        factors = moved(tuple(factor * length for factor in form.factors), step)
        return Form(factors, form.start * length + (length - 1) * (step < 0)), limit * length

    if window := operand.window:
        window = replace(
            window,
            derived=tuple(Derived(*of_test(*one)) for one in window.derived),
            bounds=tuple(Bound(*of_test(*one)) for one in window.bounds),
            address=Form(moved(window.address.factors, window.address.factors[inner]), window.address.start),
        )
    stride = operand.strides[inner] or operand.strides[axis]  # a mask may have only the outer axis
    return replace(operand, window=window, strides=moved(operand.strides, stride))
