"""Notices an axis whose length keeps changing, by the kernels that its lengths have taken."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from tma_transpose.ir.problem import Problem
from tma_transpose.planning.plan import Kernel, Plan

OWN_KERNELS = 2  # for problems that differ in one length. Later lengths share a few.
REMEMBERED_AXES, REMEMBERED_KERNELS = 4096, 8


class ChangingLengths:
    def __init__(self) -> None:
        self._plans = lru_cache(REMEMBERED_AXES)(lambda _: dict[Kernel, Plan]())

    def marked(self, problem: Problem) -> tuple[Problem, list[Plan]]:
        """With a plan for each kernel that the lengths of its changing axis have taken."""
        for axis in range(len(problem.sizes)):
            if len(plans := list(self._of(problem, axis).values())) >= OWN_KERNELS:
                return replace(problem, changing_axis=axis), plans
        return problem, []

    def note(self, problem: Problem, plan: Plan) -> None:
        for axis in range(len(problem.sizes)):
            if len(plans := self._of(problem, axis)) < REMEMBERED_KERNELS:
                plans.setdefault(plan.kernel, plan)

    def _of(self, problem: Problem, axis: int) -> dict[Kernel, Plan]:
        operands = tuple((o.dtype, o.alignment, *o.axes_inside_out) for o in problem.operands)
        others: Hashable = problem.program, operands, problem.sizes[:axis], problem.sizes[axis + 1 :]
        return self._plans(others)
