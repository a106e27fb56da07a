"""Notices an axis whose length keeps changing, by the classes and the kernels that its lengths have taken."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tma_transpose.heuristics.changing import OWN_KERNELS
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.plan import Kernel, Plan

REMEMBERED_AXES, REMEMBERED_KERNELS = 4096, 8


@dataclass
class _Axis:
    key: Hashable  # all of a problem but this length
    plans: dict[Kernel, Plan] = field(default_factory=dict)
    classes: int = 0


class ChangingLengths:
    def __init__(self) -> None:
        self._axis = lru_cache(REMEMBERED_AXES)(_Axis)

    def key_of(self, problem: Problem) -> Hashable | None:
        """Of an axis whose length has changed before. It is the same in every process."""
        return next((axis.key for axis in self._axes(problem) if axis.classes >= OWN_KERNELS), None)

    def marked(self, problem: Problem) -> tuple[Problem, list[Plan]]:
        """With a plan for each kernel that the lengths of its changing axis have taken."""
        taken = enumerate(list(axis.plans.values()) for axis in self._axes(problem))
        axis, plans = max(taken, key=lambda one: min(len(one[1]), OWN_KERNELS), default=(None, []))
        return replace(problem, changing_axis=axis) if plans else problem, plans

    def note(self, problem: Problem, plan: Plan) -> None:
        for axis in self._axes(problem):
            axis.classes += 1
            if len(axis.plans) < REMEMBERED_KERNELS:
                axis.plans.setdefault(plan.kernel, plan)

    def _axes(self, problem: Problem) -> Iterator[_Axis]:
        operands, sizes = tuple((o.dtype, o.alignment, *o.axes_inside_out) for o in problem.operands), problem.sizes
        return (self._axis((problem.program, operands, sizes[:n], sizes[n + 1 :])) for n in range(len(sizes)))
