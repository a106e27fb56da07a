"""What the runs of one fused function share: how their launches get kernels, and who hears of a refusal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import NoKernels
from tma_transpose.heuristics.declining import refuse_if_two_kernels_are_cheaper
from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.operations import OPERATIONS
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fusing.recording.outline import Forms, Numbers
from tma_transpose.pytorch.fusing.recording.scheduling import Launch
from tma_transpose.pytorch.fusing.recording.translation import translate
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.shape_classes import Analyze, ShapeClasses


class Planner:
    """With `is_strict` or `params` it takes runs that are no faster than eager too."""

    only_asks = False

    def __init__(
        self, params: TransposeParams | None, is_strict: bool, note: Callable[[Exception], None], is_rough: bool = False
    ) -> None:
        """With `is_rough`, the arithmetic is Inductor's and not eager's."""
        self.params, self.is_strict, self.note = params, is_strict, note
        self.takes_slower_runs = is_strict or params is not None
        self._translate = translate if params else _translate_roughly if is_rough else _translate_if_best
        self.forward = partial(_call_for, self._translate, ShapeClasses(params))
        self.backward, self.any_speed = (
            partial(_call_for, translate, ShapeClasses(one)) for one in (None, TransposeParams(method="registers"))
        )

    @property
    def gives_verdict(self) -> bool:
        """Whether it plans for tensors that have no kernels, and hears of every call that PyTorch keeps."""
        return self.is_strict or self.only_asks

    def dry(self, launch: Launch) -> "DryKernel":
        self.check(analysis := self._translate(launch.numbers, launch.forms))
        return DryKernel(analysis, launch.device)

    def check(self, analysis: Analysis) -> None:
        make_plan(analysis.problem, H100, self.params)


def _translate_if_best(numbers: tuple[Numbers, Numbers], forms: Forms) -> Analysis:
    """A run that is refused is divided."""
    analysis = translate(numbers, forms)
    refuse_if_two_kernels_are_cheaper(analysis.problem, H100)
    return analysis


def _translate_roughly(numbers: tuple[Numbers, Numbers], forms: Forms) -> Analysis:
    problem = (analysis := _translate_if_best(numbers, forms)).problem
    steps = (
        replace(step, op=rough) if (rough := f"rough_{step.op}") in OPERATIONS and step.dtype == "float32" else step
        for step in problem.program.steps
    )
    return replace(analysis, problem=replace(problem, program=replace(problem.program, steps=tuple(steps))))


def _call_for(analyze: Analyze, classes: ShapeClasses, launch: Launch) -> Call:
    if not has_kernels(launch.device):
        raise NoKernels(f"a result is on {launch.device}, which has no TMA kernels")
    return classes.call_for(launch.device, analyze, [launch.numbers], launch.forms)


@dataclass
class DryKernel:
    """Stands for one that is not to run. It keeps what it was given, and gives zeros."""

    analysis: Analysis
    device: torch.device
    given: Sequence[Any] = ()

    @property
    def arguments(self) -> Sequence[Any]:
        return self.analysis.arguments

    def __call__(self, arguments: Sequence[Any]) -> list[Tensor]:
        self.given = arguments
        tensors = (result.tensor for result in self.analysis.results if result.is_returned)
        options = ((t.sizes, t.strides, getattr(torch, t.dtype)) for t in tensors)
        made = [torch.empty_strided(*place, dtype=dtype, device=self.device) for *place, dtype in options]
        for x in made:
            x.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return made


class Inspector(Planner):
    """Launches nothing, and lists what a call would. `slower` are the kernels that only `strict` would take."""

    only_asks = True

    def __init__(self, params: TransposeParams | None, is_strict: bool, check: Callable[[Analysis], object]) -> None:
        self.refusals: list[Exception] = []
        super().__init__(params, is_strict, self.refusals.append)
        self.kernels: list[DryKernel] = []
        self.slower: list[DryKernel] = []
        self._check = check

    def check(self, analysis: Analysis) -> None:
        self._check(analysis)
