"""Notices an axis whose length keeps changing, by the kernels that its lengths have taken."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from tma_transpose.ir.problem import Problem
from tma_transpose.planning.plan import Kernel

OWN_KERNELS = 2  # for problems that differ in one length. Later lengths share a few.
REMEMBERED_AXES = 4096


class ChangingLengths:
    def __init__(self) -> None:
        self._kernels = lru_cache(REMEMBERED_AXES)(lambda _: set[Kernel]())

    def marked(self, problem: Problem) -> Problem:
        axes = (axis for axis in range(len(problem.sizes)) if len(self._of(problem, axis)) >= OWN_KERNELS)
        return replace(problem, changing_axis=next(axes, None))

    def note(self, problem: Problem, kernel: Kernel) -> None:
        for axis in range(len(problem.sizes)):
            if len(kernels := self._of(problem, axis)) < OWN_KERNELS:
                kernels.add(kernel)

    def _of(self, problem: Problem, axis: int) -> set[Kernel]:
        operands = tuple((o.dtype, o.alignment, *o.axes_inside_out) for o in problem.operands)
        others: Hashable = problem.program, operands, problem.sizes[:axis], problem.sizes[axis + 1 :]
        return self._kernels(others)
