"""Runs an analysis on tensors: plans and compiles once, then allocates and launches on each call."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.problem import NO_TENSOR
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planner import make_plan
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime import launch
from tma_transpose.runtime.arguments import Geometry, Numbers
from tma_transpose.runtime.binaries import has_spills
from tma_transpose.runtime.torch_private import current_device, empty_strided_cuda

# All that a call takes from a shape: each result's sizes and strides; each pass's geometry; and where a result
# overwrites an input, whether each store is in step with each load.
Measures = tuple[tuple[tuple[Numbers, Numbers], ...], tuple[Geometry, ...], tuple[Numbers, ...]]


class Call:
    """Only for inputs with the signatures that were analysed."""

    def __init__(
        self,
        analysis: Analysis,
        device: torch.device,
        params: TransposeParams | None = None,
        renderer: Renderer = OWN_RENDERER,
        compiled: Sequence[Plan] = (),
        plan: Plan | None = None,
    ) -> None:
        """`compiled` is as for `make_plan`. A `plan` is one that it has made of this analysis before."""

        def spills(plan: Plan) -> bool:
            return device.type == "cuda" and has_spills(plan, renderer)

        self.plan = plan or make_plan(analysis.problem, launch.gpu_of(device), params, spills, compiled)
        self.arguments = analysis.arguments
        self.device, self._index = device, device.index if device.type == "cuda" else None
        self._launchers = [launch.Launcher(one, device, renderer) for one in self.plan.passes]
        self._results = analysis.results
        self.dtypes = [getattr(torch, result.tensor.dtype) for result in self._results]
        self._sources = self.plan.problem.sources
        self._has_targets = any(result.overwrites is not None or result.amax_dtype for result in self._results)
        self._order = [p for p in analysis.order or range(len(self._results)) if self._results[p].is_returned]
        self.layouts, self.geometries, self.in_step = self.measures_for(analysis, self.plan)

    def measures_for(self, analysis: Analysis, plan: Plan) -> Measures:
        """Of any analysis whose plan has the same kernels."""
        passes = zip(self._launchers, plan.passes, strict=True)
        return (
            tuple((result.tensor.sizes, result.tensor.strides) for result in analysis.results),
            tuple(launcher.arguments.geometry_of(one) for launcher, one in passes),
            tuple(_in_step(plan)) if self._has_targets else (),
        )

    def resized(self, measures: Measures) -> "Call":
        """For another shape. It shares the kernels, and keeps this shape's `plan`."""
        other = object.__new__(Call)
        other.__dict__ = self.__dict__.copy()
        other.layouts, other.geometries, other.in_step = measures
        return other

    def new_result(self, place: int) -> torch.Tensor:
        sizes, strides = self.layouts[place]
        if self._index is None or self._index != current_device():
            return torch.empty_strided(sizes, strides, dtype=self.dtypes[place], device=self.device)
        new: torch.Tensor = empty_strided_cuda(sizes, strides, self.dtypes[place])  # past the dispatcher
        return new

    def launch(self, addresses: Sequence[int], inputs: Sequence[Any] = ()) -> None:
        for place, launcher in enumerate(self._launchers):
            launcher.launch(addresses, inputs, self.geometries[place])

    def load_addresses(self, inputs: Sequence[Any]) -> list[int]:
        return [0 if position == NO_TENSOR else inputs[position].data_ptr() for position in self._sources]

    def store_addresses(self, outputs: Sequence[torch.Tensor]) -> list[int]:
        return [output.data_ptr() for output in outputs]

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        addresses = self.load_addresses(inputs)
        if self._has_targets:
            return self._run_with_targets(inputs, addresses)
        outputs = [self.new_result(place) for place in range(len(self.layouts))]
        self.launch(addresses + self.store_addresses(outputs), inputs)
        return outputs[: len(self._order)]  # scratch comes last

    def _run_with_targets(self, inputs: Sequence[Any], addresses: list[int]) -> list[torch.Tensor]:
        """A target is an input that is overwritten, or an amax's cell.

        An output that would overwrite what other blocks have yet to read goes through a scratch tensor.
        """
        targets = [None if result.overwrites is None else inputs[result.overwrites] for result in self._results]
        written = [
            self.new_result(place) if target is None or self.races(place, target.data_ptr(), addresses) else target
            for place, target in enumerate(targets)
        ]
        for result, target, tensor in zip(self._results, targets, written, strict=True):
            if result.amax_dtype and target is None:
                tensor.zero_()
            elif result.amax_dtype and target is not None and target is not tensor:
                tensor.copy_(target)
        self.launch(addresses + self.store_addresses(written), inputs)
        for place, (result, target, tensor) in enumerate(zip(self._results, targets, written, strict=True)):
            if target is not None and target is not tensor:
                target.data.copy_(tensor)
                written[place] = target
            elif result.amax_dtype and target is None:
                written[place] = tensor.to(getattr(torch, result.amax_dtype))
        return [written[place] for place in self._order]

    def races(self, place: int, start: int, addresses: Sequence[int]) -> bool:
        """Whether a result, if written at `start`, could reach what the loads at `addresses` have yet to read."""
        offsets, spans, _ = self.geometries[-1]
        end = start + spans[len(addresses) + place]
        for load, base in enumerate(addresses):
            address = base + offsets[load]
            if address < end and start < address + spans[load] and not (address == start and self.in_step[place][load]):
                return True
        return False


def _in_step(plan: Plan) -> Iterator[Numbers]:
    """For each store and load: whether, from one address, a thread would read an element before it writes that one.

    Only a store that needs the load is sure to follow it, since nvFuser may give each output a loop of its own. The run
    kernel shifts each output in its own way, so another store may take that element in another block.
    """
    problem, needs = plan.problem, plan.problem.program.loads_of_results
    for store, needed in zip(problem.outputs, needs, strict=True):
        yield (False,) * len(problem.members) + tuple(
            place in needed
            and (plan.params.method != "runs" or sum(place in other for other in needs) == 1)
            and not (store.role == "amax" or load.window)
            and (load.strides, load.itemsize) == (store.strides, store.itemsize)
            for place, load in enumerate(problem.inputs)
        )
